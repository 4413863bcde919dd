"""Lays an elementwise loop out over GPU threads. Pure arithmetic: it needs no GPU.

A thread handles packs of `width` consecutive elements, `unroll` packs at a time. For a sum, a
block is a grid of `kept_lanes` outputs by `lanes` threads for each output, and `splits` blocks
may share the same outputs. That one scheme covers leading, trailing, middle, scalar and
interleaved sums. Only short rows are done otherwise: a block sweeps whole rows as if there were no
sum, and then adds each row's terms from shared memory.

None of it depends on addresses, so the order of a sum does not either.
"""

from dataclasses import replace
from enum import Enum
from typing import NamedTuple

from minphi.kernels.plan.loops import Body, Loop
from minphi.kernels.plan.sizes import ceil_div, ceil_power_of_two
from minphi.kernels.plan.spaces import Space, count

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


class Access(Enum):
    """How a thread reaches one operand's share of a pack."""

    VECTOR = "one aligned access"
    ADJACENT = "consecutive, but unaligned"
    SAME = "one value serves the pack"
    SCATTERED = "each element is located by itself"


class Variant(NamedTuple):
    """All that the machine code depends on. Sizes and strides are run-time arguments."""

    body: Body
    width: int
    unroll: int
    access: tuple[Access, ...]
    swept_moves: tuple[bool, ...]  # False for an operand that a thread can load once
    kept_rank: int
    swept_rank: int
    by_columns: bool  # packs run along the kept space
    short_rows: bool  # the swept space is then the whole loop
    index_bits: int


class Tiling(NamedTuple):
    blocks: int
    splits: int
    lanes: int  # for short rows, the rows of a block instead


def swept_space(loop: Loop) -> Space:
    """What the kernel's swept index runs through."""
    return loop.swept + loop.kept if _has_short_rows(loop) else loop.swept


def _has_short_rows(loop: Loop) -> bool:
    is_along_rows = bool(loop.kept) and not loop.inner_is_kept and len(loop.swept) == 1
    return is_along_rows and 1 < count(loop.swept) <= SHORT_ROW


def plan_variant(loop: Loop) -> Variant:
    body, operands, short_rows = loop.body, range(len(loop.body.operands)), _has_short_rows(loop)
    kept_rank = len(loop.kept)
    if short_rows:
        loop = replace(loop, kept=(), swept=swept_space(loop))
    # Packs of eight need too many registers where there is much else to do.
    width = _width(loop, _WIDEST_PACK // 2 if short_rows or _is_costly(body) else _WIDEST_PACK)
    reach = [
        sum(dim.size * abs(dim.strides[n]) for dim in loop.kept + loop.swept) for n in operands
    ]
    return Variant(
        body=body,
        width=width,
        unroll=_unroll(body, width, short_rows),
        access=tuple(_access(loop, n, width) for n in operands),
        swept_moves=tuple(any(dim.strides[n] for dim in loop.swept) for n in operands),
        kept_rank=kept_rank,
        swept_rank=len(loop.swept),
        by_columns=loop.inner_is_kept,
        short_rows=short_rows,
        index_bits=32 if max(*reach, count(loop.kept), count(loop.swept)) < _NARROW_LIMIT else 64,
    )


def plan_tiling(loop: Loop, variant: Variant, multiprocessors: int) -> Tiling:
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

    def lanes_for(side_by_side: int) -> int:
        """Enough lanes to fill the GPU, while `side_by_side` outputs still share a block."""
        most = THREADS // min(side_by_side, ceil_power_of_two(outputs))
        enough = ceil_power_of_two(ceil_div(_BUSY_THREADS * multiprocessors, outputs))
        return min(max(enough, 1 if variant.by_columns else _WARP), most, ceil_power_of_two(rounds))

    # Neighbouring outputs go to one block where they share memory, the more the better.
    itemsize = loop.body.operands[loop.lead].dtype.itemsize
    run_bytes = max((variant.width if variant.by_columns else loop.swept[0].size) * itemsize, 1)
    choices = [lanes_for(min(ceil_power_of_two(n // run_bytes), 8)) for n in _SHARED_BYTES]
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


def _unroll(body: Body, width: int, short_rows: bool) -> int:
    if body.sums and not short_rows:
        return SUM_UNROLL
    if _is_costly(body):
        return 1
    return SUM_UNROLL if width == 1 else SHORT_ROW_UNROLL if short_rows else MAP_UNROLL


def _is_costly(body: Body) -> bool:
    """Arithmetic then takes the time, so more threads with less each finish sooner."""
    return body.calls_any(_COSTLY_FUNCTIONS)


def _width(loop: Loop, widest: int) -> int:
    along, _ = _spaces(loop)
    moving = [op for op, step in zip(loop.body.operands, along[0].strides, strict=True) if step]
    itemsize = max((op.dtype.itemsize for op in moving), default=PACK_BYTES)
    width = min(PACK_BYTES // itemsize, widest)
    while width > 1:
        whole_packs = not loop.inner_is_kept or count(along) % width == 0
        if whole_packs and _access(loop, loop.lead, width) is Access.VECTOR:
            break
        width //= 2
    return width


def _access(loop: Loop, operand: int, width: int) -> Access:
    along, across = _spaces(loop)
    step = along[0].strides[operand]
    # The leading dimensions over which the operand advances by `step` for each element.
    run, rank = 1, 0
    while rank < len(along) and along[rank].strides[operand] == step * run:
        run, rank = run * along[rank].size, rank + 1
    if width == 1:
        return Access.SAME
    if step not in (0, 1) or (rank < len(along) and run % width):
        return Access.SCATTERED
    if step == 0:
        return Access.SAME
    aligned = all(dim.strides[operand] % width == 0 for dim in along[rank:] + across)
    return Access.VECTOR if aligned else Access.ADJACENT


def _spaces(loop: Loop) -> tuple[Space, Space]:
    """The space that packs run along, and the other."""
    return (loop.kept, loop.swept) if loop.inner_is_kept else (loop.swept, loop.kept)
