"""Calling an op with the arguments of its function, by its name or by the op itself."""

from minphi.codegen.keywords import keywords
from minphi.core.attributes import REQUIRED, Attributes
from minphi.core.errors import suggest
from minphi.core.factory import KernelFactory
from minphi.core.op import Array, Arrays, Op
from minphi.eager.apply import apply


def call(name: str, /, *args: Array, **kwargs: Array) -> Array:
    """Calls an op by name, with the arguments of its function."""
    return apply_visible(*bind_arguments(*op_named(name), args, kwargs))


def apply_visible(
    op: Op, operands: Arrays, attributes: Attributes, out: Array, *options: Array
) -> Array:
    """`apply`, but the op's intermediate outputs are in neither `out` nor the result."""
    if not op.intermediate:
        return apply(op, operands, attributes, out, *options)
    if out is not None:
        count = len(op.visible)
        outs = out if isinstance(out, (tuple, list) if count > 1 else tuple) else (out,)
        if len(outs) != count:
            names = ", ".join(op.outputs[i] for i in op.visible)
            raise TypeError(f"{op.name}: out= holds {len(outs)} arrays; pass {count}, for {names}")
        given = dict(zip(op.visible, outs, strict=True))
        out = tuple([given.get(i) for i in range(len(op.outputs))])
    results = apply(op, operands, attributes, out, *options)
    visible = [results[i] for i in op.visible]
    return op.visible_type(*visible) if op.visible_type else visible[0]


def op_named(name: str) -> tuple[Op, bool]:
    """The op, and whether the name is that of its in-place form."""
    if not isinstance(name, str):
        raise TypeError(f"{name!r} is not an op's name; pass a string such as 'lerp'")
    inplace = name not in KernelFactory and name.endswith("_") and name[:-1] in KernelFactory
    op = KernelFactory.op(name[:-1] if inplace and KernelFactory.op(name[:-1]).written else name)
    return op, inplace


def bind_arguments(op: Op, inplace: bool, args: Arrays, kwargs: dict[str, Array]) -> Arrays:
    """The arguments of `apply`. Dynamo traces this, so it keeps to what torch 2.8's can."""
    name, kwargs, forward = op.name + "_" * inplace, dict(kwargs), op.forward_op
    forward_rule = None if forward is None else forward.infer_meta
    taken = [] if inplace else keywords(op.arguments, op.outputs, op.infer_meta, forward_rule)
    options = [kwargs.pop(k, None) if k in taken else None for k in ("out", "order", "wanted")]
    positional = [argument for argument in op.arguments if argument not in op.shape_inputs]
    usage = f"call {name}({', '.join(positional)})"
    given = {argument: args[i] for i, argument in enumerate(positional[: len(args)])}
    if len(args) > len(positional) or given.keys() & kwargs.keys():
        raise TypeError(f"{name}: got {len(args)} arguments and {sorted(kwargs)}; {usage}")
    for unknown in [key for key in kwargs if key not in op.arguments]:
        raise TypeError(f"{name}: unknown argument {unknown!r}; {suggest(unknown, op.arguments)}")
    defaults = {a.name: a.default for a in op.attributes if a.default is not REQUIRED}
    given = dict.fromkeys(op.optional) | dict(op.defaults) | defaults | given | kwargs
    if missing := [argument for argument in op.arguments if argument not in given]:
        raise TypeError(f"{name}: {missing[0]} is missing; {usage}")
    values, count = tuple(given[argument] for argument in op.arguments), len(op.inputs)
    return op, values[:count], values[count:], *options, inplace
