"""The common PyTorch call, in a few microseconds: plain tensors, straight to a planned kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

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
from minphi.eager.apply import BY_TYPE, naming_the_op
from minphi.eager.instruments import OBSERVERS, instrumented
from minphi.eager.operands import metas_of
from minphi.eager.writes import WATCHES

# From the operands' addresses to the results, or to None with nothing written.
Run = Callable[..., Any]
Apply = Callable[..., Any]
dispatch_modes, is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled


def shortcut(arrays: TorchArrays, otherwise: Apply, heeds_tracers: bool) -> Apply:
    """A function like `apply`. A call that needs more care, or has a fault, goes `otherwise`."""

    def apply(name: str, operands: Any, attributes: Any, wanted: Any, inplace: bool) -> Any:
        key, addresses = [name, attributes, wanted, inplace, torch], []
        for operand in operands:
            kind = type(operand)
            if kind in PLAIN:
                if (operand.requires_grad and _is_grad_enabled()) or operand.is_neg():
                    break
                try:
                    key += operand.shape, operand.stride(), operand.dtype, operand.device
                    address = operand.data_ptr()
                except RuntimeError:  # it is sparse or nested
                    break
                if not address:
                    break
                addresses.append(address)
            elif kind in BY_TYPE:
                key.append(kind)
                addresses.append(operand)
            else:
                break
        else:
            if heeds_tracers and (
                dispatch_modes()
                or is_transforming()
                or is_jit_tracing()
                or forward_ad._current_level >= 0
            ):
                return otherwise(name, operands, attributes, wanted, inplace)
            cache = KernelFactory.cache
            if (run := cache.get(signature := tuple(key))) is None:
                run = remember(
                    cache, signature, _bind(arrays, name, operands, attributes, wanted, inplace)
                )
            result = run(operands, addresses) if inplace else run(addresses)
            if result is not None:
                return result
        return otherwise(name, operands, attributes, wanted, inplace)

    return apply


def _bind(
    arrays: TorchArrays, name: str, operands: Any, attributes: Any, wanted: Any, inplace: bool
) -> Run:
    op = KernelFactory.op(name)
    plan = prepare(op, metas_of(op, operands), attributes, wanted)
    is_direct = plan.kernel.is_planned and any(plan.outputs) and not any(plan.conversions())
    if inplace:
        target = operands[op.inputs.index(op.inplace)]
        is_direct = is_direct and type(target) in PLAIN and writes_directly(plan) and not OBSERVERS
    if not is_direct:
        return lambda *_: None
    return _in_place(plan, arrays) if inplace else _complete(_out_of_place(plan), plan, arrays)


def _complete(run: Run, plan: Plan, arrays: TorchArrays) -> Run:
    run = instrumented(run, plan)
    return run if plan.device == HOST else _on_current_stream(run, plan, arrays)


def _out_of_place(plan: Plan) -> Run:
    launch = bind_kernel(plan, plan.outputs).at  # type: ignore[attr-defined]
    allocators = [meta and _allocator(meta) for meta in plan.outputs]
    first: Any = allocators[0]

    def run_single(addresses: list[Any]) -> Any:
        try:
            result = first()
        except RuntimeError:  # out of memory
            return None
        launch(*addresses, result.data_ptr())
        return result

    def run_several(addresses: list[Any]) -> Any:
        try:
            results = tuple([allocate and allocate() for allocate in allocators])
        except RuntimeError:
            return None
        launch(*addresses, *[None if one is None else one.data_ptr() for one in results])
        return results

    return run_single if len(allocators) == 1 else run_several


def _in_place(plan: Plan, arrays: TorchArrays) -> Run:
    position = check_inplace(plan)
    launch = bind_kernel(plan, (plan.inputs[position],)).at  # type: ignore[attr-defined]
    overlaps = overlap_test(plan, position, int)
    write = _complete(lambda addresses: launch(*addresses, addresses[position]), plan, arrays)

    def run(operands: Any, addresses: list[Any]) -> Any:
        target = operands[position]
        if WATCHES or target.is_inference() or overlaps(addresses):
            return None
        write(addresses)
        arrays.note_written(target)
        return target

    return run


def _allocator(meta: TensorMeta) -> Callable[[], Any]:
    dtype, device = TORCH_DTYPES[meta.dtype], torch_device(meta.device)
    # What compiled code allocates with. It takes half the time, but knows only the current GPU.
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if quick and (meta.device == HOST or torch.cuda.device_count() == 1):
        return partial(quick, meta.shape, meta.strides, dtype)
    return partial(torch.empty_strided, meta.shape, meta.strides, dtype=dtype, device=device)


def _on_current_stream(run: Run, plan: Plan, arrays: TorchArrays) -> Run:
    assert raw_stream
    backend: Any = get_backend(plan.device)
    thread, index = backend.thread, device_index(plan.device)
    has_little_scratch = plan.kernel.is_elementwise  # which may then come from our own pool

    def on_stream(addresses: list[Any]) -> Any:
        previous, handle = thread.stream, raw_stream(index)
        if has_little_scratch and not handle and not previous.handle:
            return run(addresses)
        thread.stream = backend.lent(handle, arrays.allocate)
        try:
            return run(addresses)
        except MemoryError as error:
            raise naming_the_op(plan.op.name, error) from None
        finally:
            thread.stream = previous

    return on_stream
