"""Lays an elementwise loop out over GPU threads. Pure arithmetic: it needs no GPU.

A thread handles packs of `width` consecutive elements, `unroll` packs at a time. For a sum, a
block is a grid of `kept_lanes` outputs by `lanes` threads for each output, and `splits` blocks
may share the same outputs. That one scheme covers leading, trailing, middle, scalar and
interleaved sums. Only short rows are done otherwise: a block sweeps whole rows as if there were no
sum, and then adds each row's terms from shared memory.

None of it depends on addresses, so the order of a sum does not either.
"""

from enum import StrEnum
from functools import lru_cache
from typing import Generic, NamedTuple

from minphi.kernels.plan.body import Body
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import Dim, Space, Word, ceil_div, ceil_power_of_two, count

THREADS = 256
PACK_BYTES = 16
MAP_UNROLL = 2
SUM_UNROLL = 4
SHORT_ROW_UNROLL = 3
SHORT_ROW = 64
_WIDEST_PACK = 8
_LONG_ROW = 64  # from here, padding a row to whole packs wastes little
_COSTLY_FUNCTIONS = frozenset({"pow", "erf", "erfc", "gamma", "lgamma", "sin", "cos", "tan"})
WARP = 32
_SHARED_BYTES = (128, 64, 32)  # from a cache line down to a sector
_BUSY_THREADS = 512  # for each multiprocessor: enough loads in flight to saturate memory
_FEW_ROUNDS = 8
_MAX_PARTIAL_BYTES = 1 << 19
_NARROW_LIMIT = 1 << 30  # leaves 32-bit indices room to overshoot the end


class Access(StrEnum):
    """How a thread reaches one operand's share of a pack."""

    VECTOR = "one aligned access"
    SHIFTED = "consecutive but unaligned, so shifted to or from aligned vectors"
    SAME = "one value serves the pack"
    SCATTERED = "each element is located by itself"


VECTOR, SHIFTED, SAME, SCATTERED = Access


class GpuVariant(NamedTuple):
    """All that the machine code depends on. Sizes and strides are run-time arguments."""

    body: Body
    width: int
    unroll: int
    access: tuple[Access, ...]
    swept_moves: tuple[bool, ...]  # False for an operand that a thread can load once
    ranks: tuple[int, int]  # of the kept and the swept space
    by_columns: bool  # packs run along the kept space
    short_rows: bool  # the swept space is then the whole loop
    index_bits: int
    ragged: bool  # each row is padded to whole packs, of which the last is masked
    group: int  # the threads that add up a piece of a row, where there are row sums

    @property
    def shifted(self) -> list[int]:
        """The inputs whose loads must be told where their memory ends."""
        return [n for n in self.body.inputs if self.access[n] is SHIFTED]

    @property
    def has_tail(self) -> bool:
        """Whether elements may be left after the last whole pack."""
        return self.width > 1 and not (self.by_columns or self.ragged)


class Sizes(NamedTuple, Generic[Word]):
    """The kernel's first constants. Then come its spaces, and the spans of the shifted inputs."""

    kept: Word
    swept: Word
    lanes: Word  # as a power of two, or for short rows the rows of a block
    row_length: Word  # without padding
    piece_stride: Word


class Tiling(NamedTuple):
    blocks: int
    splits: int
    lanes: int  # for short rows, the rows of a block instead


def piece_length(body: Body) -> int:
    """What a warp holds of a row."""
    return WARP * PACK_BYTES // max(body.dtype.itemsize, 4)


