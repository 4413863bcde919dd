"""The GPU's methods that serve only kthvalue: their conditions, and their launch arguments.

Selecting a kernel imports this module, also where CUDA is not installed, so CUDA is imported late.
"""

import struct
from functools import partial
from typing import TYPE_CHECKING, cast

from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.kth.schedule import (
    LONGEST_BISECTED,
    LONGEST_IN_A_BLOCK,
    SHARED_ROW_TILES,
    TILE,
    Method,
    SelectVariant,
    plan_selection,
)
from minphi.kernels.cuda.select.launch import indexed_grad
from minphi.kernels.plan.rows import Rows, row_count, row_length
from minphi.kernels.plan.spaces import divisor_words
from minphi.kernels.select.jobs import Job
from minphi.kernels.select.kernel import KthvalueKernel, SelectionKernel

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend


def _constants(rows: Rows, *first: int) -> bytes:
    sizes, geometry = (*first, rows.total, rows.length, rows.step), divisor_words(rows.space, 64)
    return struct.pack(f"<{len(sizes)}q{len(geometry)}Q", *sizes, *geometry)


def _bind_selection(method: Method, job: Job, given: Backend) -> Launch:
    from minphi.backends.cuda.launch import launcher

    backend, rows = cast("CudaBackend", given), job.rows
    choice, rank = plan_selection(method, rows, backend.multiprocessors), len(rows.space)
    variant = SelectVariant(job.variant.dtype, rank, choice.items, choice.threads, rows.step == 1)
    cubin = load_cubin(
        choice.method.value, variant, backend.capability, job.variant.describe("GPU")
    )
    constants = _constants(rows, job.rank, choice.lanes.bit_length() - 1)
    run = launcher(backend, cubin, choice.grid, choice.threads, "QQQQQq", constants)

    def launch_once(x: int, out: int, indices: int) -> None:
        run((x, out, indices, 0, 0, 0))

    def launch_steps(x: int, out: int, indices: int) -> None:
        records = backend.allocate(choice.scratch_bytes)
        counters = backend.thread.stream.counters
        for stage in range(choice.launches):
            run((x, out, indices, records.pointer, counters.pointer, stage))

    return Launch(launch_once if choice.launches == 1 else launch_steps)


_MOST_SHARED_ROWS = 1 << 16  # each has one of the stream's counters

radix = SelectionKernel(
    partial(_bind_selection, Method.RADIX),
    when=lambda x, axis: row_length(x.shape, axis) <= LONGEST_IN_A_BLOCK,
)
extreme = SelectionKernel(
    partial(_bind_selection, Method.EXTREME),
    when=lambda x, k, axis: k in (1, n := row_length(x.shape, axis)) and n <= LONGEST_IN_A_BLOCK,
)
shared_radix = SelectionKernel(
    partial(_bind_selection, Method.SHARED_RADIX),
    when=lambda x, axis: (
        row_length(x.shape, axis) > TILE and row_count(x.shape, axis) <= _MOST_SHARED_ROWS
    ),
    default_when=lambda x, axis, device: (
        (length := row_length(x.shape, axis)) > LONGEST_IN_A_BLOCK
        or (
            length > (SHARED_ROW_TILES - 1) * TILE
            and 2 * row_count(x.shape, axis) <= device.multiprocessors
        )
    ),
)
bisect = SelectionKernel(
    partial(_bind_selection, Method.BISECT),
    when=lambda x, axis: row_length(x.shape, axis) <= LONGEST_BISECTED,
    # It is a long chain of dependent steps, which only many rows can hide.
    default_when=lambda x, axis, device: (
        row_length(x.shape, axis) <= 32 or row_count(x.shape, axis) > 2 * device.multiprocessors
    ),
)
# For a user's spec that names this path, and so gets one kernel for rows of any length.
kthvalue = KthvalueKernel(
    lambda job, backend: _bind_selection(
        Method.SHARED_RADIX if job.rows.length > LONGEST_IN_A_BLOCK else Method.RADIX, job, backend
    )
)
kthvalue_grad = indexed_grad
