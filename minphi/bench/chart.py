"""A report's ratios as an SVG chart."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from minphi.bench.schema import BenchReport

# Colours that stay apart for colour-blind readers, each with a marker of its own.
_STYLES = {
    "torch": ("#D55E00", "o"),
    "torch.compile": ("#0072B2", "s"),
    "torch.topk": ("#56B4E9", "D"),
    "torch.contiguous": ("#E69F00", "P"),
    "torch.compile of vjp": ("#56B4E9", "d"),
    "on torch tensors": ("#009E73", "*"),
    "liger": ("#CC79A7", "X"),
    "jax": ("#009E73", "^"),
    "numpy": ("#777777", "v"),
    "bottleneck": ("#E69F00", "<"),
    "numbagg": ("#CC79A7", ">"),
}
Ratios = dict[str, float]  # by peer


def chart(report: BenchReport) -> str:
    if not (lines := _lines(report)):
        raise ValueError("--chart has no ratios to draw; add a row such as 'lerp-*'")
    figure = Figure(figsize=(8, 1.5 + 0.22 * len(lines)), layout="constrained")
    axes = figure.subplots()
    placed = [(ratios, y) for y, rows in enumerate(lines.values()) for ratios in rows]
    for peer, (colour, marker) in _STYLES.items():
        if points := [(ratios[peer], y) for ratios, y in placed if peer in ratios]:
            axes.plot(*zip(*points, strict=True), marker, color=colour, label=peer, markersize=5)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(range(len(lines)), list(lines), parse_math=False)
    axes.set_ylim(len(lines) - 0.4, -0.6)
    axes.set_xlabel("Peer's time over minphi's: right of the line, minphi is faster")
    axes.set_title(report["hardware"], fontsize=10, parse_math=False)
    axes.grid(color="#E5E5E5")
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=6, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "minphi"}):
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()


def _lines(report: BenchReport) -> dict[str, list[Ratios]]:
    lines = {row["id"]: [row["speedup"]] for row in report["rows"]}
    if sweep := report["sweep"]:
        lines[f"sweep ({len(sweep)} shapes)"] = [row["speedup"] for row in sweep]
    timed = [(row["id"], row["wall_us"], "built") for row in report["programs"]]
    timed += [(row["id"], row["wall_us"], "minphi") for row in report.get("jobs", [])]
    timed += [(row["id"], row["seconds"], "minphi") for row in report.get("compiles", [])]
    for name, times, ours in timed:
        lines[name] = [{peer: time / times[ours] for peer, time in times.items()}]
    return lines
