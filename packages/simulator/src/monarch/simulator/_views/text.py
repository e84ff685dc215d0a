"""Spell times, sizes and sets of ranks for people. Threading: pure functions."""

from __future__ import annotations

from collections.abc import Sequence


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.4g} {unit}" if seconds < 1e3 else f"{seconds:.0f} s"
    return f"{seconds * 1e9:.0f} ns" if seconds >= 5e-10 else "0 s"


def format_bytes(nbytes: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.4g} {unit}"
    return f"{nbytes:.0f} B"


def format_ranks(ranks: Sequence[int]) -> str:
    """Sorted ranks as ranges, cut short after three."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in runs[:3])
    return text if len(runs) <= 3 else f"{text}, ... ({len(ranks)} ranks)"
