"""kthvalue and its gradient on the GPU: binds the planner's choice to its launch arguments.

Selecting a kernel imports this module, also where CUDA is not installed, so CUDA is imported late.
"""

import struct
from typing import TYPE_CHECKING, cast

from minphi.core.kernel import Launch, Signature
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.select.schedule import SCATTER_THREADS, SelectVariant, plan_selection
from minphi.kernels.kthvalue import KthvalueGradKernel, KthvalueKernel
from minphi.kernels.plan.rows import Rows
from minphi.kernels.plan.spaces import ceil_div, divisor_words

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend


def _constants(rows: Rows, *first: int) -> bytes:
    sizes, geometry = (*first, rows.total, rows.length, rows.step), divisor_words(rows.space, 64)
    return struct.pack(f"<{len(sizes)}q{len(geometry)}Q", *sizes, *geometry)


def _bind_selection(rows: Rows, signature: Signature) -> Launch:
    from minphi.backends.cuda.launch import launcher

    backend, k = cast("CudaBackend", signature.backend), signature.attributes["k"]
    choice, rank = plan_selection(rows, k, backend.multiprocessors), len(rows.space)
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


def _bind_scatter(rows: Rows, signature: Signature) -> Launch:
    from minphi.backends.cuda.launch import launcher

    backend, variant = cast("CudaBackend", signature.backend), (rows.itemsizes[0], len(rows.space))
    builder = "minphi.kernels.cuda.select.rows_code:build_scatter"
    cubin = load_cubin(builder, variant, backend.capability, "kthvalue_grad for the GPU")
    grid = ceil_div(rows.total, SCATTER_THREADS), 1
    scatter = launcher(backend, cubin, grid, SCATTER_THREADS, "QQQ", _constants(rows))
    return Launch(lambda *addresses: scatter(addresses))


kthvalue, kthvalue_grad = KthvalueKernel(_bind_selection), KthvalueGradKernel(_bind_scatter)
