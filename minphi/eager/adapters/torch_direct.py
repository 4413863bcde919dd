"""The common PyTorch call, in a few microseconds: plain tensors, straight to a planned kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from minphi.core.devices import get_backend
from minphi.core.factory import KernelFactory, remember
from minphi.core.meta import HOST, TensorMeta, device_index
from minphi.dispatch.bind import bind_kernel
from minphi.dispatch.inplace import check_inplace, overlap_test, writes_directly
from minphi.dispatch.prepare import Plan, prepare
from minphi.eager.adapters.torch_arrays import (
    PLAIN,
    TORCH_DTYPES,
    TorchArrays,
    raw_stream,
    torch_device,
)
from minphi.eager.apply import BY_TYPE
from minphi.eager.instruments import OBSERVERS, instrumented
from minphi.eager.operands import metas_of
from minphi.eager.writes import WATCHES

# From the operands' addresses to the results, or to NotImplemented.
Run = Callable[[Any], Any]
_is_grad_enabled = torch.is_grad_enabled


def apply(
    arrays: TorchArrays, name: str, operands: Any, attributes: Any, wanted: Any, inplace: bool
) -> Any:
    """NotImplemented, with nothing written, for any call that needs more care or has a fault."""
    key, addresses = [name, attributes, wanted, inplace, torch], []
    for operand in operands:
        kind = type(operand)
        if kind in PLAIN:
            if (operand.requires_grad and _is_grad_enabled()) or operand.is_neg():
                return NotImplemented
            try:
                key += operand.shape, operand.stride(), operand.dtype, operand.device
                operand = operand.data_ptr()
            except RuntimeError:  # it is sparse or nested
                return NotImplemented
            if not operand:
                return NotImplemented
        elif kind in BY_TYPE:
            key.append(kind)
        else:
            return NotImplemented
        addresses.append(operand)

    cache = KernelFactory.cache
    bound = cache.get(signature := tuple(key))
    if bound is None:
        bound = remember(
            cache, signature, _bind(arrays, name, operands, attributes, wanted, inplace)
        )
    run, position = bound
    if position is None:
        return run(addresses)
    target = operands[position]
    if WATCHES or target.is_inference() or run(addresses) is NotImplemented:
        return NotImplemented
    arrays.note_written(target)
    return target


def _bind(
    arrays: TorchArrays, name: str, operands: Any, attributes: Any, wanted: Any, inplace: bool
) -> tuple[Run, int | None]:
    """The function, and the position of the operand that it writes to, if any."""
    op = KernelFactory.op(name)
    plan = prepare(op, metas_of(op, operands), attributes, wanted)
    is_direct = plan.kernel.is_planned and any(plan.outputs) and not any(plan.conversions())
    if inplace:
        target = operands[op.inputs.index(op.inplace)]
        is_direct = is_direct and type(target) in PLAIN and writes_directly(plan) and not OBSERVERS
    if not is_direct:
        return lambda addresses: NotImplemented, None
    position = check_inplace(plan) if inplace else None
    run = _out_of_place(plan) if position is None else _in_place(plan, position)
    run = instrumented(run, plan, inplace)
    return run if plan.device == HOST else _on_current_stream(run, arrays, plan.device), position


def _out_of_place(plan: Plan) -> Run:
    launch = bind_kernel(plan, plan.outputs).at  # type: ignore[attr-defined]
    allocators = [meta and _allocator(meta) for meta in plan.outputs]
    first: Any = allocators[0]

    def run_single(addresses: list[Any]) -> Any:
        try:
            result = first()
        except RuntimeError:  # out of memory
            return NotImplemented
        launch(*addresses, result.data_ptr())
        return result

    def run_several(addresses: list[Any]) -> Any:
        try:
            results = tuple([allocate and allocate() for allocate in allocators])
        except RuntimeError:
            return NotImplemented
        launch(*addresses, *[None if one is None else one.data_ptr() for one in results])
        return results

    return run_single if len(allocators) == 1 else run_several


def _in_place(plan: Plan, position: int) -> Run:
    launch = bind_kernel(plan, (plan.inputs[position],)).at  # type: ignore[attr-defined]
    overlaps = overlap_test(plan, position, int)
    return lambda addresses: (
        NotImplemented if overlaps(addresses) else launch(*addresses, addresses[position])
    )


def _allocator(meta: TensorMeta) -> Callable[[], Any]:
    dtype, device = TORCH_DTYPES[meta.dtype], torch_device(meta.device)
    # What compiled code allocates with. It takes half the time, but knows only the current GPU.
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if quick and (meta.device == HOST or torch.cuda.device_count() == 1):
        return partial(quick, meta.shape, meta.strides, dtype)
    return partial(torch.empty_strided, meta.shape, meta.strides, dtype=dtype, device=device)


def _on_current_stream(run: Run, arrays: TorchArrays, device: str) -> Run:
    assert raw_stream
    backend: Any = get_backend(device)
    thread, index = backend.thread, device_index(device)
    lent = partial(backend.lent, allocate=arrays.allocate)
    default = lent(0)

    def on_stream(addresses: list[Any]) -> Any:
        previous, handle = thread.stream, raw_stream(index)
        thread.stream = lent(handle) if handle else default
        try:
            return run(addresses)
        except MemoryError:
            return NotImplemented
        finally:
            thread.stream = previous

    return on_stream
