"""Lays a row loop out over GPU threads, and chooses its kernel. Pure arithmetic: it needs no GPU.

A block is `slots` rows by `lanes` threads for each. A thread takes `packs` packs of `width`
elements at a time. If that covers the row, it is held in registers. A longer one is read again in
each pass. It is cut into pieces, and every pass is a launch, if such rows are few, or so that a
thread can hold its sums down columns. Where memory runs across the rows, so do the packs, and a
slot is that many rows.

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

_FEWEST_THREADS, _USUAL_THREADS, _MOST_THREADS = 128, 256, 512  # in a block
# Of a thread's elements, over all operands, of which many die early: in 128 registers, and in 168.
_LIGHT_VALUES, _HEAVY_VALUES = 120, 144
_USUAL_ITEMS, _MOST_ITEMS, _MOST_PACKS = 16, 32, 16  # of one operand, in a thread
_MOST_HELD_PIECES = 256  # since each block joins them all
_SMALL_PARTIALS = 1 << 18  # elements
SECTOR_BYTES = 32
_RAGGED_ROW = 128  # a shorter row has too few lanes to take its edges
_COLUMN_SLOTS, _COLUMN_WIDTH = 16, 4  # more would cost each thread many rows' reductions
_LIGHT_THREADS, _HEAVY_THREADS = 512, 384  # that a multiprocessor holds of those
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
    is_held: bool  # a row, or else a piece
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
    splits, resident = ceil_div(swept, slots), 0
    pieces = ceil_div(length // span * span, step) if is_held else 1
    if body.sums:
        is_light = _operands(loop) * packs * width <= _LIGHT_VALUES
        resident = _resident(is_light, threads)
        wave = max(multiprocessors * resident // (groups * pieces), 1)
        # A partial sum is as long as a row, so each must stand for several.
        room = max(swept * across // 8, _SMALL_PARTIALS // (groups * length * len(body.sums) or 1))
        splits = max(min(splits, wave, room), ceil_div(splits * across, _MOST_SUMMED_ROWS))
    piece_length = step
    if not is_held:
        busy = multiprocessors * _BUSY_THREADS // (1 + loop.by_columns)
        idle = busy // (threads * splits * groups)
        pieces = 1 if idle < 4 else max(min(idle, length // (2 * step)), 1)
        piece_length = ceil_div(length, pieces * step) * step
        pieces = ceil_div(length, piece_length or 1) or 1
    reach = (length + 4 * step) * max(1, *map(abs, steps))
    packed = length if aligned_to is None else length - width + 1  # at least
    whole = packed // (lanes * span) if is_held and pieces == 1 else 0
    streams = tuple([n for n in body.inputs if loop.swept[0].strides[n]])
    stays = bool(body.sums) and is_held and not loop.by_columns
    prefetched = tuple([n for n in streams if steps[n] == 1 and stays])
    access = tuple([_access(loop, n, width, aligned_to) for n in range(len(steps))])
    variant = RowVariant(
        as_computed(body), access, width, packs, whole, lanes, slots,
        loop.by_columns, is_held, pieces > 1, aligned_to, streams, prefetched, resident,
        (len(loop.swept), len(loop.kept)), 32 if reach < NARROW_LIMIT else 64,
    )  # fmt: skip
    return variant, Sizes(length, loop.rows, swept, splits, pieces, piece_length, groups * length)


def _operands(loop: RowLoop) -> int:
    """Those that take a thread a register for each element."""
    inputs = graph_of(loop.body).parameters
    return sum(one.level is Level.ELEMENT for one in inputs) + len(loop.body.sums) + 1


def _resident(is_light: bool, threads: int) -> int:
    return max((_LIGHT_THREADS if is_light else _HEAVY_THREADS) // threads, 1)


def _layout(loop: RowLoop, width: int, is_ragged: bool, multiprocessors: int) -> _Layout:
    def packs_within(values: int, items: int = _MOST_ITEMS) -> int:
        return max(min(values // (_operands(loop) * width), items // width, _MOST_PACKS), 1)

    light, heavy = packs_within(_LIGHT_VALUES), packs_within(_HEAVY_VALUES)
    usual, length = packs_within(_LIGHT_VALUES, _USUAL_ITEMS), loop.along.size
    if loop.by_columns:
        needed, slots = length, min(_COLUMN_SLOTS, ceil_power_of_two(loop.swept[0].size // width))
        wanted, fewest, usual = light, 1, light
    else:
        needed, slots = length // width, 1
        # A warp needs no barrier. Beyond one, and where rows are few, threads take less each.
        is_few = loop.rows * WARP < multiprocessors * _BUSY_THREADS // 2
        wanted = heavy if WARP < needed <= heavy * WARP and not is_few else usual
        wanted = light if needed > usual * _USUAL_THREADS else wanted
        sector = max(SECTOR_BYTES // (width * min(loop.body.itemsizes)), 4)
        fewest = 2 * width if is_ragged else min(ceil_power_of_two(needed), sector)
    if length and needed <= light * (most_lanes := _MOST_THREADS // slots):
        lanes = min(max(ceil_power_of_two(ceil_div(needed, wanted)), fewest), most_lanes)
        return _Layout(ceil_div(needed, lanes), lanes, max(slots, _FEWEST_THREADS // lanes), True)
    lanes = _USUAL_THREADS // slots
    if loop.body.sums and 0 < needed <= _MOST_HELD_PIECES * usual * lanes:
        return _Layout(usual, lanes, slots, True)
    is_few = loop.rows * _USUAL_THREADS < multiprocessors * _BUSY_THREADS and not loop.by_columns
    return _Layout(usual, _MOST_THREADS if is_few else lanes, slots, False)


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
