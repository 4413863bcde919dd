"""Lays each of the GPU's selection methods out over threads. Pure arithmetic: it needs no GPU.

Short rows are bisected in the registers of a few lanes. Longer ones go to radix select, with a
block to a row, or with several blocks and one launch a step. Radix select stops once few candidates
are left, which near either end of a row is usually after its first step. The ends themselves, the
minimum and the maximum, need only a reduction.
"""

from enum import Enum
from typing import NamedTuple

from minphi.core.dtypes import DType
from minphi.kernels.plan.rows import Rows
from minphi.kernels.plan.spaces import ceil_div, ceil_power_of_two

BISECT_THREADS = 128
LONGEST_BISECTED = 1024
RADIX_THREADS = 1024  # at most
RADIX_ITEMS = 16  # keys that a thread holds
DIGIT_BITS = 11
THREADS_PER_CANDIDATE = 4  # a block ranks the candidates directly once they are this few
# 64-bit words of a shared row's record: its state, its histogram, then its candidates.
STATE_WORDS = 16
RECORD_WORDS = STATE_WORDS + (1 << DIGIT_BITS) + 2 * RADIX_THREADS // THREADS_PER_CANDIDATE
TILE = RADIX_THREADS * RADIX_ITEMS
SHARED_ROW_TILES = 4  # below this, the extra launches cost more than sharing saves
LONGEST_IN_A_BLOCK = 1 << 30  # a block counts in 32 bits


class Method(Enum):
    BISECT = "minphi.kernels.cuda.kth.bisect_code:build"
    EXTREME = "minphi.kernels.cuda.kth.extreme_code:build"
    RADIX = "minphi.kernels.cuda.kth.radix_code:build"
    SHARED_RADIX = "minphi.kernels.cuda.kth.radix_code:build_shared"


class SelectVariant(NamedTuple):
    dtype: DType
    rank: int  # of the rows' space
    items: int
    threads: int
    contiguous: bool


class SelectSchedule(NamedTuple):
    method: Method
    items: int
    grid: tuple[int, int]
    threads: int
    lanes: int  # threads of a block that work on one row
    launches: int = 1

    @property
    def scratch_bytes(self) -> int:
        return 8 * RECORD_WORDS * self.grid[0] if self.method is Method.SHARED_RADIX else 0


def plan_selection(method: Method, rows: Rows, multiprocessors: int) -> SelectSchedule:
    length, total = rows.length, rows.total
    if method is Method.BISECT:
        items = 4 if length <= 4 else 16 if length <= 512 else 32
        lanes = ceil_power_of_two(ceil_div(length, items))
        grid = ceil_div(total * lanes, BISECT_THREADS), 1
        return SelectSchedule(Method.BISECT, items, grid, BISECT_THREADS, lanes)

    if method is Method.SHARED_RADIX:
        tiles = ceil_div(length, TILE)
        splits = max(min(tiles, multiprocessors // total), ceil_div(length, LONGEST_IN_A_BLOCK), 2)
        candidates = RADIX_THREADS // THREADS_PER_CANDIDATE
        index_bits = (ceil_div(length, candidates) - 1).bit_length()
        steps = ceil_div(8 * rows.itemsizes[0], DIGIT_BITS) + ceil_div(index_bits, DIGIT_BITS)
        splits = ceil_div(tiles, ceil_div(tiles, splits))
        # One launch before the steps clears the records, and one after ranks the candidates.
        shape = (total, splits), RADIX_THREADS, RADIX_THREADS
        return SelectSchedule(Method.SHARED_RADIX, RADIX_ITEMS, *shape, launches=steps + 2)

    # The fewest threads that hold the row, since every step waits for all of them.
    fewest = 128 if total > multiprocessors else 256
    threads = min(max(ceil_power_of_two(ceil_div(length, RADIX_ITEMS)), fewest), RADIX_THREADS)
    return SelectSchedule(method, RADIX_ITEMS, (total, 1), threads, threads)
