"""Show results as a table and as a chart."""

import math

from harness.driver import Result


def number(value: float) -> str:
    digits = max(0, 2 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{min(digits, 3)}f}"


def _lines(result: Result) -> list[list[str]]:
    row = result.row

    def figure(label):
        if label in result.failed:
            return "failed"
        value = result.median(label)
        return "not run" if value is None else f"{number(value)} {row.unit}"

    lines = []
    for label in [None, *(label for label in row.cases if label != "ours")]:
        targets = [target for target in row.targets if target.against == label]
        if label is None and not targets:
            continue
        ratio = result.advantage(label) if label else None
        lines.append(
            [
                "" if lines else row.title,
                "" if lines else figure("ours"),
                f"{label}: {figure(label)}" if label else "",
                "" if ratio is None else f"{number(ratio)}×",
                "; ".join(target.text for target in targets),
                "; ".join(map(result.verdict, targets)),
            ]
        )
    return lines


def table(results: list[Result], markdown: bool = False) -> str:
    lines = [["Work", "Ours", "Against", "Advantage", "Target", "Result"]]
    lines += [line for result in results for line in _lines(result)]
    if markdown:
        lines.insert(1, ["---"] * len(lines[0]))
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def chart(results: list[Result], path: str) -> None:
    """Draw our advantage over each peer, or over the floors if no peer ran."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    colours = {"torchmonarch": "#4477aa", "ray": "#ee7733"}
    bars = [
        (f"{result.row.title}: {label}", ratio, case.system)
        for result in results
        for label, case in result.row.cases.items()
        if label != "ours" and (ratio := result.advantage(label))
    ]
    bars = [bar for bar in bars if bar[2] in colours] or bars
    figure = Figure(figsize=(10, 1 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    drawn = axes.barh(
        [name for name, _, _ in bars],
        [ratio - 1 for _, ratio, _ in bars],
        left=1,
        color=[colours.get(system, "#999999") for _, _, system in bars],
    )
    axes.bar_label(drawn, [f"{number(ratio)}×" for _, ratio, _ in bars], padding=3)
    ratios = [1, *(ratio for _, ratio, _ in bars)]
    axes.set(xscale="log", xlim=(min(ratios) / 2, max(ratios) * 2.5))
    axes.set_xlabel("How many times better monarch-mesh is (log scale)")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=130)
