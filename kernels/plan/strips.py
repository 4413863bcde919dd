"""Reorders a loop whose input is transposed, so that it uses whole cache lines on both sides."""

import math
from dataclasses import replace

from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import Dim

_LINE_BYTES = 64
_CACHED_BYTES = 1 << 20  # a smaller input stays in cache in any order
STRIP_BYTES = {"CPU": 256, "GPU": 32}


def in_strips(loop: Loop, backend: str) -> list[tuple[Loop, dict[int, int]]]:
    """Loops that do the same work, each with the byte offsets to add to the launch's addresses.

    The first runs down strips of a few columns. The second does the columns left over.
    """
    (columns, *outer), operands = loop.swept, loop.body.operands
    rows = None if loop.body.sums else _transposed_dimension(loop)
    width = STRIP_BYTES[backend] // operands[loop.lead].dtype.itemsize
    if rows is None or columns.size < 2 * width:
        return [(loop, {})]
    outer = [outer.pop(rows - 1), *outer]
    strips, left = divmod(columns.size, width)
    across = Dim(strips, tuple(width * stride for stride in columns.strides))
    loops: list[tuple[Loop, dict[int, int]]] = [
        (replace(loop, swept=(columns._replace(size=width), outer[0], across, *outer[1:])), {})
    ]
    if left:
        steps = zip(loop.positions, across.strides, operands, strict=True)
        offsets = {p: strips * step * one.dtype.itemsize for p, step, one in steps if step}
        loops.append((replace(loop, swept=(columns._replace(size=left), *outer)), offsets))
    return loops


def _transposed_dimension(loop: Loop) -> int | None:
    """That along which a large input is dense, while each column takes it to another cache line."""
    for n, operand in enumerate(loop.body.operands):
        steps = [abs(dim.strides[n]) * operand.dtype.itemsize for dim in loop.swept]
        size = math.prod(dim.size for dim in loop.swept if dim.strides[n]) * operand.dtype.itemsize
        if steps[0] >= _LINE_BYTES and size >= _CACHED_BYTES and operand.dtype.itemsize in steps:
            return steps.index(operand.dtype.itemsize)
    return None
