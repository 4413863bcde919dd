"""The project's speed goals, judged on whichever of their rows a report holds."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

from minphi.bench.jitted import ON_TORCH
from minphi.bench.schema import BenchReport, KernelRow
from minphi.core.meta import HOST

_LAUNCH_US, _LARGE_BYTES = 2, 30e6
_LAYOUT_PEERS = {"add-transposed": "torch.contiguous", "add-transposed-order-k": "torch"}
_MAIN_FORMULAS = "formula-swiglu", "formula-bias-gelu", "formula-snake", "formula-modulate"
_MAIN_ROW_FORMULAS = (
    "row-rms-norm", "row-rms-norm-heads", "row-layer-norm", "row-softmax", "row-cross-entropy",
)  # fmt: skip
_MEDIAN_PEERS = frozenset({"bottleneck", "numbagg"})
_STARTUP_SECONDS = {"import": 0.3, "first lerp, cold cache": 4, "first lerp, warm cache": 1}


class Goal(NamedTuple):
    name: str
    value: float
    target: float
    is_ceiling: bool = False

    @property
    def is_met(self) -> bool:
        return self.value <= self.target if self.is_ceiling else self.value >= self.target


def goals(report: BenchReport) -> Iterator[Goal]:
    on_host = report["device"] == HOST
    yield from (_cpu_goals if on_host else _gpu_goals)(report)
    yield from _host_goals(report)
    yield from _job_goals(report)
    for compiled in report.get("compiles", []):
        if "torch.compile" in (seconds := compiled["seconds"]):
            ratio = seconds["torch.compile"] / seconds["minphi"]
            yield Goal(f"{compiled['id']} against torch.compile", ratio, 8 if on_host else 3)
    for row in report["rows"]:
        if (peer := _LAYOUT_PEERS.get(row["id"], "")) in row["speedup"]:
            yield Goal(f"{row['id']} against {peer}", row["speedup"][peer], 0.9)
    if (sweep := report["sweep"]) and all("torch" in row["speedup"] for row in sweep):
        worst = min(row["speedup"]["torch"] for row in sweep)
        yield Goal("Sweep: worst row against torch", worst, 0.8 if on_host else 0.95)


def meets_its_targets(row: KernelRow) -> bool | None:
    """None if it has none, or if the peers that they name did not run."""
    torch = {name: ratio for name, ratio in row["speedup"].items() if name.startswith("torch")}
    eager, best = row["targets"]["torch"], row["targets"]["best_torch"]
    if eager is None or "torch" not in torch or (best and len(torch) < 2):
        return None
    return bool(torch["torch"] >= eager and min(torch.values()) >= (best or 0))


def formula_speedups(report: BenchReport) -> dict[str, float]:
    """Over torch eager, by the row's id."""
    rows = (row for row in report["rows"] if row["id"].startswith("formula"))
    return {row["id"]: row["speedup"]["torch"] for row in rows if "torch" in row["speedup"]}


def _gpu_goals(report: BenchReport) -> Iterator[Goal]:
    verdicts = [v for v in map(meets_its_targets, report["rows"]) if v is not None]
    if verdicts:
        yield Goal("Rows that reach their own targets", sum(verdicts), len(verdicts))
    for row in report["rows"]:
        if not (row["id"].startswith(("formula", "row")) and "torch.compile" in row["speedup"]):
            continue
        if best := row["targets"]["best_torch"]:
            ratio = min(ratio for name, ratio in row["speedup"].items() if name.startswith("torch"))
            yield Goal(f"{row['id']} against the faster torch", ratio, best)
        else:
            target = row["targets"].get("torch.compile") or 1.1  # older reports hold none
            name = f"{row['id']} against torch.compile"
            yield Goal(name, row["speedup"]["torch.compile"], target)
    fastest, shares = [], []
    for row in (row for row in report["rows"] if row["id"].startswith(("lerp", "mul"))):
        # A user's formula runs on our own engine, so it is no rival.
        if rivals := [ratio for name, ratio in row["speedup"].items() if name != "formula"]:
            fastest.append(min(rivals))
        if row["bytes"] > _LARGE_BYTES:
            seconds = (row["device_us"]["minphi"] - _LAUNCH_US * row["launches"]) / 1e6
            shares.append(row["bytes"] / seconds / report["bandwidth_bytes_per_second"])
    if fastest:
        name = "Elementwise: geometric mean against the fastest peer"
        yield Goal(name, geometric_mean(fastest), 1.1)
    if shares:
        yield Goal("Elementwise above 30 MB: least share of bandwidth", min(shares), 0.8)


