"""Lays a row loop out over GPU threads, and chooses its kernel. Pure arithmetic: it needs no GPU.

A block is `slots` rows by `lanes` threads for each. A thread takes `packs` packs of `width`
elements at a time. If that covers the row, it is held in registers. A longer one is read again in
each pass; then a thread may still hold its sums down columns. A row is cut into pieces, and every
pass is a launch, if rows are few or those sums too many. Where memory runs across the rows, so do
the packs, and a slot is that many rows.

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
_BLOCK_BYTES = 5120  # a block that moves less takes longer to start than to run
# Of a thread's elements, over all operands, of which many die early: in 128 registers, and in 168.
_LIGHT_VALUES, _HEAVY_VALUES = 120, 144
_LIGHT_THREADS, _HEAVY_THREADS = 512, 384  # that a multiprocessor holds of those
_BUSY_THREADS = 1024  # for each multiprocessor
_USUAL_ITEMS, _MOST_ITEMS = 16, 32  # of one operand, in a thread
_USUAL_PACKS, _MOST_PACKS = 8, 16
_MOST_SUMS = 64  # that a thread holds
_MOST_HELD_PIECES = 256  # since each block joins them all
_SMALL_PARTIALS = 1 << 18  # elements
_MOST_SUMMED_ROWS = 1024  # by one thread, for accuracy
_LONG_ROW_BYTES = 64 << 10
_RAGGED_ROW = 128  # a shorter row has too few lanes to take its edges
_COLUMN_WIDTH, _COLUMN_SLOTS = 4, 16  # more would cost each thread many rows' reductions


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
    is_held: bool  # a thread's packs cover its share of a row, or of a piece
    reloads: bool  # and yet it loads them for each pass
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
    reloads: bool = False


def plan_rows(loop: RowLoop, multiprocessors: int) -> tuple[RowVariant, Sizes[int]]:
    body, (length, steps) = loop.body, loop.along
    width, aligned_to = _pack_width(loop)
    layout = _layout(loop, width, aligned_to is not None, multiprocessors)
    packs, lanes, slots, is_held, reloads = layout
    is_light = reloads or packs <= _packs_within(loop, width, _LIGHT_VALUES)
    fitting = _LIGHT_THREADS if is_light else _HEAVY_THREADS
    streams = tuple([n for n in body.inputs if loop.swept[0].strides[n]])
    stays = bool(body.sums) and is_held and not loop.by_columns
    variant = RowVariant(
        body=as_computed(body),
        access=tuple([_access(loop, n, width, aligned_to) for n in range(len(steps))]),
        width=width,
        packs=packs,
        whole_packs=0,
        lanes=lanes,
        slots=slots,
        by_columns=loop.by_columns,
        is_held=is_held,
        reloads=reloads,
        is_split=False,
        aligned_to=aligned_to,
        streams=streams,
        prefetched=tuple([n for n in streams if steps[n] == 1 and stays]),
        resident=max(fitting // (lanes * slots), 1) if body.sums else 0,
        ranks=(len(loop.swept), len(loop.kept)),
        index_bits=64,
    )
    sizes = _sizes(loop, variant, multiprocessors)
    packed = length if aligned_to is None else length - width + 1  # at least
    reach = (length + 2 * variant.step) * max(1, *map(abs, steps))
    return variant._replace(
        whole_packs=packed // (lanes * variant.span) if is_held and sizes.pieces == 1 else 0,
        is_split=sizes.pieces > 1,
        index_bits=32 if reach < NARROW_LIMIT else 64,
    ), sizes


def _sizes(loop: RowLoop, variant: RowVariant, multiprocessors: int) -> Sizes[int]:
    length, groups, step = loop.along.size, count(loop.kept), variant.step
    swept = count(loop.swept) // variant.across
    splits, pieces = (
        ceil_div(swept, variant.slots),
        ceil_div(length, step) if variant.reloads else 1,
    )
    if sums := len(loop.body.sums):
        wave = max(multiprocessors * variant.resident // (groups * pieces), 1)
        # A partial sum is as long as a row, so each must stand for several.
        room = max(count(loop.swept) // 8, _SMALL_PARTIALS // (groups * length * sums or 1))
        splits = max(min(splits, wave, room), ceil_div(splits * variant.across, _MOST_SUMMED_ROWS))
    if variant.is_held:
        return Sizes(length, loop.rows, swept, splits, pieces, step, groups * length)
    # By columns, a thread has twice the loads in flight, and much more to join.
    is_wide = variant.by_columns and variant.packs * variant.width == _MOST_ITEMS
    idle = multiprocessors * _BUSY_THREADS // (variant.threads * splits * groups)
    pieces = 1 if idle < 4 else max(min(idle // (1 + is_wide), length // (2 * step)), 1)
    piece_length = ceil_div(length, pieces * step) * step
    pieces = ceil_div(length, piece_length or 1) or 1
    return Sizes(length, loop.rows, swept, splits, pieces, piece_length, groups * length)


def _packs_within(loop: RowLoop, width: int, values: int, items: int = _MOST_ITEMS) -> int:
    inputs = sum(one.level is Level.ELEMENT for one in graph_of(loop.body).parameters)
    operands = inputs + len(loop.body.sums) + 1
    return max(min(values // (operands * width), items // width, _MOST_PACKS), 1)


def _layout(loop: RowLoop, width: int, is_ragged: bool, multiprocessors: int) -> _Layout:
    length, sums = loop.along.size, len(loop.body.sums)
    needed, slots = length // width, 1
    if loop.by_columns:
        needed, slots = length, min(_COLUMN_SLOTS, ceil_power_of_two(loop.swept[0].size // width))
    light, most_lanes = _packs_within(loop, width, _LIGHT_VALUES), _MOST_THREADS // slots
    if length and needed <= light * most_lanes:
        is_few = loop.rows * WARP < multiprocessors * _BUSY_THREADS // 2
        lanes = ceil_power_of_two(ceil_div(needed, _held_packs(loop, width, needed, is_few)))
        lanes = min(max(lanes, 2 * width * is_ragged), most_lanes)
        packs = ceil_div(needed, lanes)
        if is_few or sums:  # blocks that stay each leave a partial sum, so fewer are better
            threads = _FEWEST_THREADS if is_few or packs > light else _USUAL_THREADS
        else:
            threads = _threads_for(loop, width, lanes)
        return _Layout(packs, lanes, max(slots, threads // lanes), True)
    if sums and length:
        most = max(min(min(_MOST_SUMS // sums, _MOST_ITEMS) // width, _MOST_PACKS), 1)
        if needed <= most * most_lanes:
            return _Layout(ceil_div(needed, most_lanes), most_lanes, slots, True, True)
        most = max(min(most, _MOST_SUMS // (2 * sums * width)), 1)  # joining takes registers too
        if needed <= _MOST_HELD_PIECES * most * (lanes := _USUAL_THREADS // slots):
            return _Layout(most, lanes, slots, True, True)
    if loop.by_columns:
        # The fewer blocks lie side by side, the more pieces each must join.
        slots *= 1 + (loop.rows // width >= 16 * _COLUMN_SLOTS and slots == _COLUMN_SLOTS)
        threads = _MOST_THREADS if width == _COLUMN_WIDTH else _USUAL_THREADS
        return _Layout(light, threads // slots, slots, False)
    usual = _packs_within(loop, width, _LIGHT_VALUES, _USUAL_ITEMS)
    # With fewer long rows under way, more of each is still in the cache for its next pass.
    is_long = any(length * loop.body.itemsizes[n] >= _LONG_ROW_BYTES for n in loop.body.outputs)
    if is_long or loop.rows * _USUAL_THREADS < multiprocessors * _BUSY_THREADS:
        return _Layout(light if is_long and not is_ragged else usual, _MOST_THREADS, 1, False)
    return _Layout(usual, _USUAL_THREADS, 1, False)


def _held_packs(loop: RowLoop, width: int, needed: int, is_few: bool) -> int:
    """The most that a thread should have of a row's `needed` packs."""
    light = _packs_within(loop, width, _LIGHT_VALUES)
    usual = min(_packs_within(loop, width, _LIGHT_VALUES, _USUAL_ITEMS), _USUAL_PACKS)
    if loop.by_columns or needed > usual * _USUAL_THREADS:
        return light
    heavy = _packs_within(loop, width, _HEAVY_VALUES)
    if WARP < needed <= heavy * WARP and not is_few:  # one warp needs no barrier
        return heavy if needed > _USUAL_PACKS * WARP else min(heavy, _USUAL_PACKS)
    return min(usual, max(ceil_div(needed, 2), 3))


def _threads_for(loop: RowLoop, width: int, lanes: int) -> int:
    """Small blocks make room for the next ones soonest, but each must have enough to do."""
    (length, steps), body = loop.along, loop.body
    moving = [n for n in range(body.outputs.stop) if steps[n] and loop.swept[0].strides[n]]
    rows = ceil_div(_BLOCK_BYTES, length * sum([body.itemsizes[n] for n in moving]) or 1)
    threads = ceil_power_of_two(rows) * lanes // (width if loop.by_columns else 1)
    return min(max(threads, _FEWEST_THREADS), _MOST_THREADS)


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
