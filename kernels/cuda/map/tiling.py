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
from itertools import compress
from typing import NamedTuple

from minphi.kernels.plan.loops import Body, Loop
from minphi.kernels.plan.spaces import Dim, Space, ceil_div, ceil_power_of_two, count

THREADS = 256
PACK_BYTES = 16
MAP_UNROLL = 2
SUM_UNROLL = 4
SHORT_ROW_UNROLL = 3
SHORT_ROW = 64
_WIDEST_PACK = 8
_COSTLY_FUNCTIONS = frozenset({"pow", "erf", "erfc", "gamma", "lgamma", "sin", "cos", "tan"})
_WARP = 32
_SHARED_BYTES = (128, 64, 32)  # from a cache line down to a sector
_BUSY_THREADS = 512  # for each multiprocessor: enough loads in flight to saturate memory
_FEW_ROUNDS = 8
_MAX_PARTIAL_BYTES = 1 << 19
_NARROW_LIMIT = 1 << 30  # leaves 32-bit indices room to overshoot the end


class Access(StrEnum):
    """How a thread reaches one operand's share of a pack."""

    VECTOR = "one aligned access"
    ADJACENT = "consecutive, but unaligned"
    SAME = "one value serves the pack"
    SCATTERED = "each element is located by itself"


VECTOR, ADJACENT, SAME, SCATTERED = Access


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


class Tiling(NamedTuple):
    blocks: int
    splits: int
    lanes: int  # for short rows, the rows of a block instead


def plan_variant(loop: Loop) -> GpuVariant:
    body, _, lead, kept, swept, by_columns = loop
    is_along_rows = bool(kept) and not by_columns and len(swept) == 1
    if short_rows := is_along_rows and 1 < swept[0].size <= SHORT_ROW:
        kept, swept = (), swept + kept
    reach = [0] * len(body.operands)
    for size, strides in kept + swept:
        for n, stride in enumerate(strides):
            reach[n] += size * abs(stride)
    index_bits = 32 if max(*reach, count(kept), count(swept)) < _NARROW_LIMIT else 64
    pattern = Loop(body, (), lead, _pattern(kept), _pattern(swept), by_columns)
    return _variant(pattern, (len(loop.kept), len(swept)), short_rows, index_bits)


def _pattern(space: Space) -> Space:
    """Of the outermost size, packs depend only on the remainder. So a new batch size is no work."""
    return space and (*space[:-1], Dim(space[-1].size % _WIDEST_PACK, space[-1].strides))


@lru_cache(maxsize=1024)
def _variant(loop: Loop, ranks: tuple[int, int], short_rows: bool, index_bits: int) -> GpuVariant:
    body, _, lead, kept, swept, by_columns = loop
    along, across = (kept, swept) if by_columns else (swept, kept)  # packs run along the first

    # A costly formula is bound by arithmetic, so it is faster with more threads that each do less.
    is_costly = not _COSTLY_FUNCTIONS.isdisjoint(body.calls)
    # Packs of eight need too many registers where there is much else to do.
    widest = _WIDEST_PACK // 2 if short_rows or is_costly else _WIDEST_PACK
    moving = list(compress(body.itemsizes, along[0].strides)) or [PACK_BYTES]
    width = min(PACK_BYTES // max(moving), widest)
    while width > 1 and (
        (by_columns and count(along) % width) or _access(along, across, lead, width) is not VECTOR
    ):
        width //= 2
    if body.sums and not short_rows:
        unroll = SUM_UNROLL
    elif is_costly:
        unroll = 1
    else:
        unroll = SUM_UNROLL if width == 1 else SHORT_ROW_UNROLL if short_rows else MAP_UNROLL

    access = tuple(_access(along, across, n, width) for n in range(len(body.operands)))
    moves = tuple(map(any, zip(*[dim.strides for dim in swept], strict=True)))
    return GpuVariant(body, width, unroll, access, moves, ranks, by_columns, short_rows, index_bits)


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
    enough = min(max(enough, 1 if variant.by_columns else _WARP), ceil_power_of_two(rounds))
    # Neighbouring outputs go to one block where they share memory, the more the better.
    itemsize, most = loop.body.itemsizes[loop.lead], min(ceil_power_of_two(outputs), 8)
    run_bytes = (variant.width if variant.by_columns else loop.swept[0].size) * itemsize or 1
    choices = [
        min(enough, THREADS // min(ceil_power_of_two(n // run_bytes), most)) for n in _SHARED_BYTES
    ]
    for lanes in choices:
        blocks = ceil_div(outputs, THREADS // lanes)
        if blocks >= 0.9 * multiprocessors and rounds <= _FEW_ROUNDS * lanes:
            return Tiling(blocks, 1, lanes)  # splitting would add 2 µs to a short kernel

    lanes = choices[0]
    blocks, rounds = ceil_div(outputs, THREADS // lanes), max(ceil_div(rounds, lanes), 1)
    splits = min(
        2 * _BUSY_THREADS * multiprocessors // (blocks * THREADS),
        _MAX_PARTIAL_BYTES // (kept * loop.body.dtype.itemsize),
        max(8 * lanes, ceil_div(2 * multiprocessors, blocks)),  # one block adds the partials up
    )
    return Tiling(blocks, ceil_div(rounds, ceil_div(rounds, max(splits, 1))), lanes)


def _access(along: Space, across: Space, operand: int, width: int) -> Access:
    if width == 1:
        return SAME
    # The leading dimensions over which the operand advances by `step` for each element.
    step, run, rank = along[0].strides[operand], along[0].size, 1
    while rank < len(along) and along[rank].strides[operand] == step * run:
        run, rank = run * along[rank].size, rank + 1
    if step not in (0, 1) or (rank < len(along) and run % width):
        return SCATTERED
    if step == 0:
        return SAME
    is_aligned = all(dim.strides[operand] % width == 0 for dim in along[rank:] + across)
    return VECTOR if is_aligned else ADJACENT
