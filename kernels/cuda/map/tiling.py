"""Lays an elementwise loop out over GPU threads. Pure arithmetic: it needs no GPU.

For a sum, a block is a grid of `kept_lanes` outputs by `lanes` threads for each output, and
`splits` blocks may share the same outputs. That one scheme covers leading, trailing, middle, scalar
and interleaved sums. Only short rows are done otherwise: a block sweeps whole rows as if there were
no sum, and then adds each row's terms from shared memory.

None of it depends on addresses, so the order of a sum does not either.
"""

from typing import NamedTuple

from minphi.kernels.cuda.map.variants import WARP, GpuVariant
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import ceil_div, ceil_power_of_two, count

THREADS = 256
_SHARED_BYTES = (512, 256, 128, 64, 32)  # from a warp's packs down to a sector
_BUSY_THREADS = 512  # for each multiprocessor: enough loads in flight to saturate memory
_FEW_ROUNDS = 8
_SMALL_BYTES = 16 << 20
_MAX_PARTIAL_BYTES = 1 << 19


class Tiling(NamedTuple):
    blocks: int
    splits: int
    lanes: int  # for short rows, the rows of a block instead


def plan_tiling(
    loop: Loop, variant: GpuVariant, multiprocessors: int, may_split: bool = True
) -> Tiling:
    kept, swept, body = count(loop.kept), count(loop.swept), loop.body
    if variant.short_rows:
        rows = THREADS * variant.unroll // swept * variant.width  # so that each starts on a pack
        return Tiling(ceil_div(kept, rows), 1, rows)
    if variant.by_columns:
        outputs, rounds = kept // variant.width, ceil_div(swept, variant.unroll)
    else:
        outputs, rounds = kept, max(ceil_div(swept, variant.width * variant.unroll), 1)
    if not body.sums:
        return Tiling(ceil_div(rounds, THREADS), 1, THREADS)

    # Enough lanes to fill the GPU, but no more than have work.
    enough = ceil_power_of_two(ceil_div(_BUSY_THREADS * multiprocessors, outputs))
    enough = min(max(enough, 1 if variant.by_columns else WARP), ceil_power_of_two(rounds))
    # Neighbouring outputs go to one block where they share memory, the more the better.
    itemsize, most = body.itemsizes[loop.lead], min(ceil_power_of_two(outputs), WARP)
    run_bytes = (variant.width if variant.by_columns else loop.swept[0].size) * itemsize or 1
    choices = [
        min(enough, THREADS // max(min(ceil_power_of_two(n // run_bytes), most), variant.group))
        for n in _SHARED_BYTES
    ]
    is_small = kept * swept * itemsize <= _SMALL_BYTES
    for lanes in choices if is_small else choices[:2]:
        blocks = ceil_div(outputs, THREADS // lanes)
        if rounds <= lanes or (blocks >= 0.9 * multiprocessors and rounds <= _FEW_ROUNDS * lanes):
            return Tiling(blocks, 1, lanes)  # a second launch would add 2 µs to a short kernel
    if not may_split or (is_small and rounds <= 2 * lanes):
        return Tiling(blocks, 1, lanes)

    lanes = choices[0]
    blocks, rounds = ceil_div(outputs, THREADS // lanes), max(ceil_div(rounds, lanes), 1)
    room = max(_MAX_PARTIAL_BYTES, kept * swept * itemsize // 64)
    splits = min(
        2 * _BUSY_THREADS * multiprocessors // (blocks * THREADS),
        room // (kept * len(body.sums) * body.dtype.itemsize),
    )
    return Tiling(blocks, ceil_div(rounds, ceil_div(rounds, max(splits, 1))), lanes)
