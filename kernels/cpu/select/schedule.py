"""Cuts a selection on the CPU into tasks, and declares the words that its kernels read."""

from functools import partial
from typing import NamedTuple

from minphi.kernels.plan.rows import Rows
from minphi.kernels.plan.spaces import ceil_div

_VECTOR_BYTES = 64  # the widest
PIECE = 1 << 15  # elements of a shared row in one task; three scans of them stay in L2
SHARED_ROW_LENGTH = 1 << 16
_TASK_ELEMENTS = 1 << 14
_SPARE_BYTES = 1 << 20  # scratch allowed beyond the input's size

# The words that start the scratch of a row that threads share. A tally for each piece follows.
LOW, HIGH = 0, 1  # a bracket that closes on the answer
SKIP = 2  # the answer's rank among its equals; negative until it is known
KEYS = 3  # the address of room for the row's keys
ROW, PHASE, STATE_WORDS = 4, 5, 6
TALLY_WORDS = 4
BRACKET, SIFT, SELECT, COUNT, LOCATE = range(5)  # the phases


class RowSchedule(NamedTuple):
    """The kernels' record. The rows' space comes after it."""

    length: int
    step: int  # in bytes
    rows: int
    space_rank: int
    rank: int = 0  # of the answer in its row. A gradient reads neither this nor the rest
    shares_rows: bool = False
    tasks: int = 0
    tile: int = 0  # strided rows that a task gathers together; 0 when rows are read in place
    region: int = 0  # elements of scratch that hold one row

    @property
    def scratch_elements(self) -> int:
        return self.region * (1 if self.shares_rows else self.tasks * (self.tile + 1))


def row_words(rows: Rows) -> tuple[int, int, int, int]:
    return rows.length, rows.step * rows.itemsizes[0], rows.total, len(rows.space)


def plan_schedule(rows: Rows, k: int, threads: int, shares_rows: bool) -> RowSchedule:
    record = partial(RowSchedule, *row_words(rows), k - 1)
    itemsize = rows.itemsizes[0]
    lanes = _VECTOR_BYTES // itemsize
    # A spare vector takes the overshoot of whole-vector stores. An odd number of cache lines
    # keeps a tile's rows out of each other's cache sets.
    region = (ceil_div(rows.length, lanes) + 1 | 1) * lanes
    if shares_rows:
        return record(True, ceil_div(rows.length, PIECE), 0, region)
    regions = (rows.total * rows.length + _SPARE_BYTES // itemsize) // region
    tasks = max(min(rows.total * rows.length // _TASK_ELEMENTS, 4 * threads, rows.total), 1)
    if rows.step == 1:
        return record(False, min(tasks, regions), 0, region)
    tasks = min(tasks, regions // 2)
    return record(False, tasks, min(lanes, rows.space[0].size, regions // tasks - 1), region)
