"""An eager call: describe the operands, look up the bound plan, run it, wrap the results."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minphi.core.dtypes import FLOATS
from minphi.core.errors import suggest
from minphi.core.factory import KernelFactory, remember
from minphi.core.keys import KernelKey
from minphi.core.meta import TensorMeta
from minphi.core.opdef import REQUIRED, OpDef
from minphi.dispatch.bind import Run, bind
from minphi.dispatch.inplace import (
    bind_inplace,
    overlaps_itself,
    self_overlap_error,
    writes_directly,
)
from minphi.dispatch.prepare import Metas, Plan, prepare
from minphi.eager.arrays import host_array, is_addressable
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import Array, Tensor
from minphi.eager.tracing import CATCHING, NUMBERS, Arguments, Traced, meta_of, trace_for
from minphi.eager.writes import WATCHES, note_write, region_at


class Activity(NamedTuple):
    """What an observer is told of a call."""

    op: str
    key: KernelKey | None  # of the kernel; None for a program's conversion
    device: str  # of the results
    fallback: bool
    bytes_copied: int


# Each may wrap a call as it is bound. Whoever changes the list must then discard the bound calls.
OBSERVERS: list[Callable[[Callable[..., Any], Activity], Callable[..., Any]]] = []
_BY_TYPE = {*NUMBERS, type(None)}  # operands that their type describes in full
_ndarray, _new = np.ndarray, object.__new__


def apply(
    name: str,
    operands: tuple[Any, ...],
    attributes: tuple[Any, ...],
    wanted: Sequence[bool] | None = None,
    inplace: bool = False,
) -> Array:
    # Checked before the lookup, where k=2.0 would pass for k=2.
    if attributes:
        attributes = KernelFactory.op(name).check_attributes(attributes)
    if wanted is not None:
        wanted = KernelFactory.op(name).check_wanted(wanted)

    if CATCHING and trace_for(()):
        return _apply_converted(name, operands, attributes, wanted, inplace)

    key: list[Any] = [name, attributes, wanted, inplace]
    buffers = []
    for operand in operands:
        kind = type(operand)
        if kind is Tensor:
            key.append(operand._meta)
            operand = operand._buffer
        elif kind is _ndarray:
            key.append((operand.shape, operand.strides, operand.dtype))
        elif kind in _BY_TYPE:
            key.append(kind)
        else:
            return _apply_converted(name, operands, attributes, wanted, inplace)
        buffers.append(operand)

    cache = KernelFactory.cache
    try:
        bound = cache.get(signature := tuple(key))
        if bound is None:
            if not all(is_addressable(a) for a in operands if type(a) is _ndarray):
                return _apply_converted(name, operands, attributes, wanted, inplace)
            bound = _bind(KernelFactory.op(name), operands, attributes, wanted, inplace)
            remember(cache, signature, bound)
        run, meta = bound
        if meta is None:
            result = run(buffers)
            return operands[result] if inplace else result
        tensor = _new(Tensor)
        tensor._meta, tensor._buffer = meta, run(buffers)
        return tensor
    except MemoryError as error:
        if str(error).startswith(f"{name}:"):
            raise
        raise MemoryError(f"{name}: {error}; free some tensors, or split the call") from None


Tensor._apply = apply


def call(name: str, /, *args: Any, **kwargs: Any) -> Array:
    """Calls an op by name, with the arguments of its function."""
    op, operands, attributes, wanted, inplace = bind_arguments(name, args, kwargs)
    return apply(op.name, operands, attributes, wanted, inplace)


def op_named(name: str) -> tuple[OpDef, bool]:
    """The op, and whether the name is that of its in-place form."""
    if not isinstance(name, str):
        raise TypeError(f"{name!r} is not an op's name; pass a string such as 'lerp'")
    inplace = name not in KernelFactory and name.endswith("_") and name[:-1] in KernelFactory
    op = KernelFactory.op(name[:-1] if inplace and KernelFactory.op(name[:-1]).inplace else name)
    return op, inplace


def bind_arguments(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    (op, inplace), kwargs = op_named(name), dict(kwargs)
    wanted = kwargs.pop("wanted", None) if op.forward and len(op.outputs) > 1 else None
    usage = f"call {name}({', '.join(op.arguments)})"
    given = dict(zip(op.arguments, args, strict=False))
    if len(args) > len(op.arguments) or given.keys() & kwargs.keys():
        raise TypeError(f"{name}: got {len(args)} arguments and {sorted(kwargs)}; {usage}")
    for unknown in kwargs.keys() - op.arguments:
        raise TypeError(f"{name}: unknown argument {unknown!r}; {suggest(unknown, op.arguments)}")
    defaults = {a.name: a.default for a in op.attributes if a.default is not REQUIRED}
    given = dict.fromkeys(op.optional) | defaults | given | kwargs
    if missing := [argument for argument in op.arguments if argument not in given]:
        raise TypeError(f"{name}: {missing[0]} is missing; {usage}")
    values, count = tuple(given[argument] for argument in op.arguments), len(op.inputs)
    return Arguments(op, values[:count], values[count:], wanted, inplace)


def metas_of(op: OpDef, operands: tuple[Any, ...]) -> Metas:
    def meta(name: str, operand: Any) -> TensorMeta | None:
        where = f"{op.name}: {name}"
        if isinstance(operand, TensorSpec):
            return operand._meta
        return None if operand is None else meta_of(plain_operand(operand, where), where)

    op.check_count(len(operands), len(op.inputs))
    return tuple(map(meta, op.inputs, operands))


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
    run, metas = bind_inplace(plan) if inplace else bind(plan), plan.outputs
    if any(type(operand) is int for operand in operands):
        run = _checking_range(run, plan)
    for observe in OBSERVERS:
        run = observe(run, _activity(plan, inplace))

    def in_place(buffers: Sequence[Any]) -> int:
        if type(buffers[position]) is _ndarray and not buffers[position].flags.writeable:
            check_target(op, buffers[position])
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


def _activity(plan: Plan, inplace: bool) -> Activity:
    copied = sum(step.nbytes for step in plan.conversions())
    if inplace and not writes_directly(plan):
        copied += sum(meta.nbytes for meta in plan.outputs if meta)
    name = plan.op.name + "_" * inplace
    return Activity(name, plan.kernel.key, plan.device, plan.selection.is_fallback, copied)


def _checking_range(run: Run, plan: Plan) -> Run:
    check = range_checker(plan)

    def checked(buffers: Sequence[Any]) -> Any:
        check(buffers)
        return run(buffers)

    return checked


def range_checker(plan: Plan) -> Callable[[Sequence[Any]], None]:
    """A Python int that the call's dtype cannot hold is refused, not wrapped."""
    positions = [i for i, meta in enumerate(plan.inputs) if meta == NUMBERS[int]]
    if plan.dtype in FLOATS:
        low, high = -sys.float_info.max, sys.float_info.max
    elif plan.dtype.kind == "b":
        low, high = 0, 1
    else:
        low, high = np.iinfo(plan.dtype).min, np.iinfo(plan.dtype).max

    def check(operands: Sequence[Any]) -> None:
        for position in positions:
            if not low <= operands[position] <= high:
                raise ValueError(
                    f"{plan.op.name}: {plan.op.inputs[position]}={operands[position]} does not fit "
                    f"{plan.dtype}; use {low}..{high}, or cast the tensor to a wider dtype"
                )

    return check


