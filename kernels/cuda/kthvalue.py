"""kthvalue and its gradient on the GPU: binds the planner's choice to its launch arguments.

Selecting a kernel imports this module, also where CUDA is not installed, so CUDA is imported late.
"""

import struct
from typing import TYPE_CHECKING, cast

from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.select.schedule import Variant, plan_selection
from minphi.kernels.plan.rows import Rows, plan_gradient, plan_rows
from minphi.kernels.plan.sizes import ceil_div
from minphi.kernels.plan.spaces import divisor_words

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend

SCATTER_THREADS = 256


def _constants(rows: Rows, *first: int) -> bytes:
    sizes, geometry = (*first, rows.total, rows.length, rows.step), divisor_words(rows.space, 64)
    return struct.pack(f"<{len(sizes)}q{len(geometry)}Q", *sizes, *geometry)


class _Kthvalue(PlannedKernel):
    def plan(self, signature: Signature) -> Launch:
        from minphi.backends.cuda.launch import launcher

        rows = plan_rows(signature.attributes["axis"], signature.inputs["x"], *signature.outputs)
        if rows.total == 0:
            return Launch(lambda *_: None)
        backend = cast("CudaBackend", signature.backend)
        k = signature.attributes["k"]
        choice = plan_selection(rows, k, backend.multiprocessors)
        variant = Variant(
            signature.dtype, len(rows.space), choice.items, choice.threads, rows.step == 1
        )
        cubin = load_cubin(choice.method.value, variant, backend.capability)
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


class _KthvalueGrad(PlannedKernel):
    def plan(self, signature: Signature) -> Launch:
        from minphi.backends.cuda.launch import launcher

        fill, rows = plan_gradient(signature)
        if rows.total == 0:
            return Launch(lambda *_: None)
        backend, variant = (
            cast("CudaBackend", signature.backend),
            (signature.dtype.itemsize, len(rows.space)),
        )
        cubin = load_cubin(
            "minphi.kernels.cuda.select.rows_code:build_scatter", variant, backend.capability
        )
        grid = ceil_div(rows.total, SCATTER_THREADS), 1
        scatter = launcher(backend, cubin, grid, SCATTER_THREADS, "QQQ", _constants(rows))

        def launch(x: None, indices: int, out_grad: int, x_grad: int) -> None:
            fill.run(0, x_grad)
            scatter((x_grad, indices, out_grad))

        return Launch(launch)


kthvalue, kthvalue_grad = _Kthvalue(), _KthvalueGrad()