def plan_variant(loop: Loop) -> GpuVariant:
    body, _, lead, kept, swept, by_columns = loop[:6]
    is_along_rows = bool(kept) and not by_columns and len(swept) == 1
    if short_rows := is_along_rows and 1 < swept[0].size <= SHORT_ROW:
        kept, swept = (), swept + kept
    reach, length = [0] * len(body.operands), loop.inner.size
    for size, strides in kept + swept:
        for n, stride in enumerate(strides):
            reach[n] += size * abs(stride)
    # Row sums pad their rows by up to a half, and have a part for each piece.
    most = max(*reach, count(kept), count(swept), loop.piece_stride * length // _LONG_ROW)
    index_bits = 32 if most * (2 if body.row_sums else 1) < _NARROW_LIMIT else 64
    piece = min(piece_length(body), ceil_power_of_two(length)) if body.row_sums else 0
    rows = _Rows(
        short_rows, not short_rows and length >= _LONG_ROW, piece, length % (piece or 1) > 0
    )
    pattern = Loop(body, (), lead, _pattern(kept), _pattern(swept), by_columns)
    return _variant(pattern, (len(loop.kept), len(swept)), rows, index_bits)


class _Rows(NamedTuple):
    are_short: bool
    are_long: bool
    piece: int
    end_within_a_piece: bool


def _pattern(space: Space) -> Space:
    """Of the outermost size, packs depend only on the remainder. So a new batch size is no work."""
    return space and (*space[:-1], Dim(space[-1].size % _WIDEST_PACK, space[-1].strides))


@lru_cache(maxsize=1024)
def _variant(loop: Loop, ranks: tuple[int, int], rows: _Rows, index_bits: int) -> GpuVariant:
    body, _, _, kept, swept, by_columns = loop[:6]
    along, across = (kept, swept) if by_columns else (swept, kept)  # packs run along the first

    # A costly formula is bound by arithmetic, so it is faster with more threads that each do less.
    is_costly = not _COSTLY_FUNCTIONS.isdisjoint(body.calls)
    # Packs of eight need too many registers where there is much else to do.
    widest = _WIDEST_PACK // 2 if rows.are_short or is_costly else _WIDEST_PACK
    moving = [body.itemsizes[n] for n in range(body.outputs.stop) if along[0].strides[n]]
    width = min(PACK_BYTES // max(moving or [PACK_BYTES]), widest)
    if rows.piece:
        width, ragged = max(width, rows.piece // WARP), rows.end_within_a_piece
    else:
        width, ragged = _choose_packs(loop, along, across, width, rows.are_long)
    if rows.are_short:
        unroll = 1 if is_costly else SUM_UNROLL if width == 1 else SHORT_ROW_UNROLL
        unroll = ceil_div(unroll, len(body.sums) ** 2 // 2 or 1)  # or shared memory would not do
    else:
        unroll = (
            SUM_UNROLL
            if body.sums or (width == 1 and not is_costly)
            else 1
            if is_costly
            else MAP_UNROLL
        )

    access = tuple(
        _possible(_access(along, across, n, width, ragged), width * itemsize)
        for n, itemsize in enumerate(body.itemsizes)
    )
    moves = tuple(map(any, zip(*[dim.strides for dim in swept], strict=True)))
    return GpuVariant(
        body, width, unroll, access, moves, ranks, by_columns, rows.are_short, index_bits,
        ragged, rows.piece // width,
    )  # fmt: skip


def _choose_packs(
    loop: Loop, along: Space, across: Space, widest: int, has_long_rows: bool
) -> tuple[int, bool]:
    """The width, and whether rows are ragged."""
    body, lead = loop.body, loop.lead
    big = [n for n in range(body.outputs.stop) if all(dim.strides[n] for dim in along + across)]

    def access(n: int, width: int) -> Access:
        is_cut = loop.inner_is_kept and count(along) % width
        return SCATTERED if is_cut else _access(along, across, n, width, False)

    width = widest
    while width > 1 and access(lead, width) is not VECTOR:
        width //= 2
    if along[0].strides[lead] != 1 or widest == 1:
        return width, False
    # Narrower packs cost less than shifting does, down to half a vector.
    if 2 * width < widest or (2 * width == widest and width == 1):
        if access(lead, widest) is SHIFTED:
            width = widest
        elif has_long_rows:
            return widest, True
    if has_long_rows and any(
        along[0].strides[n] == 1 and access(n, width) is SCATTERED for n in big
    ):
        return widest, True
    return width, False


def _possible(access: Access, pack_bytes: int) -> Access:
    is_too_wide = access in (VECTOR, SHIFTED) and pack_bytes > PACK_BYTES
    return SCATTERED if is_too_wide or (access is SHIFTED and pack_bytes < 8) else access


def unaligned(variant: GpuVariant, operands: tuple[int, ...]) -> GpuVariant:
    """For addresses that rule out these operands' vectors. It adds in the same order."""
    access = list(variant.access)
    for n in operands:
        access[n] = _possible(SHIFTED, variant.width * variant.body.itemsizes[n])
    return variant._replace(access=tuple(access))


def padded(loop: Loop, variant: GpuVariant) -> Loop:
    if not variant.ragged:
        return loop
    (size, strides), unit = loop.inner, variant.width * max(variant.group, 1)
    inner = Dim(ceil_div(size, unit) * unit, strides)
    if loop.inner_is_kept:
        return loop._replace(kept=(inner, *loop.kept[1:]))
    return loop._replace(swept=(inner, *loop.swept[1:]))


def plan_tiling(loop: Loop, variant: GpuVariant, multiprocessors: int) -> Tiling:
    kept, swept = count(loop.kept), count(loop.swept)
    if variant.short_rows:
        rows = THREADS * variant.unroll // swept * variant.width  # so that each starts on a pack
        return Tiling(ceil_div(kept, rows), 1, rows)
    if variant.by_columns:
        outputs, rounds = kept // variant.width, ceil_div(swept, variant.unroll)
    else:
        outputs, rounds = kept, max(ceil_div(swept, variant.width * variant.unroll), 1)
    if not loop.body.sums:
        return Tiling(ceil_div(rounds, THREADS), 1, THREADS)

    # Enough lanes to fill the GPU, but no more than have work.
    enough = ceil_power_of_two(ceil_div(_BUSY_THREADS * multiprocessors, outputs))
    enough = min(max(enough, 1 if variant.by_columns else WARP), ceil_power_of_two(rounds))
    # Neighbouring outputs go to one block where they share memory, the more the better.
    itemsize, most = loop.body.itemsizes[loop.lead], min(ceil_power_of_two(outputs), 8)
    run_bytes = (variant.width if variant.by_columns else loop.swept[0].size) * itemsize or 1
    choices = [
        min(enough, THREADS // min(ceil_power_of_two(n // run_bytes), most)) for n in _SHARED_BYTES
    ]
    choices = [min(lanes, THREADS // max(variant.group, 1)) for lanes in choices]
    for lanes in choices:
        blocks = ceil_div(outputs, THREADS // lanes)
        if blocks >= 0.9 * multiprocessors and rounds <= _FEW_ROUNDS * lanes:
            return Tiling(blocks, 1, lanes)  # splitting would add 2 µs to a short kernel

    lanes = choices[0]
    blocks, rounds = ceil_div(outputs, THREADS // lanes), max(ceil_div(rounds, lanes), 1)
    splits = min(
        2 * _BUSY_THREADS * multiprocessors // (blocks * THREADS),
        _MAX_PARTIAL_BYTES // (kept * len(loop.body.sums) * loop.body.dtype.itemsize),
        max(8 * lanes, ceil_div(2 * multiprocessors, blocks)),  # one block adds the partials up
    )
    return Tiling(blocks, ceil_div(rounds, ceil_div(rounds, max(splits, 1))), lanes)


def _access(along: Space, across: Space, operand: int, width: int, ragged: bool) -> Access:
    if width == 1:
        return SAME
    if ragged:
        return {0: SAME, 1: SHIFTED}.get(along[0].strides[operand], SCATTERED)
    # The leading dimensions over which the operand advances by `step` for each element.
    step, run, rank = along[0].strides[operand], along[0].size, 1
    while rank < len(along) and along[rank].strides[operand] == step * run:
        run, rank = run * along[rank].size, rank + 1
    if step not in (0, 1) or (rank < len(along) and run % width):
        return SCATTERED
    if step == 0:
        return SAME
    is_aligned = all(dim.strides[operand] % width == 0 for dim in along[rank:] + across)
    return VECTOR if is_aligned else SHIFTED
