"""Lays a row loop out over GPU threads, and chooses its kernel. Pure arithmetic: it needs no GPU.

A block is `slots` rows by `lanes` threads for each. A thread takes `packs` packs of `width`
elements at a time. If that covers the row, it is held in registers. A longer one is read again in
each pass, and if such rows are few, each is cut into pieces and every pass is a launch. Where
memory runs across the rows, so do the packs, and a slot is that many rows.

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
from minphi.kernels.cuda.rows.stages import as_computed
from minphi.kernels.expr.nodes import Level
from minphi.kernels.plan.body import Body
from minphi.kernels.plan.row_loops import RowLoop, graph_of
from minphi.kernels.plan.spaces import Dim, Space, Word, ceil_div, ceil_power_of_two, count

_FEWEST_THREADS, _MOST_THREADS = 256, 512  # in a block
_HELD_VALUES = 144  # of a thread's elements, over all operands, of which many die early
_MOST_ITEMS, _MOST_PACKS = 32, 16  # of one operand, in a thread
_STREAMED_ITEMS, _STREAMED_THREADS = 16, 256
_RAGGED_ROW = 128  # a shorter row has too few lanes to take its edges
_COLUMN_SLOTS, _COLUMN_WIDTH = 16, 4  # more would cost each thread many rows' reductions
_SUMMING_THREADS = 512  # that a multiprocessor holds at 128 registers each
_BUSY_THREADS = 1024  # for each multiprocessor
_MOST_SUMMED_ROWS = 1024  # by one thread, for accuracy


class RowVariant(NamedTuple):
    """All that the machine code depends on. Sizes and strides are run-time arguments."""

    body: Body
    access: tuple[Access, ...]
    width: int
    packs: int
    whole_packs: int  # the first ones, which are inside the row for every lane
    lanes: int
    slots: int
    by_columns: bool  # neighbouring threads, and a pack's elements, have neighbouring rows
    is_held: bool
    is_split: bool  # into pieces
    aligned_to: int | None  # in ragged rows, the operand whose packs are aligned
    streams: tuple[int, ...]  # the inputs that differ between rows, and so come from far away
    prefetched: tuple[int, ...]  # those of its next row that a block which stays asks for
    resident: int  # the blocks that must fit in a multiprocessor
    ranks: tuple[int, int]  # of the swept and the kept space
    index_bits: int  # within a row

    @property
    def threads(self) -> int:
        return self.lanes * self.slots

    @property
    def across(self) -> int:
        """The rows that a pack covers."""
        return self.width if self.by_columns else 1

    @property
    def span(self) -> int:
        """The columns that a pack covers."""
        return self.width // self.across

    @property
    def step(self) -> int:
        """The columns that all the lanes' packs cover."""
        return self.lanes * self.packs * self.span

    def unaligned(self, operands: tuple[int, ...]) -> "RowVariant":
        """For addresses that rule out these operands' vectors. It adds in the same order."""
        access = [UNALIGNED if n in operands else one for n, one in enumerate(self.access)]
        return self._replace(access=tuple(access))


class Sizes(NamedTuple, Generic[Word]):
    """The kernel's first constants. Then come each operand's step along a row, and the spaces."""

    length: Word
    rows: Word
    swept: Word  # in slots
    splits: Word  # blocks that share one group of swept rows
    pieces: Word
    piece_length: Word
    partial_length: Word  # elements in one split's partial sum


class _Layout(NamedTuple):
    packs: int
    lanes: int
    slots: int
    is_held: bool


