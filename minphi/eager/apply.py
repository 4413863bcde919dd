"""An eager call: describe the operands, look up the bound plan, run it, wrap the results."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minphi.core.dtypes import FLOAT64, FLOATS, INT64
from minphi.core.errors import suggest
from minphi.core.factory import KernelFactory
from minphi.core.meta import TensorMeta, number_meta
from minphi.core.opdef import REQUIRED, OpDef
from minphi.dispatch.bind import Run, bind
from minphi.dispatch.inplace import bind_inplace, overlaps_itself, self_overlap_error
from minphi.dispatch.prepare import Metas, Plan, prepare
from minphi.eager.arrays import host_array, host_meta, is_addressable
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import Array, Tensor

_CACHED_PLANS = 2048
_BY_TYPE: dict[type, TensorMeta | None] = {
    float: number_meta(FLOAT64),
    int: number_meta(INT64),
    type(None): None,
}
# Each may wrap a call as it is bound. Whoever changes the list must then discard the bound calls.
OBSERVERS: list[Callable[[Run, Plan, bool], Run]] = []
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
            if len(cache) >= _CACHED_PLANS:
                cache.clear()
            cache[signature] = bound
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


class Arguments(NamedTuple):
    op: OpDef
    operands: tuple[Any, ...]
    attributes: tuple[Any, ...]
    wanted: Any
    inplace: bool


def bind_arguments(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
    if not isinstance(name, str):
        raise TypeError(f"{name!r} is not an op's name; pass a string such as 'lerp'")
    inplace = name not in KernelFactory and name.endswith("_") and name[:-1] in KernelFactory
    op = KernelFactory.op(name[:-1] if inplace and KernelFactory.op(name[:-1]).inplace else name)
    kwargs = dict(kwargs)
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
        plain = operand if isinstance(operand, TensorSpec) else plain_operand(operand, where)
        if isinstance(plain, Tensor | TensorSpec):
            return plain._meta
        return _BY_TYPE[type(plain)] if type(plain) in _BY_TYPE else host_meta(plain, where)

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
    if integers := [i for i, operand in enumerate(operands) if type(operand) is int]:
        run = _checking_range(run, plan, integers)
    for observe in OBSERVERS:
        run = observe(run, plan, inplace)

    def in_place(buffers: Sequence[Any]) -> int:
        if type(buffers[position]) is _ndarray and not buffers[position].flags.writeable:
            check_target(op, buffers[position])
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


def _checking_range(run: Callable[..., Any], plan: Plan, positions: list[int]) -> Any:
    """A Python int that the call's dtype cannot hold is refused, not wrapped."""
    if plan.dtype in FLOATS:
        low, high = -sys.float_info.max, sys.float_info.max
    elif plan.dtype.kind == "b":
        low, high = 0, 1
    else:
        low, high = np.iinfo(plan.dtype).min, np.iinfo(plan.dtype).max

    def checked(buffers: list[Any]) -> Any:
        for position in positions:
            if not low <= buffers[position] <= high:
                raise ValueError(
                    f"{plan.op.name}: {plan.op.inputs[position]}={buffers[position]} does not fit "
                    f"{plan.dtype}; use {low}..{high}, or cast the tensor to a wider dtype"
                )
        return run(buffers)

    return checked


def check_target(op: OpDef, target: Any) -> None:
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
    if not inplace:
        return apply(name, converted, attributes, wanted)
    position = op.inputs.index(op.inplace)
    target = operands[position]
    check_target(op, target)
    result = apply(name, converted, attributes, wanted, inplace=True)
    if isinstance(target, np.ndarray) and not is_addressable(target):
        target[...] = result
    return target


def plain_operand(operand: Any, where: str) -> Any:
    if isinstance(operand, Tensor):
        return Tensor(operand._meta, operand._buffer)
    if operand is None:
        return None
    if isinstance(operand, int | float) and not isinstance(operand, np.generic):
        return int(operand) if isinstance(operand, int) else float(operand)
    return host_array(operand, where)
