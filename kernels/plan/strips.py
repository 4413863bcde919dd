"""Reorders a loop whose input is transposed, so that it uses whole cache lines on both sides."""

import math
from collections.abc import Callable, Sequence

from minphi.core.kernel import Launch
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import Dim

_LINE_BYTES = 64
_CACHED_BYTES = 1 << 20  # a smaller input stays in cache in any order


def in_strips(loop: Loop, strip_bytes: int) -> list[Loop]:
    """One loop runs down strips of a few columns, and a second does any columns left over."""
    width = strip_bytes // loop.body.itemsizes[loop.lead]
    is_wide = len(loop.swept) > 1 and loop.swept[0].size >= 2 * width
    if loop.body.sums or not is_wide or (rows := _transposed_dimension(loop)) is None:
        return [loop]
    columns, *outer = loop.swept
    down, (strips, left) = outer.pop(rows - 1), divmod(columns.size, width)
    across = Dim(strips, columns.strides_times(width))
    whole = loop._replace(swept=(Dim(width, columns.strides), down, across, *outer))
    rest = loop._replace(swept=(Dim(left, columns.strides), down, *outer))
    return [whole, rest] if left else [whole]


def bind_in_strips(loop: Loop, strip_bytes: int, bind: Callable[[Loop], Launch]) -> Launch:
    parts = in_strips(loop, strip_bytes)
    whole = bind(parts[0])
    if len(parts) == 1:
        return whole
    columns = loop.swept[0]
    steps = columns.strides_times(columns.size - parts[1].swept[0].size)
    offsets = [step * itemsize for step, itemsize in zip(steps, loop.body.itemsizes, strict=True)]
    rest = shifted_launch(bind(parts[1]), loop.positions, offsets)

    def launch(*addresses: int) -> None:
        whole.run(*addresses)
        rest.run(*addresses)

    return Launch(launch)


def shifted_launch(launch: Launch, positions: Sequence[int], offsets: Sequence[int]) -> Launch:
    """The launch, on addresses that are moved by some bytes."""
    moves = [pair for pair in zip(positions, offsets, strict=True) if pair[1]]

    def run(*addresses: int) -> None:
        moved = list(addresses)
        for position, offset in moves:
            moved[position] += offset
        launch.run(*moved)

    return Launch(run)


def _transposed_dimension(loop: Loop) -> int | None:
    """That along which a large input is dense, while each column takes it to another cache line."""
    for n, itemsize in enumerate(loop.body.itemsizes):
        if abs(loop.swept[0].strides[n]) * itemsize >= _LINE_BYTES:
            steps = [abs(dim.strides[n]) for dim in loop.swept]
            size = math.prod(dim.size for dim in loop.swept if dim.strides[n]) * itemsize
            if size >= _CACHED_BYTES and 1 in steps:
                return steps.index(1)
    return None
