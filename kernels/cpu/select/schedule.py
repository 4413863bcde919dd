"""Cuts a selection on the CPU into tasks, and declares the words that its kernels read."""

from typing import Generic, NamedTuple

from minphi.core.dtypes import DType
from minphi.kernels.plan.spaces import Word, aligned_ends, ceil_div
from minphi.kernels.select.jobs import TOP, Job

_VECTOR_BYTES = 64  # the widest
PIECE = 1 << 14  # elements of a shared row in one task
SHARED_ROW_LENGTH = 1 << 16
LONGEST_NETWORK, NETWORK_ROWS = 64, 64  # a tile of rows, whose keys stay in L1
_TASK_ELEMENTS = 1 << 14
_SPARE_BYTES = 1 << 20  # scratch allowed beyond the input's size
SLOT_WORDS = 3  # a rank, and then its key and its rank among its equals

# The words that start the scratch of a row that threads share.
PHASE, ROW, LOW, HIGH, MISSED, RANKS, NANS, STATE_WORDS = range(8)
BRACKET, SIFT, SELECT, COUNT, COLLECT, FINISH = range(6)  # the phases
# A piece's tally: keys below the bracket, at its low end, inside, at its high end, and NaN.
BELOW, AT_LOW, INSIDE, AT_HIGH, NOT_NUMBERS, TALLY_WORDS = range(6)


class Layout(NamedTuple, Generic[Word]):
    """It follows the job's sizes. After it come the rows' space, the quantiles, the same sorted,
    and any comparators. Each place in a task's scratch is an offset in bytes."""

    tasks: Word
    space_rank: Word
    tile: Word  # strided rows that a task gathers together; 0 when rows are read in place
    region: Word  # elements from one gathered row to the next
    tally_words: Word  # of a piece
    comparators: Word
    slots: Word
    tallies: Word
    pairs: Word  # two arrays of the top keys with their indices
    keys: Word
    gathered: Word
    scratch_bytes: Word


def key_bytes(dtype: DType) -> int:
    return max(dtype.itemsize, 2)  # since SIMD has no quick way to compress bytes


def plan_rows(job: Job, threads: int) -> Layout[int]:
    """Each task takes whole rows, and has scratch of its own."""
    rows, itemsize = job.rows, job.variant.dtype.itemsize
    budget = rows.total * rows.length * itemsize + _SPARE_BYTES
    alone = _layout(job, 1, int(rows.step != 1))
    tasks = min(rows.total * rows.length // _TASK_ELEMENTS, 4 * threads, rows.total)
    tasks = max(min(tasks, budget // alone.scratch_bytes), 1)
    if rows.step == 1:
        return _layout(job, tasks, 0)
    room = (budget // tasks - alone.gathered) // (alone.region * itemsize)
    return _layout(job, tasks, max(min(_VECTOR_BYTES // itemsize, rows.space[0].size, room), 1))


def plan_pieces(job: Job) -> Layout[int]:
    """Each task takes a piece of one row, and all share the scratch."""
    pieces = ceil_div(job.rows.length, PIECE)
    return _layout(job, pieces, 0, pieces)


def plan_tiles(job: Job, threads: int, comparators: int) -> Layout[int]:
    rows = job.rows
    tasks = min(rows.total * (rows.length + 16) // _TASK_ELEMENTS, 8 * threads)
    tasks = max(min(tasks, rows.total // NETWORK_ROWS), 1)
    return _layout(job, tasks, 0)._replace(comparators=comparators, scratch_bytes=0)


def _layout(job: Job, tasks: int, tile: int, pieces: int = 0) -> Layout[int]:
    length, ranks, dtype = job.rows.length, job.most_ranks, job.variant.dtype
    lanes, tally_words = _VECTOR_BYTES // dtype.itemsize, max(TALLY_WORDS, 2 * ranks)
    # An odd number of cache lines keeps a tile's rows out of each other's cache sets.
    region = (ceil_div(length, lanes) | 1) * lanes
    # Each split of the ranks copies its smaller side, and whole-vector stores overshoot.
    keys = (1 + (ranks > 1)) * length * key_bytes(dtype) + 2 * _VECTOR_BYTES * (1 + min(ranks, 64))
    sizes = [
        8 * STATE_WORDS,
        8 * SLOT_WORDS * max(ranks, 2),
        8 * tally_words * pieces,
        2 * 16 * (job.rank + 1) if job.variant.kind is TOP else 0,
        keys,
        tile * region * dtype.itemsize,
    ]
    ends = aligned_ends(sizes, _VECTOR_BYTES)
    return Layout(tasks, len(job.rows.space), tile, region, tally_words, 0, *ends)
