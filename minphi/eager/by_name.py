"""Calling an op by its name, with the arguments of its function."""

from collections.abc import Sequence
from typing import Any

from minphi.core.errors import suggest
from minphi.core.factory import KernelFactory
from minphi.core.opdef import REQUIRED, OpDef
from minphi.eager.apply import apply
from minphi.eager.tensor import Array
from minphi.eager.tracing import Arguments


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