def check_target(op: OpDef, target: Any) -> None:
    if isinstance(target, Traced) and target._meta.is_number:
        target = 0.0
    if not isinstance(target, Tensor | np.ndarray):
        raise TypeError(
            f"{op.name}_: {op.inplace} is a {type(target).__name__}, which cannot be written to; "
            f"pass an array, or use {op.name}"
        )
    if isinstance(target, np.ndarray):
        if overlaps_itself(target.shape, target.strides, target.itemsize):
            raise self_overlap_error(op.name, op.inplace, target.shape)
        if not target.flags.writeable:
            raise ValueError(f"{op.name}_: {op.inplace} is read-only; copy it, or use {op.name}")


def _apply_converted(
    name: str, operands: tuple[Any, ...], attributes: tuple[Any, ...], wanted: Any, inplace: bool
) -> Array:
    """The slow path, for operands that first have to become plain arrays or numbers."""
    op = KernelFactory.op(name)
    op.check_count(len(operands), len(op.inputs))
    converted = tuple(
        map(plain_operand, operands, (f"{name}: {argument}" for argument in op.inputs))
    )
    trace, target = (
        trace_for(converted),
        Arguments(op, operands, attributes, wanted, inplace).target,
    )
    if inplace:
        check_target(op, target)
    if trace:
        for argument, operand in zip(op.inputs, operands, strict=True):
            is_live = CATCHING or (inplace and argument == op.inplace)
            if is_live and isinstance(operand, np.ndarray) and not is_addressable(operand):
                raise TypeError(
                    f"{name}: {argument} is byte-swapped or a packed record's field, which "
                    f"{trace.name} could only copy; pass an ordinary array"
                )
        return trace.apply(Arguments(op, converted, attributes, wanted, inplace))
    result = apply(name, converted, attributes, wanted, inplace)
    if not inplace:
        return result
    if isinstance(target, np.ndarray) and not is_addressable(target):
        target[...] = result
    return target


def is_operand(value: Any) -> bool:
    """Whether it is meant as an array or a number, as opposed to an option."""
    return isinstance(value, int | float | list) or hasattr(value, "__array__")


def plain_operand(operand: Any, where: str) -> Any:
    if operand is None or type(operand) is Tensor or isinstance(operand, Traced):
        return operand
    if isinstance(operand, Tensor):
        return Tensor(operand._meta, operand._buffer)
    if isinstance(operand, int | float) and not isinstance(operand, np.generic):
        return int(operand) if isinstance(operand, int) else float(operand)
    return host_array(operand, where)
