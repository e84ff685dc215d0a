"""Read and write durations such as "1m 30s". Pure functions, for any thread."""

_NANOSECONDS = {
    unit: scale
    for scale, units in (
        (86_400 * 10**9, "d day days"),
        (3_600 * 10**9, "h hr hrs hour hours"),
        (60 * 10**9, "m min mins minute minutes"),
        (10**9, "s sec secs second seconds"),
        (10**6, "ms msec millis"),
        (10**3, "us µs usec"),
        (1, "ns nsec"),
    )
    for unit in units.split()
}


def parse(text: str) -> float:
    """Return `text` in seconds, or raise ValueError."""
    rest, total = text.strip(), 0
    while True:
        after_number = rest.lstrip("0123456789.")
        number = rest.removesuffix(after_number)
        after_number = after_number.lstrip()
        rest = after_number.lstrip("abcdefghijklmnopqrstuvwxyzµ")
        unit = after_number.removesuffix(rest)
        if not number.replace(".", "", 1).isdigit() or unit not in _NANOSECONDS:
            raise ValueError(f'Invalid duration {text!r}; write one like "30s" or "1m 500ms"')
        total += round(float(number) * _NANOSECONDS[unit])
        if not (rest := rest.lstrip()):
            return total / 10**9


def render(seconds: float) -> str:
    left, parts = round(seconds * 10**9), []
    for unit in ("d", "h", "m", "s", "ms", "us", "ns"):
        count, left = divmod(left, _NANOSECONDS[unit])
        if count:
            parts.append(f"{count}{unit}")
    return " ".join(parts) or "0s"
