"""Turns a plan into a function of buffers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minphi.core.backend import Backend, Buffer
from minphi.core.devices import get_backend
from minphi.core.dtypes import as_dtype
from minphi.core.kernel import Launch, PlannedKernel, Signature, check_plain_kernel
from minphi.core.meta import TensorMeta, dense_meta
from minphi.dispatch.addresses import planned_launch
from minphi.dispatch.prepare import Metas, Plan
from minphi.dispatch.transforms import converter, copier

# One buffer or number for each input -> the output's buffer, or a list if there are several.
Run = Callable[[Sequence[Buffer]], Any]


class KernelContext:
    """The first argument of a plain kernel."""

    def __init__(self, op: str, backend: Backend) -> None:
        self._op, self._backend = op, backend

    @property
    def stream(self) -> Any:
        """On the GPU, the stream for `kernel[grid, block, ctx.stream]`. None on the CPU."""
        return self._backend.kernel_stream()

    def scratch(self, shape: int | Sequence[int], dtype: Any) -> Any:
        """Uninitialised temporary memory on the kernel's device."""
        sizes = tuple(int(size) for size in np.atleast_1d(shape))
        if any(size < 0 for size in sizes):
            raise ValueError(f"{self._op}: scratch shape {shape} is negative; use sizes from 0")
        meta = dense_meta(sizes, as_dtype(dtype, self._op), self._backend.device)
        return self._backend.expose(self._backend.allocator(meta)(), meta)


def bind(plan: Plan) -> Run:
    backend, launch = get_backend(plan.device), bind_into(plan)
    allocators = [backend.allocator(meta) if meta else _nothing for meta in plan.outputs]
    first = allocators[0]

    def run_single(buffers: Sequence[Buffer]) -> Buffer:
        output = first()
        launch(*buffers, output)
        return output

    def run_several(buffers: Sequence[Buffer]) -> list[Buffer]:
        outputs = [allocate() for allocate in allocators]
        launch(*buffers, *outputs)
        return outputs

    return run_single if len(allocators) == 1 else run_several


def bind_into(plan: Plan) -> Launch:
    """The whole plan, as a function of the inputs and of results that the caller allocated."""
    launch, count = bind_kernel(plan, plan.kernel_outputs), len(plan.inputs)
    if plan.outputs == plan.kernel_outputs:
        return launch
    backend = get_backend(plan.kernel_device)
    pairs = enumerate(zip(plan.kernel_outputs, plan.outputs, strict=True), count)
    detours = {
        position: (backend.allocator(written), copier(written, result))
        for position, (written, result) in pairs
        if written and result and written != result
    }

    def launch_and_restore(*buffers: Buffer) -> None:
        written = [detours[i][0]() if i in detours else b for i, b in enumerate(buffers)]
        launch(*written)
        for position, (_, copy) in detours.items():
            copy(written[position], buffers[position])

    return launch_and_restore


def bind_kernel(plan: Plan, outputs: Metas) -> Launch:
    """The kernel behind its input transforms, writing into buffers described by `outputs`."""
    op, backend, code = plan.op, get_backend(plan.kernel_device), plan.kernel.load()
    if not any(outputs):
        return _nothing
    if isinstance(code, PlannedKernel):
        inputs = dict(zip(op.inputs, plan.kernel_inputs, strict=True))
        attributes = dict(zip(op.arguments[len(inputs) :], plan.attributes, strict=True))
        launch = planned_launch(
            code, Signature(backend, plan.dtype, inputs, attributes, outputs), plan.unread
        )
    else:
        launch = _plain_launch(code, plan, backend, outputs)
    if plan.inputs == plan.kernel_inputs:
        return launch
    hand_over, count = _transform(plan.inputs, plan.kernel_inputs), len(plan.inputs)
    return lambda *buffers: launch(*hand_over(buffers[:count]), *buffers[count:])


def _plain_launch(code: Callable[..., Any], plan: Plan, backend: Backend, outputs: Metas) -> Launch:
    op = plan.op
    check_plain_kernel(op, code)  # one from a spec has only now been imported
    is_jitted = hasattr(code, "py_func")  # Numba could not take the context
    context = None if is_jitted else KernelContext(op.name, backend)
    metas, count = plan.kernel_inputs + outputs, len(plan.inputs)
    passed = [op.arguments.index(name) for name in op.kernel_arguments]
    metas = tuple(meta if i in passed or i >= count else None for i, meta in enumerate(metas))

    def exposed(buffer: Buffer, meta: TensorMeta) -> Any:
        """A gradient keeps no data for a `no_need_buffer` input, but the kernel wants a tensor."""
        return backend.expose(backend.allocator(meta)() if buffer is None else buffer, meta)

    def launch(*buffers: Buffer) -> None:
        pairs = zip(buffers, metas, strict=True)
        tensors = [meta and exposed(buffer, meta) for buffer, meta in pairs]
        arguments = (*tensors[:count], *plan.attributes)
        try:
            with backend.activated():
                returned = code(context, *[arguments[i] for i in passed], *tensors[count:])
        except Exception as error:
            error.add_note(
                f"{op.name}: raised by the kernel {plan.kernel.source} for {plan.kernel.key}"
            )
            raise
        if returned is not None and _was_not_stored(returned, tensors[count]):
            raise TypeError(
                f"{op.name}: {plan.kernel.source} returned its result; "
                f"store it instead, as in {op.outputs[0]}[...] = result"
            )

    return launch


def _was_not_stored(returned: Any, out: Any) -> bool:
    """The commonest slip in a first kernel, which would leave its output uninitialised."""
    if not (isinstance(returned, np.ndarray | np.generic) and isinstance(out, np.ndarray)):
        return False
    if returned.shape != out.shape or np.may_share_memory(returned, out):
        return False
    return returned.astype(out.dtype).tobytes() != out.tobytes()


def _transform(sources: Metas, targets: Metas) -> Callable[[Sequence[Buffer]], list[Buffer]]:
    def step(source: TensorMeta | None, target: TensorMeta | None) -> Callable[[Buffer], Buffer]:
        return converter(source, target) if source and target and source != target else _same

    steps = list(map(step, sources, targets))
    return lambda buffers: [
        None if buffer is None else step(buffer)
        for step, buffer in zip(steps, buffers, strict=True)
    ]


def _same(buffer: Buffer) -> Buffer:
    return buffer


def _nothing(*_: Buffer) -> None:
    return None
