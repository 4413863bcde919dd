"""Lays the GPU's selection methods out over threads and memory. It needs no GPU.

Radix select works on entries: a key with its index below it, so that no two are equal and their
order is the stable one.
"""

from typing import Generic, NamedTuple

from minphi.core.dtypes import DType
from minphi.kernels.plan.spaces import Word, aligned_ends, ceil_div, ceil_power_of_two
from minphi.kernels.select.jobs import TOP, Job, Variant

NETWORK_THREADS, ROUTE_THREADS, SHARED_THREADS, SORT_THREADS = 128, 256, 512, 512
SHARED_ITEMS = 16  # that a thread loads at a time
SHARED_TILE = SHARED_THREADS * SHARED_ITEMS
LONGEST_IN_A_BLOCK = 1 << 30  # a block counts in 32 bits
MOST_QUANTILES, MOST_SHARED_QUANTILES = 32, 4  # of one launch
CANDIDATES = 8192  # that one block is left to select among, after a shared row's passes
_NETWORKS = (4, 8, 12, 16, 24, 32, 48, 64)
_HELD_BYTES = _SORTED_BYTES = 16 << 10  # of shared memory
_FEW_SORTED = 64
_RESIDENT_BLOCKS = 2  # of a shared row's passes, in a multiprocessor, at 64 registers a thread

# A shared row's record starts with these words, and then has a count for each slot's buffer.
NANS, FILTERED_AT, COUNTS = range(3)
# A slot's state, in words. An entry has room for two.
LOW, HIGH, RANK, COUNT, LEADER, STATE_WORDS = 0, 2, 4, 5, 6, 8


class GpuVariant(NamedTuple):
    """All that the machine code depends on."""

    job: Variant
    space_rank: int
    is_contiguous: bool
    threads: int
    held: int = 0  # the keys of a row that are kept in registers or shared memory
    slots: int = 0  # of a shared row: the ranks that are sought together
    top: int = 0  # the top entries that a block can sort; 0 if other launches do it
    is_long: bool = False  # its indices need 64 bits

    @property
    def entry_bytes(self) -> int:
        return 16 if self.is_long or self.job.dtype.itemsize == 8 else 8

    @property
    def bins(self) -> int:
        return 1024 if self.slots > 2 else min(8 * self.threads, 2048)

    @property
    def sorted_tile(self) -> int:
        return _SORTED_BYTES // self.entry_bytes


class Layout(NamedTuple, Generic[Word]):
    """It follows the job's sizes. Each row has a record, whose places are offsets in bytes."""

    stages: Word  # the most passes over a shared row; the last only filters
    capacity: Word  # entries in a slot's buffer
    states: Word  # for each stage and slot
    histograms: Word  # likewise
    buffers: Word
    top: Word  # two arrays of the top entries, if a block cannot sort them
    record_bytes: Word


def longest_network(dtype: DType) -> int:
    return _NETWORKS[-1] // (1 + (dtype.itemsize == 8))


def plan_network(job: Job) -> GpuVariant:
    held = next(size for size in _NETWORKS if size >= job.rows.length)
    return _variant(job, NETWORK_THREADS)._replace(held=held)


def plan_block(job: Job, multiprocessors: int) -> GpuVariant:
    length, is_busy = job.rows.length, job.rows.total > 2 * multiprocessors
    if length * job.variant.dtype.itemsize > _HELD_BYTES:
        return _variant(job, 512 if is_busy else 1024)
    # Few threads spend the least on each pass's bookkeeping, if there are rows to fill the GPU.
    held = max(ceil_power_of_two(length), 256)
    threads = min(max(held // (16 if is_busy else 4), 32), 1024)
    return _variant(job, threads)._replace(held=held)


def plan_shared(job: Job, multiprocessors: int) -> tuple[GpuVariant, int]:
    """The variant of the passes, and the blocks that share a row."""
    length, several = job.rows.length, len(job.quantiles) > 1
    slots = 2 * MOST_SHARED_QUANTILES if several else job.most_ranks
    variant = _variant(job, SHARED_THREADS)._replace(
        slots=slots, is_long=length > LONGEST_IN_A_BLOCK
    )
    tiles = ceil_div(length, SHARED_TILE)
    splits = max(
        _RESIDENT_BLOCKS * multiprocessors // job.rows.total,
        ceil_div(length, LONGEST_IN_A_BLOCK),
        1,
    )
    return variant, ceil_div(tiles, ceil_div(tiles, splits))


def plan_layout(job: Job, variant: GpuVariant) -> Layout[int]:
    slots, entry, count = variant.slots, variant.entry_bytes, job.rank + 1
    digit, is_top = variant.bins.bit_length() - 1, job.variant.kind is TOP
    index_bits = (ceil_div(job.rows.length, CANDIDATES) - 1).bit_length()
    passes = ceil_div(8 * job.variant.dtype.itemsize, digit) + ceil_div(index_bits, digit)
    capacity = min(CANDIDATES + count * is_top, job.rows.length)
    sizes = [
        8 * (COUNTS + slots) * bool(slots),
        8 * STATE_WORDS * (passes + 1) * slots,
        (8 if variant.is_long else 4) * variant.bins * passes * slots,
        entry * capacity * slots,
        2 * entry * count if is_top and not variant.top else 0,
    ]
    return Layout(passes + 1, capacity, *aligned_ends(sizes, 16))


def _variant(job: Job, threads: int) -> GpuVariant:
    rows, count = job.rows, job.rank + 1
    variant = GpuVariant(job.variant, len(rows.space), rows.step == 1, threads)
    most = variant._replace(is_long=rows.length > LONGEST_IN_A_BLOCK).sorted_tile
    top = _FEW_SORTED if count <= _FEW_SORTED else most if count <= most else 0
    return variant._replace(top=top) if job.variant.kind is TOP else variant
