"""An eager call: describe the operands, look up the bound plan, run it, wrap the results."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minphi.core.backend import is_writeable
from minphi.core.factory import KernelFactory, remember
from minphi.core.meta import TensorMeta
from minphi.core.opdef import OpDef
from minphi.dispatch.bind import Run, bind
from minphi.dispatch.inplace import bind_inplace
from minphi.dispatch.prepare import prepare
from minphi.eager.arrays import is_addressable
from minphi.eager.foreign import SHORTCUTS, deciding_adapter, is_compiling, is_foreign, tell_lender
from minphi.eager.instruments import instrumented
from minphi.eager.operands import check_target, metas_of, plain_operand, read_only_error
from minphi.eager.tensor import Array, Tensor
from minphi.eager.tracing import CATCHING, NUMBERS, Arguments, Trace, trace_for
from minphi.eager.visit import Visit
from minphi.eager.writes import WATCHES, note_write, region_at

BY_TYPE = {*NUMBERS, type(None)}  # operands that their type describes in full
_ndarray, _new, _modules = np.ndarray, object.__new__, sys.modules


def apply(
    name: str,
    operands: tuple[Any, ...],
    attributes: tuple[Any, ...],
    wanted: Sequence[bool] | None = None,
    inplace: bool = False,
) -> Array:
    if "torch" in _modules and is_compiling():
        from minphi.eager.adapters.torch_dynamo import trace  # Dynamo can follow no other way

        return trace(name, operands, attributes, wanted, inplace)

    if attributes or wanted is not None:  # before the lookup, where k=2.0 would pass for k=2
        attributes, wanted = checked_arguments(name, attributes, wanted)
    if CATCHING and trace_for(()):
        return apply_converted(name, operands, attributes, wanted, inplace)

    if SHORTCUTS and operands and (shortcut := SHORTCUTS.get(type(operands[0]))):
        return shortcut(name, operands, attributes, wanted, inplace)

    key: list[Any] = [name, attributes, wanted, inplace]
    buffers = []
    for operand in operands:
        kind = type(operand)
        if kind is Tensor:
            key.append(operand._meta)
            operand = operand._buffer
        elif kind is _ndarray:
            key.append((operand.shape, operand.strides, operand.dtype))
        elif kind in BY_TYPE:
            key.append(kind)
        else:
            route: Callable[..., Array] = SHORTCUTS.get(kind, apply_converted)
            return route(name, operands, attributes, wanted, inplace)
        buffers.append(operand)

    cache = KernelFactory.cache
    try:
        bound = cache.get(signature := tuple(key))
        if bound is None:
            if not all(is_addressable(a) for a in operands if type(a) is _ndarray):
                return apply_converted(name, operands, attributes, wanted, inplace)
            bound = _bind(KernelFactory.op(name), operands, attributes, wanted, inplace)
            remember(cache, signature, bound)
        run, meta = bound
        if meta is None:
            result = run(buffers)
            if inplace and hasattr(result := operands[result], "_lender"):
                tell_lender(result._lender)
            return result
        tensor = _new(Tensor)
        tensor._meta, tensor._buffer = meta, run(buffers)
        return tensor
    except MemoryError as error:
        raise naming_the_op(name, error) from None


Tensor._apply = apply


def checked_arguments(name: str, attributes: tuple[Any, ...], wanted: Any) -> tuple[Any, Any]:
    op = KernelFactory.op(name)
    return op.check_attributes(attributes), None if wanted is None else op.check_wanted(wanted)


def naming_the_op(name: str, error: MemoryError) -> MemoryError:
    if str(error).startswith(f"{name}:"):
        return error
    kind = type(error) if type(error).__module__.startswith("minphi") else MemoryError
    return kind(f"{name}: {error}; free some tensors, or split the call")


def _bind(
    op: OpDef, operands: tuple[Any, ...], attributes: tuple[Any, ...], wanted: Any, inplace: bool
) -> tuple[Run, TensorMeta | None]:
    """A function of the buffers, and a meta if its result is still to be made a Tensor.

    In place, the function returns its target's position among the operands.
    """
    if inplace:
        position = op.inputs.index(op.inplace)
        check_target(op, operands[position])
    plan = prepare(op, metas_of(op, operands), attributes, wanted)
    run = instrumented(bind_inplace(plan) if inplace else bind(plan), plan, inplace)
    metas = plan.outputs

    def in_place(buffers: Sequence[Any]) -> int:
        if not is_writeable(buffers[position]):
            raise read_only_error(op)
        if WATCHES and (target := plan.inputs[position]):
            note_write(region_at(target, buffers[position]), f"{op.name}_")
        run(buffers)
        return position

    def to_tensors(buffers: Sequence[Any]) -> tuple[Tensor | None, ...]:
        return tuple([m and Tensor(m, b) for m, b in zip(metas, run(buffers), strict=True)])

    as_tensors = any(type(operand) is Tensor for operand in operands)
    if inplace:
        return in_place, None
    if len(metas) == 1:
        return run, metas[0] if as_tensors else None
    return to_tensors if as_tensors else lambda buffers: tuple(run(buffers)), None


def apply_converted(
    name: str, operands: tuple[Any, ...], attributes: tuple[Any, ...], wanted: Any, inplace: bool
) -> Array:
    """The slow path: for traces, and for operands that are not plain arrays or numbers."""
    op = KernelFactory.op(name)
    op.check_count(len(operands), len(op.inputs))
    call = Arguments(op, operands, attributes, wanted, inplace)
    trace, target = trace_for(operands), call.target
    if inplace:
        check_target(op, target)
    if trace:
        return _apply_traced(trace, call)
    if any(map(is_foreign, operands)):
        adapter = deciding_adapter(operands)
        return adapter.apply(call) if adapter else apply_as_tensors(call)
    result = apply(name, tuple(map(plain_operand, operands, op.labels)), *call[2:])
    if not inplace:
        return result
    if isinstance(target, np.ndarray) and not is_addressable(target):
        target[...] = result
    return target


def apply_as_tensors(call: Arguments) -> Array:
    """A call with foreign operands, whose results are Tensors or its own target."""
    op = call.op
    with Visit(call.operands, op.labels) as visit:
        result = apply(op.name, tuple(visit.operands), *call[2:])
    return call.target if call.inplace else result


def _apply_traced(trace: Trace, call: Arguments) -> Array:
    op = call.op
    for argument, operand in zip(op.inputs, call.operands, strict=True):
        is_live = CATCHING or (call.inplace and argument == op.inplace)
        if is_live and isinstance(operand, np.ndarray) and not is_addressable(operand):
            raise TypeError(
                f"{op.name}: {argument} is byte-swapped or a packed record's field, which "
                f"{trace.name} could only copy; pass an ordinary array"
            )
    call = call._replace(operands=tuple(map(plain_operand, call.operands, op.labels)))
    if call.inplace:
        check_target(op, call.target)
    return trace.apply(call)
