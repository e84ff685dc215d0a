"""Read host lists and `k=v` options as people type them.

Threading: pure functions.
"""

import ipaddress
import itertools
import math
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

_MAX_HOSTS = 1_000_000
_ENTRY = re.compile(r"(?:\[[^\[\]]*\]|[^\s,;\[\]])+")
_RANGES = re.compile(r"\[([^\[\]:]*)\]")  # A colon between brackets makes an IPv6 address.
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_SLOTS = re.compile(r"\b(?:max[-_])?slots\s*=\s*\d+")
_NEXT_OPTION = re.compile(r"[\s,;]+(?=[A-Za-z_][\w.-]*\s*=)")


def parse_hosts(hosts: str | Iterable[str]) -> list[str]:
    """Return the hosts in `hosts`, in order, repeats included.

    Entries are `[user@]host[:port]`, separated by commas, spaces or lines. `#` starts a
    comment, `node[01-04,7]` expands as in Slurm, and a hostfile's `slots=8` is skipped.
    """
    found: list[str] = []
    for text in [hosts] if isinstance(hosts, str) else hosts:
        if not isinstance(text, str):
            raise TypeError(f"A host must be a string such as 'node1', not {text!r}.")
        for line in text.lstrip("\ufeff").splitlines():
            line = _SLOTS.sub("", line.partition("#")[0])
            if re.search(r"[\[\]]", _ENTRY.sub("", line)):
                raise ValueError(
                    f"The brackets in {line.strip()!r} do not pair up. "
                    "Write a range as node[01-04,07]."
                )
            for entry in _ENTRY.findall(line):
                found += _expand(entry)
    for host in found:
        split_host(host)
    return found


def read_hosts(path: str | os.PathLike[str]) -> list[str]:
    """Return the hosts listed in a file; see `parse_hosts`."""
    data = Path(path).expanduser().read_bytes()
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    try:
        return parse_hosts(data.decode(encoding, errors="replace"))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def split_host(entry: str) -> tuple[str | None, str, int | None]:
    """Return the user, host and port of `[user@]host[:port]`."""
    user, at, host = entry.rpartition("@")
    port = None
    if match := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]+)", host):
        host, port = match[1], int(match[2])
    if ":" in host:
        host = host.removeprefix("[").removesuffix("]")
    if not (
        (_NAME.fullmatch(host) or _is_ipv6(host))
        and (not at or _USER.fullmatch(user))
        and (port is None or 0 < port < 65536)
    ):
        raise ValueError(
            f"{entry!r} is not a host. Write a name or an IP address, "
            "optionally as user@host or host:port."
        )
    return user or None, host, port


def parse_options(options: str | Iterable[str]) -> dict[str, str]:
    """Return the `key=value` pairs in `options`; a later key replaces an earlier one.

    Pairs are separated by commas, spaces or lines. A value runs up to the next `key=`, so
    `meshes=a:1:cpu,b:2:cpu` is one pair; quote a value that itself holds `key=` or ` #`.
    """
    found: dict[str, str] = {}
    for text in [options] if isinstance(options, str) else options:
        for line in text.lstrip("\ufeff").splitlines():
            rest = line.strip()
            while rest and not rest.startswith("#"):
                key, equals, rest = rest.partition("=")
                if not equals or not re.fullmatch(r"[A-Za-z_][\w.-]*\s*", key):
                    raise ValueError(f"Cannot read the option {line.strip()!r}. Write key=value.")
                found[key.strip()], rest = _take_value(rest)
                rest = rest.lstrip(",; \t")
    return found


def _take_value(text: str) -> tuple[str, str]:
    if quoted := re.match(r"""\s*('[^']*'|"(?:[^"\\]|\\.)*")(?=$|[\s,;])""", text):
        return shlex.split(quoted[1])[0], text[quoted.end() :]
    ends = [
        found.start() for found in (_NEXT_OPTION.search(text), re.search(r"\s#", text)) if found
    ]
    end = min(ends, default=len(text))
    return text[:end].strip().rstrip(",;"), text[end:]


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _expand(entry: str) -> list[str]:
    pieces = _RANGES.split(entry)  # Literal text at even places, range lists at odd ones.
    choices = [_numbers(piece, entry) if i % 2 else [piece] for i, piece in enumerate(pieces)]
    _check_count(math.prod(map(len, choices)), entry)
    return ["".join(parts) for parts in itertools.product(*choices)]


def _numbers(ranges: str, entry: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = re.fullmatch(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(
                f"Cannot read the range {item.strip()!r} in {entry!r}. "
                "Write rising numbers, as in node[01-04,07]."
            )
        first, last = int(match[1]), int(match[2] or match[1])
        _check_count(len(numbers) + last - first + 1, entry)
        numbers += [str(n).zfill(len(match[1])) for n in range(first, last + 1)]
    return numbers


def _check_count(count: int, entry: str) -> None:
    if count > _MAX_HOSTS:
        raise ValueError(f"{entry!r} names over {_MAX_HOSTS:,} hosts. Check its ranges.")