def plan_rows(loop: RowLoop, multiprocessors: int) -> tuple[RowVariant, Sizes[int]]:
    body, (length, steps), groups = loop.body, loop.along, count(loop.kept)
    width, aligned_to = _pack_width(loop)
    across, span = (width, 1) if loop.by_columns else (1, width)
    packs, lanes, slots, is_held = _layout(loop, width, aligned_to is not None, multiprocessors)
    swept, threads, step = count(loop.swept) // across, lanes * slots, lanes * packs * span
    splits, resident = ceil_div(swept, slots), _resident(loop, packs * width, threads, is_held)
    if body.sums:
        wave = ceil_div(multiprocessors * resident, groups)
        # A partial sum is as long as a row, so each must stand for several.
        fewest = ceil_div(splits * across, _MOST_SUMMED_ROWS)
        splits = max(min(wave, ceil_div(splits, 8)), fewest)
    idle = multiprocessors * _BUSY_THREADS // (threads * splits * groups)
    pieces = 1 if is_held or idle < 4 else max(min(idle, length // (2 * step)), 1)
    piece_length = ceil_div(length, pieces * step) * step
    pieces = ceil_div(length, piece_length or 1) or 1
    reach = (length + 4 * step) * max(1, *map(abs, steps))
    packed = length if aligned_to is None else length - width + 1  # at least
    streams = tuple([n for n in body.inputs if loop.swept[0].strides[n]])
    stays = bool(body.sums) and is_held and not loop.by_columns
    prefetched = tuple([n for n in streams if steps[n] == 1 and stays])
    access = tuple([_access(loop, n, width, aligned_to) for n in range(len(steps))])
    variant = RowVariant(
        as_computed(body), access, width, packs, packed // (lanes * span) * is_held, lanes, slots,
        loop.by_columns, is_held, pieces > 1, aligned_to, streams, prefetched, resident,
        (len(loop.swept), len(loop.kept)), 32 if reach < NARROW_LIMIT else 64,
    )  # fmt: skip
    return variant, Sizes(length, loop.rows, swept, splits, pieces, piece_length, groups * length)


def _layout(loop: RowLoop, width: int, is_ragged: bool, multiprocessors: int) -> _Layout:
    length, inputs = loop.along.size, graph_of(loop.body).parameters
    live = sum(one.level is Level.ELEMENT for one in inputs) + len(loop.body.sums) + 1
    most = max(min(_HELD_VALUES // (live * width), _MOST_ITEMS // width, _MOST_PACKS), 1)
    usual = min(most, max(_STREAMED_ITEMS // width, 1))
    if loop.by_columns:
        needed, slots = length, min(_COLUMN_SLOTS, ceil_power_of_two(loop.swept[0].size // width))
        wanted, fewest = most, 1
    else:
        needed, slots = length // width, 1
        # A warp needs no barrier. Beyond one, and where rows are few, threads take less each.
        is_few = loop.rows * WARP < multiprocessors * _BUSY_THREADS
        wanted = most if WARP < needed <= most * WARP and not is_few else usual
        fewest = 2 * width if is_ragged else min(ceil_power_of_two(needed), 4)
    if length and needed > most * (_MOST_THREADS // slots):
        is_few = loop.rows * _STREAMED_THREADS < multiprocessors * _BUSY_THREADS
        threads = _MOST_THREADS if is_few and not loop.by_columns else _STREAMED_THREADS
        return _Layout(usual, threads // slots, slots, False)
    lanes = min(max(ceil_power_of_two(ceil_div(needed, wanted)), fewest), _MOST_THREADS // slots)
    packs = ceil_div(needed, lanes) if length else usual
    return _Layout(packs, lanes, max(slots, _FEWEST_THREADS // lanes), length > 0)


def _resident(loop: RowLoop, items: int, threads: int, is_held: bool) -> int:
    return max(_SUMMING_THREADS // threads, 1) if loop.body.sums else 0


def _directions(loop: RowLoop) -> tuple[Dim, Space]:
    """The dimension that packs run along, and the others."""
    if loop.by_columns:
        return loop.swept[0], (loop.along, *loop.swept[1:], *loop.kept)
    return loop.along, loop.swept + loop.kept


def _pack_width(loop: RowLoop) -> tuple[int, int | None]:
    """With the operand that packs are aligned to, if the rows do not hold whole ones."""
    body, ((length, steps), others) = loop.body, _directions(loop)
    dense = [n for n in range(body.outputs.stop) if steps[n] == 1]
    moving = [n for n in dense if any(dim.strides[n] for dim in others)] or dense
    if not moving:
        return 1, None
    lead = max(moving, key=lambda n: (loop.along.strides[n] != 0, body.itemsizes[n], n))
    width = widest = min(PACK_BYTES // body.itemsizes[lead], WIDEST_PACK)
    if loop.by_columns and loop.along.size > _MOST_ITEMS // width:
        width = min(width, _COLUMN_WIDTH)
    starts = [length, *[dim.strides[lead] for dim in others]]
    while any(start % width for start in starts):
        width //= 2
    # A thread that adds down columns must have the same ones in every row.
    if 2 * width <= widest and length >= _RAGGED_ROW and not (body.sums or loop.by_columns):
        return widest, lead
    return width, None


def _access(loop: RowLoop, n: int, width: int, aligned_to: int | None) -> Access:
    inner, dims = _directions(loop)
    if (step := inner.strides[n]) != 1:
        return SCATTERED if step else SAME
    gaps = [dim.strides[n] - (0 if aligned_to is None else dim.strides[aligned_to]) for dim in dims]
    return UNALIGNED if width == 1 or any(gap % width for gap in gaps) else VECTOR
