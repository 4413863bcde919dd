"""kthvalue and its gradient on the GPU: each method's conditions, and its launch arguments.

Selecting a kernel imports this module, also where CUDA is not installed, so CUDA is imported late.
"""

import struct
from functools import partial
from typing import TYPE_CHECKING, cast

from minphi.core.kernel import Launch, Signature
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.select.schedule import (
    LONGEST_BISECTED,
    LONGEST_IN_A_BLOCK,
    SCATTER_THREADS,
    SHARED_ROW_TILES,
    TILE,
    Method,
    SelectVariant,
    plan_selection,
)
from minphi.kernels.kthvalue import KthvalueGradKernel, KthvalueKernel, row_count, row_length
from minphi.kernels.plan.rows import Rows
from minphi.kernels.plan.spaces import ceil_div, divisor_words

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend


def _constants(rows: Rows, *first: int) -> bytes:
    sizes, geometry = (*first, rows.total, rows.length, rows.step), divisor_words(rows.space, 64)
    return struct.pack(f"<{len(sizes)}q{len(geometry)}Q", *sizes, *geometry)


def _bind_selection(method: Method, rows: Rows, signature: Signature) -> Launch:
    from minphi.backends.cuda.launch import launcher

    backend, k = cast("CudaBackend", signature.backend), signature.attributes["k"]
    choice, rank = plan_selection(method, rows, backend.multiprocessors), len(rows.space)
    variant = SelectVariant(signature.dtype, rank, choice.items, choice.threads, rows.step == 1)
    what = f"kthvalue for the GPU ({signature.dtype})"
    cubin = load_cubin(choice.method.value, variant, backend.capability, what)
    constants = _constants(rows, k - 1, choice.lanes.bit_length() - 1)
    run = launcher(backend, cubin, choice.grid, choice.threads, "QQQQQq", constants)

    def launch_once(x: int, out: int, indices: int) -> None:
        run((x, out, indices, 0, 0, 0))

    def launch_steps(x: int, out: int, indices: int) -> None:
        records = backend.allocate(choice.scratch_bytes)
        counters = backend.thread.stream.counters
        for stage in range(choice.launches):
            run((x, out, indices, records.pointer, counters.pointer, stage))

    return Launch(launch_once if choice.launches == 1 else launch_steps)


def _bind_copy(rows: Rows, signature: Signature, gathers: bool) -> Launch:
    from minphi.backends.cuda.launch import launcher

    backend = cast("CudaBackend", signature.backend)
    variant = rows.itemsizes[0], len(rows.space), gathers
    builder = "minphi.kernels.cuda.select.rows_code:build_copy"
    cubin = load_cubin(builder, variant, backend.capability, "kthvalue_grad for the GPU")
    grid = ceil_div(rows.total, SCATTER_THREADS), 1
    copy = launcher(backend, cubin, grid, SCATTER_THREADS, "QQQ", _constants(rows))
    return Launch(lambda *addresses: copy(addresses))


_MOST_SHARED_ROWS = 1 << 16  # each has one of the stream's counters

radix = KthvalueKernel(
    partial(_bind_selection, Method.RADIX),
    when=lambda x, axis: row_length(x, axis) <= LONGEST_IN_A_BLOCK,
)
extreme = KthvalueKernel(
    partial(_bind_selection, Method.EXTREME),
    when=lambda x, k, axis: k in (1, n := row_length(x, axis)) and n <= LONGEST_IN_A_BLOCK,
)
shared_radix = KthvalueKernel(
    partial(_bind_selection, Method.SHARED_RADIX),
    when=lambda x, axis: row_length(x, axis) > TILE and row_count(x, axis) <= _MOST_SHARED_ROWS,
    default_when=lambda x, axis, device: (
        row_length(x, axis) > (SHARED_ROW_TILES - 1) * TILE
        and 2 * row_count(x, axis) <= device.multiprocessors
    ),
)
bisect = KthvalueKernel(
    partial(_bind_selection, Method.BISECT),
    when=lambda x, axis: row_length(x, axis) <= LONGEST_BISECTED,
    # It is a long chain of dependent steps, which only many rows can hide.
    default_when=lambda x, axis, device: (
        row_length(x, axis) <= 32 or row_count(x, axis) > 2 * device.multiprocessors
    ),
)
# For a user's spec that names this path, and so gets one kernel for rows of any length.
kthvalue = KthvalueKernel(
    lambda rows, signature: _bind_selection(
        Method.SHARED_RADIX if rows.length > LONGEST_IN_A_BLOCK else Method.RADIX, rows, signature
    )
)
kthvalue_grad = KthvalueGradKernel(_bind_copy)
