"""Chooses which of a gradient's sums one pass over the big operands can do.

Sums of one shape simply share the pass. Otherwise it keeps every axis that any of them keeps, and
a small second loop finishes those that keep fewer. A pass down columns can also sum along its rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

MOST_SUMS = 4  # in one pass, since each takes registers
_LEAST_TERMS = 16  # behind each partial sum, which keeps the partial sums small
_LEAST_ROW = 64
Axes = frozenset[int]


class Pass(NamedTuple):
    kept: Axes
    sums: list[int]
    row_sums: list[int]


def choose_pass(sums: dict[int, Axes], shape: Sequence[int], inner: int | None) -> Pass:
    """`sums` has the axes that each keeps. `inner` is the axis along which rows are dense."""

    def size(axes: Axes) -> int:
        return math.prod([shape[axis] for axis in axes])

    first, *rest = sorted(sums, key=lambda n: (inner not in sums[n], -size(sums[n])))
    kept, joined, along_rows = sums[first], [first], []
    most = math.prod(shape) // _LEAST_TERMS
    has_long_rows = inner is not None and inner in kept and shape[inner] >= _LEAST_ROW
    for n in rest:
        is_alike = all(sums[other] == sums[n] for other in joined)
        if is_alike or 0 < size(kept | sums[n]) <= most:
            kept |= sums[n]
            joined.append(n)
        elif most and has_long_rows and inner not in sums[n]:
            along_rows.append(n)
        if len(joined) + len(along_rows) == MOST_SUMS:
            break
    return Pass(kept, joined, along_rows)
