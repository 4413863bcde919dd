"""Lays a row loop out over GPU threads, and chooses its kernel. Pure arithmetic: it needs no GPU.

A block is `slots` rows by `lanes` threads for each. A thread takes `packs` packs of `width`
elements at a time. If that covers the row, it is held in registers. A longer one is read again in
each pass, and if such rows are few, each is cut into pieces and every pass is a launch.

None of it depends on addresses, so the order of a sum does not either.
"""

from typing import Generic, NamedTuple

from minphi.kernels.cuda.map.variants import (
    NARROW_LIMIT,
    PACK_BYTES,
    SAME,
    SCATTERED,
    UNALIGNED,
    VECTOR,
    WARP,
    WIDEST_PACK,
    Access,
)
from minphi.kernels.expr.nodes import Level
from minphi.kernels.plan.body import Body
from minphi.kernels.plan.row_loops import RowLoop, graph_of
from minphi.kernels.plan.spaces import Word, ceil_div, ceil_power_of_two, count

_FEWEST_THREADS, _MOST_THREADS = 256, 512  # in a block
_HELD_VALUES = 128  # of a thread's elements, over all operands, of which many die early
_MOST_ITEMS, _MOST_PACKS = 32, 8  # of one operand, in a thread
_STREAMED_ITEMS = 16
_RAGGED_ROW = 128  # a shorter row has too few lanes to take its edges
_SUMMING_THREADS = 512  # that a multiprocessor holds at 128 registers each
_BUSY_THREADS = 1024  # for each multiprocessor
_MOST_SUMMED_ROWS = 1024  # by one thread, for accuracy


class RowVariant(NamedTuple):
    """All that the machine code depends on. Sizes and strides are run-time arguments."""

    body: Body
    access: tuple[Access, ...]
    width: int
    packs: int
    lanes: int
    slots: int
    by_columns: bool  # neighbouring threads have neighbouring rows
    is_held: bool
    is_split: bool  # into pieces
    aligned_to: int | None  # in ragged rows, the operand whose packs are aligned
    prefetched: tuple[int, ...]  # the inputs of its next row that a block which stays asks for
    ranks: tuple[int, int]  # of the swept and the kept space
    index_bits: int  # within a row

    @property
    def threads(self) -> int:
        return self.lanes * self.slots

    def unaligned(self, operands: tuple[int, ...]) -> "RowVariant":
        """For addresses that rule out these operands' vectors. It adds in the same order."""
        access = [UNALIGNED if n in operands else one for n, one in enumerate(self.access)]
        return self._replace(access=tuple(access))


class Sizes(NamedTuple, Generic[Word]):
    """The kernel's first constants. Then come each operand's step along a row, and the spaces."""

    length: Word
    swept: Word
    splits: Word  # blocks that share one group of swept rows
    pieces: Word
    piece_length: Word
    partial_length: Word  # elements in one split's partial sum


def plan_rows(loop: RowLoop, multiprocessors: int) -> tuple[RowVariant, Sizes[int]]:
    body, (length, steps), swept = loop.body, loop.along, count(loop.swept)
    width, aligned_to = _pack_width(loop)
    needed = length // width
    if loop.by_columns:
        slots = min(WARP, ceil_power_of_two(loop.swept[0].size))
        most_lanes = _MOST_THREADS // slots
    else:
        slots, most_lanes = 1, _MOST_THREADS
    graph, is_few = graph_of(body), loop.rows * WARP < multiprocessors * _BUSY_THREADS
    live = sum(one.level is Level.ELEMENT for one in graph.parameters) + len(body.sums) + 1
    most = max(min(_HELD_VALUES // (live * width), _MOST_ITEMS // width, _MOST_PACKS), 1)
    is_held = length > 0 and needed <= most * most_lanes
    # A warp needs no barrier. Beyond one, and where rows are few, threads take less each.
    wanted = most if needed <= most * WARP and not is_few else min(most, max(16 // width, 1))
    fewest = 2 * width if aligned_to is not None else min(ceil_power_of_two(needed), 4)
    lanes = min(max(ceil_power_of_two(ceil_div(needed, wanted)), fewest), most_lanes)
    packs = ceil_div(needed, lanes) if is_held else min(_STREAMED_ITEMS // width, most)
    if is_held or not length:
        slots = max(slots, _FEWEST_THREADS // lanes)

    groups, threads, span = count(loop.kept), lanes * slots, lanes * packs * width
    splits = ceil_div(swept, slots)
    if body.sums:
        resident = ceil_div(multiprocessors * _SUMMING_THREADS, threads * groups)
        # A partial sum is as long as a row, so each must stand for several.
        splits = max(min(resident, ceil_div(splits, 8)), ceil_div(splits, _MOST_SUMMED_ROWS))
    idle = multiprocessors * _BUSY_THREADS // (threads * splits * groups)
    pieces = 1 if is_held or idle < 4 else max(min(idle, length // (2 * span)), 1)
    piece_length = ceil_div(length, pieces * span) * span
    pieces = ceil_div(length, piece_length or 1) or 1
    reach = (length + span) * max(1, *map(abs, steps))
    moving = [n for n in body.inputs if steps[n] == 1 and loop.swept[0].strides[n]]
    prefetched = tuple(moving) if body.sums and is_held else ()
    variant = RowVariant(
        body, tuple([_access(loop, n, width, aligned_to) for n in range(len(steps))]), width, packs,
        lanes, slots, loop.by_columns, is_held, pieces > 1, aligned_to, prefetched,
        (len(loop.swept), len(loop.kept)), 32 if reach < NARROW_LIMIT else 64,
    )  # fmt: skip
    return variant, Sizes(length, swept, splits, pieces, piece_length, groups * length)


def _pack_width(loop: RowLoop) -> tuple[int, int | None]:
    """With the operand that packs are aligned to, if the rows do not hold whole ones."""
    body, (length, steps) = loop.body, loop.along
    dense = [n for n in range(body.outputs.stop) if steps[n] == 1]
    moving = [n for n in dense if any(dim.strides[n] for dim in loop.swept + loop.kept)] or dense
    if loop.by_columns or not moving:
        return 1, None
    lead = max(moving, key=lambda n: (body.itemsizes[n], n))
    width = widest = min(PACK_BYTES // body.itemsizes[lead], WIDEST_PACK)
    starts = [length, *[dim.strides[lead] for dim in loop.swept + loop.kept]]
    while any(start % width for start in starts):
        width //= 2
    # A thread that adds down columns must have the same ones in every row.
    if 2 * width <= widest and length >= _RAGGED_ROW and not body.sums:
        return widest, lead
    return width, None


def _access(loop: RowLoop, n: int, width: int, aligned_to: int | None) -> Access:
    if (step := loop.along.strides[n]) != 1:
        return SCATTERED if step else SAME
    dims = loop.swept + loop.kept
    gaps = [dim.strides[n] - (0 if aligned_to is None else dim.strides[aligned_to]) for dim in dims]
    return UNALIGNED if width == 1 or any(gap % width for gap in gaps) else VECTOR
