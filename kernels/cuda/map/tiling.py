"""Lays an elementwise loop out over GPU threads. Pure arithmetic: it needs no GPU.

For a sum, a block is a grid of `kept_lanes` outputs by `lanes` threads for each output, and
`splits` blocks may share the same outputs. That one scheme covers leading, trailing, middle, scalar
and interleaved sums. Only short rows are done otherwise: a block sweeps whole rows as if there were
no sum, and then adds each row's terms from shared memory.

None of it depends on addresses, so the order of a sum does not either.
"""

from typing import NamedTuple

from minphi.kernels.cuda.map.variants import WARP, GpuVariant, is_costly
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import ceil_div, ceil_power_of_two, count

THREADS = 256
_SHARED_BYTES = (512, 256, 128, 64, 32)  # from a warp's packs down to a sector
_BUSY_PACKS = 2048  # for each multiprocessor: enough loads in flight to saturate memory
_WAVE_BLOCKS = 2  # that a multiprocessor is sure to hold
_FEW_ROUNDS = 8
_SMALL_BYTES = 8 << 20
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
    enough = ceil_power_of_two(ceil_div(_BUSY_PACKS // variant.unroll * multiprocessors, outputs))
    enough = min(max(enough, 1 if variant.by_columns else WARP), ceil_power_of_two(rounds))
    # Neighbouring outputs go to one block where they share memory, the more the better.
    itemsize, most = body.itemsizes[loop.lead], min(ceil_power_of_two(outputs), WARP)
    run_bytes = (variant.width if variant.by_columns else loop.swept[0].size) * itemsize or 1
    choices = [
        min(enough, THREADS // max(min(ceil_power_of_two(n // run_bytes), most), variant.group))
        for n in _SHARED_BYTES
    ]
    nbytes = kept * swept * itemsize
    # A second launch would add 2 µs, which a short kernel spares by reading narrower runs.
    unsplit = choices[: 4 if nbytes <= _SMALL_BYTES else 2]
    for lanes in sorted(unsplit, key=lambda lanes: rounds > lanes):
        blocks = ceil_div(outputs, THREADS // lanes)
        if rounds <= lanes or (blocks >= 0.9 * multiprocessors and rounds <= _FEW_ROUNDS * lanes):
            return Tiling(blocks, 1, lanes)
    if not may_split or (nbytes <= _SMALL_BYTES and rounds <= 2 * choices[-1]):
        return Tiling(ceil_div(outputs, THREADS // choices[-1]), 1, choices[-1])

    lanes = choices[0]
    blocks, rounds = ceil_div(outputs, THREADS // lanes), max(ceil_div(rounds, lanes), 1)
    room = max(_MAX_PARTIAL_BYTES, nbytes // 64) // (kept * len(body.sums) * body.dtype.itemsize)
    splits = max(min(_splits(blocks, variant, multiprocessors), room), 1)
    return Tiling(blocks, ceil_div(rounds, ceil_div(rounds, splits)), lanes)


def _splits(blocks: int, variant: GpuVariant, multiprocessors: int) -> int:
    """A last wave of blocks that is nearly empty takes as long as a full one."""
    if is_costly(variant.body):  # its registers decide how large a wave is, so it takes many
        return 16 * multiprocessors // blocks
    wave = _WAVE_BLOCKS * multiprocessors
    is_one_enough = variant.by_columns and wave // blocks * blocks >= 0.85 * wave
    return (wave if is_one_enough else 2 * wave) // blocks
