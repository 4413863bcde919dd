"""The project's speed goals, judged on whichever of their rows a report holds."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from minphi.core.meta import HOST

Row = dict[str, Any]
_LAUNCH_US, _LARGE_BYTES = 2, 30e6


class Goal(NamedTuple):
    name: str
    value: float
    target: float
    is_ceiling: bool = False

    @property
    def is_met(self) -> bool:
        return self.value <= self.target if self.is_ceiling else self.value >= self.target


def goals(report: dict[str, Any]) -> list[Goal]:
    on_host = report["device"] == HOST
    found = [*(_cpu_goals if on_host else _gpu_goals)(report), *_host_goals(report)]
    swept = [row["speedup"].get("torch", math.nan) for row in report["sweep"]]
    found.append(Goal("Sweep: worst row against torch", _least(swept), 0.8 if on_host else 0.95))
    return [goal for goal in found if not math.isnan(goal.value)]


def meets_its_targets(row: Row) -> bool | None:
    """None if it has none, or if the peers that they name did not run."""
    torch = {name: ratio for name, ratio in row["speedup"].items() if name.startswith("torch")}
    eager, best = row["targets"]["torch"], row["targets"]["best_torch"]
    if eager is None or "torch" not in torch or (best and len(torch) < 2):
        return None
    return bool(torch["torch"] >= eager and min(torch.values()) >= (best or 0))


def _gpu_goals(report: dict[str, Any]) -> Iterator[Goal]:
    verdicts = [v for v in map(meets_its_targets, report["rows"]) if v is not None]
    yield Goal(
        "Rows that reach their own targets", sum(verdicts) if verdicts else math.nan, len(verdicts)
    )
    rows = [row for row in report["rows"] if row["id"].startswith(("lerp", "mul"))]
    fastest = [min(ratios) for row in rows if (ratios := _peers(row).values())]
    yield Goal("Elementwise: geometric mean against the fastest peer", _mean(fastest), 1.1)
    shares = [
        row["bytes"]
        / (row["device_us"]["minphi"] - _LAUNCH_US * row["launches"])
        * 1e6
        / report["bandwidth_bytes_per_second"]
        for row in rows
        if row["bytes"] > _LARGE_BYTES
    ]
    yield Goal("Elementwise above 30 MB: least share of bandwidth", _least(shares), 0.8)


def _cpu_goals(report: dict[str, Any]) -> Iterator[Goal]:
    rows = [row for row in report["rows"] if "torch" in row["speedup"]]
    lerps = [row["speedup"]["torch"] for row in rows if row["op"].startswith("lerp")]
    gradients = [row["speedup"]["torch"] for row in rows if row["op"] == "multiply_grad"]
    yield Goal("lerp: geometric mean against torch", _mean(lerps), 1.2)
    yield Goal("Broadcast gradients: geometric mean against torch", _mean(gradients), 2)


def _host_goals(report: dict[str, Any]) -> Iterator[Goal]:
    limits = {"NumPy": 2.5, "torch": 6} if report["device"] == HOST else {"torch": 1.5}
    for row, (kind, limit) in itertools.product(report["calls"], limits.items()):
        if "torch.lerp" in (us := row["host_us"]):
            name = f"{row['id']} on {kind} arrays, over torch.lerp"
            yield Goal(name, us[kind] / us["torch.lerp"], limit, True)
    for name, limit in {
        "import": 0.3,
        "first lerp, cold cache": 4,
        "first lerp, warm cache": 1,
    }.items():
        yield Goal(f"Seconds for the {name}", report["startup"].get(name, math.nan), limit, True)


def _peers(row: Row) -> dict[str, float]:
    """A user's formula runs on our own engine, so it is no rival."""
    return {name: ratio for name, ratio in row["speedup"].items() if name != "formula"}


def _mean(ratios: list[float]) -> float:
    return statistics.geometric_mean(ratios) if ratios else math.nan


def _least(values: list[float]) -> float:
    """NaN, which is no verdict, if any is missing."""
    return math.nan if any(map(math.isnan, values)) else min(values, default=math.nan)