def _cpu_goals(report: BenchReport) -> Iterator[Goal]:
    rows = [row for row in report["rows"] if "torch" in row["speedup"]]
    for op, name, target in (("lerp", "lerp", 1.2), ("multiply_grad", "Broadcast gradients", 2)):
        if ratios := [row["speedup"]["torch"] for row in rows if row["op"].startswith(op)]:
            yield Goal(f"{name}: geometric mean against torch", geometric_mean(ratios), target)
    if formulas := formula_speedups(report):
        if ratios := [formulas[name] for name in _MAIN_FORMULAS if name in formulas]:
            yield Goal("Main formulas: geometric mean against torch", geometric_mean(ratios), 2)
        yield Goal("Formulas: worst row against torch", min(formulas.values()), 1)
    if along := {row["id"]: row["speedup"]["torch"] for row in rows if row["id"].startswith("row")}:
        if ratios := [along[name] for name in _MAIN_ROW_FORMULAS if name in along]:
            yield Goal(
                "Main row formulas: geometric mean against torch", geometric_mean(ratios), 1.3
            )
        yield Goal("Row formulas: worst row against torch", min(along.values()), 0.9)
    if ratios := [row["speedup"]["torch"] for row in rows if row["op"] == "topk"]:
        yield Goal("topk: geometric mean against torch", geometric_mean(ratios), 2)
    medians = [row["speedup"] for row in report["rows"] if row["id"].startswith("nanmedian")]
    if ratios := [min(s[p] for p in _MEDIAN_PEERS) for s in medians if s.keys() >= _MEDIAN_PEERS]:
        yield Goal("nanmedian: geometric mean against the faster peer", geometric_mean(ratios), 3)
        yield Goal("nanmedian: worst row against the faster peer", min(ratios), 2)
    for row in rows:
        if row["id"] == f"math-{row['op']}" and row["op"] != "gelu":  # a function, in float32
            yield Goal(f"{row['id']} against torch", row["speedup"]["torch"], 0.9)


def _job_goals(report: BenchReport) -> Iterator[Goal]:
    for row in report.get("jobs", []):
        name, wall, first = row["id"], row["wall_us"], row.get("first_seconds")
        if name.startswith("foreach"):
            target = 1.1 if name == "foreach-adamw" and report["device"] != HOST else 1
            yield Goal(f"{name} against torch", wall["torch"] / wall["minphi"], target)
        elif name.startswith("jax"):
            yield Goal(
                f"{name}, over its time {ON_TORCH}", wall["minphi"] / wall[ON_TORCH], 1.2, True
            )
        elif first:
            for figures, what, target in (wall, name, 0.95), (first, f"Building {name}", 3):
                best = min(figure for peer, figure in figures.items() if "compile" in peer)
                yield Goal(f"{what} against torch.compile", best / figures["minphi"], target)


def _host_goals(report: BenchReport) -> Iterator[Goal]:
    limits = {"NumPy": 2.5, "torch": 6} if report["device"] == HOST else {"torch": 1.5, "CuPy": 1.5}
    for row in report["calls"]:
        name, us, ratios = row["id"], row["host_us"], row.get("ratios", {})
        if name in ("call-new-shape", "call-new-broadcast"):
            for kind in (kind for kind in us if kind != "torch.lerp"):
                yield Goal(f"{name} on {kind} arrays, in µs", us[kind], 100, True)
        elif name.startswith("call-lerp"):  # older reports hold no ratios
            for kind in (kind for kind in limits if kind in us and "torch.lerp" in us):
                ratio = us[kind] / us["torch.lerp"]
                yield Goal(f"{name} on {kind} arrays, over torch.lerp", ratio, limits[kind], True)
        elif name == "call-conditional":
            yield from (Goal(f"{name}: {k}, over plain", r, 1.05, True) for k, r in ratios.items())
        else:
            peer = "a bare Function" if "autograd" in name else "a constant call"
            yield from (Goal(f"{name}: {k}, over {peer}", r, 1.25, True) for k, r in ratios.items())
    for name, limit in _STARTUP_SECONDS.items():
        if name in report["startup"]:
            yield Goal(f"Seconds for the {name}", report["startup"][name], limit, True)
