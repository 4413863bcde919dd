"""kthvalue and its gradient on the CPU: planning and scratch memory."""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.kernels.compile.cpu import load_kernel
from minphi.kernels.cpu.threads import runner, thread_count
from minphi.kernels.plan.rows import Rows, plan_gradient, plan_rows
from minphi.kernels.plan.sizes import ceil_div
from minphi.kernels.plan.spaces import space_words

_VECTOR_BYTES = 64  # the widest
PIECE = 1 << 15  # elements of a shared row in one task; three scans of them stay in L2
SHARED_ROW_LENGTH = 1 << 16
TALLY_WORDS = 4  # for the row, then for each piece
# The row's tally: the bracket, which closes on the answer, then the answer's rank among its equals.
LOW, HIGH, SKIP = range(3)
_TASK_ELEMENTS = 1 << 14
_SPARE_BYTES = 1 << 20  # scratch allowed beyond the input's size


class Phase(IntEnum):
    """The stages of a row that threads share."""

    BRACKET = 1
    SIFT = 2
    SELECT = 3
    COUNT = 4
    LOCATE = 5


class Schedule(NamedTuple):
    shares_rows: bool
    tasks: int
    tile: int  # strided rows that a task gathers together; 0 when rows are read in place
    region: int  # elements of scratch that hold one row

    @property
    def scratch_elements(self) -> int:
        return self.region * (1 if self.shares_rows else self.tasks * (self.tile + 1))


def plan_schedule(rows: Rows, threads: int) -> Schedule:
    itemsize = rows.itemsizes[0]
    lanes = _VECTOR_BYTES // itemsize
    # A spare vector takes the overshoot of whole-vector stores. An odd number of cache lines
    # keeps a tile's rows out of each other's cache sets.
    region = (ceil_div(rows.length, lanes) + 1 | 1) * lanes
    if rows.length >= SHARED_ROW_LENGTH and rows.total < 2 * threads:
        return Schedule(True, ceil_div(rows.length, PIECE), 0, region)
    regions = (rows.total * rows.length + _SPARE_BYTES // itemsize) // region
    tasks = max(min(rows.total * rows.length // _TASK_ELEMENTS, 4 * threads, rows.total), 1)
    if rows.step == 1:
        return Schedule(False, min(tasks, regions), 0, region)
    tasks = min(tasks, regions // 2)
    return Schedule(False, tasks, min(lanes, rows.space[0].size, regions // tasks - 1), region)


class _Kthvalue(PlannedKernel):
    def plan(self, signature: Signature) -> Launch:
        rows = plan_rows(signature.attributes["axis"], signature.inputs["x"], *signature.outputs)
        if rows.total == 0:
            return Launch(lambda *_: None)
        schedule, itemsize = plan_schedule(rows, thread_count()), signature.dtype.itemsize
        module = "select.shared_row_code" if schedule.shares_rows else "select.rows_code"
        kernel = load_kernel(f"minphi.kernels.cpu.{module}:build", signature.dtype)
        run, allocate = runner(kernel, schedule.tasks), signature.backend.allocate

        words = [rows.length, rows.step * itemsize, signature.attributes["k"] - 1, rows.total]
        words += [*schedule[1:], *space_words(rows.space, rows.itemsizes)]
        constants = struct.pack(f"{len(words)}q", *words)
        pack = struct.Struct(f"7Q{len(constants)}s").pack

        def launch(x: int, out: int, indices: int) -> None:
            scratch = allocate(schedule.scratch_elements * itemsize)
            addresses = x, out, indices, scratch.pointer
            if not schedule.shares_rows:
                run(pack(*addresses, 0, 0, 0, constants), 0)
                return
            tally = np.empty(TALLY_WORDS * (schedule.tasks + 1), np.int64)
            for row in range(rows.total):
                stage = {p: pack(*addresses, address_of(tally), p, row, constants) for p in Phase}
                kernel(stage[Phase.BRACKET], 0)
                while tally[SKIP] < 0:  # a bracket that missed is moved, and cannot miss again
                    run(stage[Phase.SIFT], 0)
                    kernel(stage[Phase.SELECT], 0)
                run(stage[Phase.COUNT], 0)
                kernel(stage[Phase.LOCATE], 0)

        return Launch(launch)


class _KthvalueGrad(PlannedKernel):
    def plan(self, signature: Signature) -> Launch:
        fill, rows = plan_gradient(signature)
        itemsize = signature.dtype.itemsize
        scatter = load_kernel("minphi.kernels.cpu.select.rows_code:build_scatter", itemsize)
        words = [rows.length, rows.step * itemsize, rows.total]
        words += space_words(rows.space, rows.itemsizes)
        pack = struct.Struct(f"3Q{len(words)}q").pack

        def launch(x: None, indices: int, out_grad: int, x_grad: int) -> None:
            fill.run(0, x_grad)
            scatter(pack(x_grad, indices, out_grad, *words), 0)

        return Launch(launch)


kthvalue, kthvalue_grad = _Kthvalue(), _KthvalueGrad()
