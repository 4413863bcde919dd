"""Lays the GPU's selection methods out over threads and memory. It needs no GPU."""

from typing import Generic, NamedTuple

from minphi.core.backend import DeviceModel
from minphi.core.dtypes import DType
from minphi.core.meta import Axes, TensorMeta
from minphi.kernels.cuda.map.variants import PACK_BYTES, SECTOR_BYTES, WIDEST_PACK
from minphi.kernels.plan.rows import row_step
from minphi.kernels.plan.spaces import Word, aligned_ends, ceil_div, ceil_power_of_two
from minphi.kernels.select.jobs import TOP, Job, Variant

NETWORK_THREADS, ROUTE_THREADS, SHARED_THREADS, SORT_THREADS = 128, 256, 512, 512
SHORTEST_SHARED = 8192
MOST_SHARED_ROWS = 1024  # each has a record of about 100 KB for each rank
MOST_EXTREMES = 8  # that a thread keeps in registers
LONGEST_IN_A_BLOCK = 1 << 30  # a block counts in 32 bits
MOST_QUANTILES, MOST_SHARED_QUANTILES = 32, 4  # of one launch
CANDIDATES = 8192  # that one block is left to select among, after a shared row's passes
_NETWORKS = (4, 8, 12, 16, 24, 32, 48, 64)
_SORTED_BYTES, _FEW_SORTED = 16 << 10, 256  # in shared memory, twice over
LOOPING_BLOCKS = 1 << 14  # more would take longer to start than to select in a short row
_MOST_PACKS = 4
_BUSY_THREADS = 1024  # for each multiprocessor
_FEWEST_ITEMS, _MOST_ITEMS = 8, 32  # for each thread, if rows are few or many
_COPIED_BYTES = range(1 << 20, 1 << 30)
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
    lanes: int = 1  # the threads that read a row together
    packs: int = 1  # that each of those loads at a time
    held: int = 0  # the keys of a row that a network sorts
    slots: int = 0  # of a shared row: the ranks that are sought together
    top: int = 0  # the top entries that a block can sort; 0 if other launches do it
    lane_entries: int = 2  # of those, that a lane sorts in registers
    merged_run: int = 8  # and that it merges at a time
    is_sorted: bool = False
    is_compact: bool = False  # they are sorted as 16 bits of key and 16 of index
    is_looping: bool = False  # a block takes several rows
    is_long: bool = False  # its indices need 64 bits

    @property
    def width(self) -> int:
        """The elements of a pack."""
        return min(PACK_BYTES // self.job.dtype.itemsize, WIDEST_PACK) if self.is_contiguous else 1

    @property
    def resident(self) -> int:
        """The blocks that must fit in a multiprocessor, where that takes no spills."""
        is_light = self.entry_bytes == 8 and (self.slots or not self.job.has_quantiles)
        return (
            min(_BUSY_THREADS // self.threads, 16) if is_light and self.lanes == self.threads else 0
        )

    @property
    def tile(self) -> int:
        return self.lanes * self.packs * self.width

    @property
    def entry_bytes(self) -> int:
        return 16 if self.is_long or self.job.dtype.itemsize == 8 else 8

    @property
    def sorted_bytes(self) -> int:
        """Of what is sorted in shared memory."""
        if self.is_sorted and not self.is_compact:
            return self.entry_bytes
        return 8 if self.is_long else 4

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


def distance_from_an_end(length: int, k: int, is_top: bool) -> int:
    return k if is_top else min(k, length + 1 - k)


def should_share(length: int, rows: int, device: DeviceModel) -> bool:
    """Its launches pay only for long rows that are too few to fill the GPU."""
    if not 8 * SHORTEST_SHARED < length <= LONGEST_IN_A_BLOCK:
        return length > LONGEST_IN_A_BLOCK
    idle_share = 1 - rows / device.multiprocessors
    return length * idle_share > 8 * SHORTEST_SHARED


def should_copy(x: TensorMeta, axis: Axes) -> bool:
    """Whether to gather rows whose every element would cost a sector of memory in each pass."""
    gap, nbytes = abs(row_step(x, axis) or 0) * x.dtype.itemsize, x.size * x.dtype.itemsize
    return gap >= SECTOR_BYTES and nbytes in _COPIED_BYTES and nbytes <= x.span


def plan_extreme(job: Job, multiprocessors: int) -> GpuVariant:
    lanes = min(_lanes(job, multiprocessors), 512)
    count = distance_from_an_end(job.rows.length, job.rank + 1, job.variant.kind is TOP)
    variant = _scanning(job, lanes, 2 * MOST_EXTREMES)
    return variant._replace(
        threads=max(lanes, 128), top=ceil_power_of_two(count), is_sorted=job.is_sorted
    )


def plan_block(job: Job, multiprocessors: int) -> GpuVariant:
    rows, most = job.rows, 512 if job.rows.total > 2 * multiprocessors else 1024
    sorting = min(ceil_power_of_two(job.rank + 1) // 4, 128) if job.variant.kind is TOP else 0
    lanes = min(max(_lanes(job, multiprocessors), sorting, 32), most)
    is_looping = rows.total > (LOOPING_BLOCKS if rows.length <= 256 else LONGEST_IN_A_BLOCK)
    return _with_sort(job, _scanning(job, lanes))._replace(is_looping=is_looping)


def plan_last(job: Job, passes: GpuVariant) -> GpuVariant:
    """Of the block that selects among a shared row's candidates. Only a long top needs it large."""
    variant = _with_sort(job, passes)
    top = (variant.top or variant.sorted_tile) if variant.job.kind is TOP else 0
    return variant._replace(threads=max(top // 2, 256), merged_run=4)  # its threads are idle


def _lanes(job: Job, multiprocessors: int) -> int:
    """Few threads spend the least on bookkeeping, if there are rows enough to fill the GPU."""
    length, enough = job.rows.length, ceil_div(multiprocessors * _BUSY_THREADS, 2 * job.rows.total)
    lanes = max(ceil_div(length, 2 * _MOST_ITEMS) + 1, min(enough, ceil_div(length, _FEWEST_ITEMS)))
    return ceil_power_of_two(lanes)


def _scanning(job: Job, lanes: int, most_items: int = 32) -> GpuVariant:
    variant = _variant(job, lanes)._replace(lanes=lanes)
    most = min(most_items // variant.width, _MOST_PACKS if variant.width > 1 else 8)
    return variant._replace(
        packs=min(ceil_power_of_two(ceil_div(job.rows.length, variant.tile)), most)
    )


def plan_shared(job: Job, multiprocessors: int) -> tuple[GpuVariant, int]:
    """The variant of the passes, and the blocks that share a row."""
    length, several = job.rows.length, len(job.quantiles) > 1
    slots = 2 * MOST_SHARED_QUANTILES if several else job.most_ranks
    variant = _scanning(job, SHARED_THREADS, 16 if slots > 1 else 32)._replace(
        slots=slots, is_long=length > LONGEST_IN_A_BLOCK
    )
    tiles = ceil_div(length, variant.tile)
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
    return GpuVariant(job.variant, len(job.rows.space), job.rows.step == 1, threads)


def _with_sort(job: Job, variant: GpuVariant) -> GpuVariant:
    """For a block that collects the top entries."""
    if job.variant.kind is not TOP:
        return variant
    rows, count, most = job.rows, job.rank + 1, variant.sorted_tile
    top = max(ceil_power_of_two(count), _FEW_SORTED) if count <= most else 0
    is_small = job.variant.dtype.itemsize <= 2 and rows.length <= min(1 << 16, LONGEST_IN_A_BLOCK)
    return variant._replace(
        top=top,
        lane_entries=2 if count <= 128 else 4,
        is_sorted=job.is_sorted,
        is_compact=job.is_sorted and is_small and top > 0,
    )
