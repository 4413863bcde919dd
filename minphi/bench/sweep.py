"""Random workloads, to find the kinds of shape that the chosen rows miss."""

import math
import random

from minphi.bench.expressions import EXPRESSIONS
from minphi.bench.workloads import Workload
from minphi.core.dtypes import FLOATS
from minphi.core.meta import Shape

COUNT = 60
_VIEWS = ("dense", "misaligned", "channels-last", "sliced", "channels-last")
_SIZE_BITS = 17, 23  # below this, a call's time is mostly the host's


def sweep(seed: int = 0) -> list[Workload]:
    """Every op meets every view."""
    draw, ops = random.Random(seed), [*EXPRESSIONS, "kthvalue"]
    rows = []
    for number in range(COUNT):
        op, view = ops[number % len(ops)], _VIEWS[number // len(ops) % len(_VIEWS)]
        full = _shape(draw, 4 if view == "channels-last" else draw.randint(1, 4))
        x, y = draw.sample([full, _broadcast_from(draw, full)], 2)
        axis = draw.randrange(len(full))
        is_selection, takes_tensor = op == "kthvalue", draw.random() < 0.7
        workload = Workload(
            f"sweep-{number:02}",
            op,
            draw.choice(FLOATS).name,
            x=full if is_selection else x,
            y=() if is_selection else y,
            weight=_broadcast_from(draw, full) if "lerp" in op and takes_tensor else 0.3,
            k=draw.randint(1, full[axis]),
            axis=axis,
            view=view,
        )
        rows.append(workload)
    return rows


def _shape(draw: random.Random, rank: int) -> Shape:
    bits, shares = draw.uniform(*_SIZE_BITS), [draw.random() + 0.15 for _ in range(rank)]
    return tuple(max(round(2 ** (bits * share / math.fsum(shares))), 2) for share in shares)


def _broadcast_from(draw: random.Random, full: Shape) -> Shape:
    shape = tuple(size if draw.random() < 0.55 else 1 for size in full)
    return shape[draw.randrange(len(full)) :] if draw.random() < 0.25 else shape
