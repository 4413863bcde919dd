"""Checks a spec as a whole: that names are unique, and that each gradient fits its forward op."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from .errors import suggest
from .signature import Argument
from .spec import LIKE_INPUTS, Forward, OpSpec

# Types between which phi's restatements move freely.
_KINDS = {"int64_t": "int", "double": "float", "IntArray": "int[]"}


def link(entries: Iterable[OpSpec]) -> tuple[OpSpec, ...]:
    entries = tuple(entries)
    # The first release gave such an op no in-place form, so its spec may use that name itself.
    names = {op.name for op in entries}
    entries = tuple(
        replace(op, inplace_pairs=()) if f"{op.name}_" in names else op for op in entries
    )
    owners: dict[str, OpSpec] = {}
    for op in entries:
        for name in op.functions:
            if (first := owners.setdefault(name, op)) is not op:
                place = f"{first.file}:{first.lines['']}"
                message = f"duplicate op: {name} is already defined at {place}; rename one"
                raise op.error("", message)
    ops = {op.name: op for op in entries}
    for op in entries:
        if op.forward:
            ops[op.name] = _linked_gradient(op, op.forward, ops)
    for op in entries:
        _check_backward(op, ops)
    # Last, because a further backward entry restates the arguments as they were written.
    return tuple(
        _with_shape_inputs(op) if op.infer_meta == LIKE_INPUTS else op for op in ops.values()
    )


def _check_backward(op: OpSpec, ops: dict[str, OpSpec]) -> None:
    givers: dict[str, str] = {}
    for name in op.backward:
        own = [n for n, other in ops.items() if other.forward and other.forward.name == op.name]
        if name not in own:
            hint = suggest(name, own) if own else f"add `backward_op : {name}`, or drop the key"
            raise op.error("backward", f"backward {name!r} is no backward_op of this op; {hint}")
        for stem in (output.removesuffix("_grad") for output in ops[name].outputs):
            source = dict(ops[name].forward_names).get(stem, stem)
            if source in givers:
                both = f"{givers[source]} and {name}"
                raise op.error("backward", f"{both} both give {source}'s gradient; keep one")
            givers[source] = name


def _linked_gradient(op: OpSpec, stated: Forward, ops: dict[str, OpSpec]) -> OpSpec:
    if not (forward := ops.get(stated.name)):
        hint = suggest(stated.name, ops)
        raise op.error("forward", f"unknown op {stated.name!r} in forward; {hint}")
    arguments, outputs = stated.arguments or forward.arguments, stated.outputs or forward.outputs
    own = [a.name for a in forward.arguments] + list(forward.outputs)
    restated = [a.name for a in arguments] + list(outputs)
    if (
        _types(arguments) != _types(forward.arguments)
        or len(set(restated)) != len(own)
        or len(outputs) != len(forward.outputs)
        # Names may be new, but one of the op's own in another's place is surely a slip.
        or any(new in own and new != old for new, old in zip(restated, own, strict=True))
    ):
        listed = ", ".join(f"{a.type} {a.name}" for a in forward.arguments)
        results = ", ".join(f"Tensor({name})" for name in forward.outputs)
        signature = f"{forward.name} ({listed}) -> {results}"
        raise op.error("forward", f"forward does not match {forward.name}; write {signature}")

    available = dict(zip((a.name for a in arguments), _types(arguments), strict=True))
    available |= {name + suffix: "Tensor" for name in outputs for suffix in ("", "_grad")}
    for argument, kind in zip(op.arguments, _types(op.arguments), strict=True):
        name = argument.name
        if name not in available and not argument.has_default:
            hint = suggest(name, available)
            raise op.error("args", f"{forward.name} has no {name!r} to pass to it; {hint}")
        if available.get(name, kind) != kind:
            raise op.error("args", f"{name} is a {argument.type}; make it a {available[name]}")
    gradients = [f"{name}_grad" for name in outputs]
    if not set(gradients) & set(op.inputs):
        raise op.error("args", f"it takes no output's gradient; add Tensor {gradients[0]}")
    known = [f"{a.name}_grad" for a in arguments if a.type == "Tensor"]
    for name in (name for name in op.outputs if name not in known):
        hint = suggest(name, known)
        raise op.error("output", f"{name!r} is the gradient of no input of {forward.name}; {hint}")
    names = tuple(zip(restated, own, strict=True)) if restated != own else ()
    return replace(op, forward_names=names, forward_rule=forward.infer_meta)


def _with_shape_inputs(op: OpSpec) -> OpSpec:
    """Adds each input whose gradient the op gives but which it does not take, for its shape."""
    stems = (output.removesuffix("_grad") for output in op.outputs)
    added = tuple(stem for stem in stems if stem not in op.inputs)
    tensors = op.arguments[: len(op.inputs)] + tuple(Argument("Tensor", name) for name in added)
    # A float stays out of `param`, or each of its values would be planned anew.
    exact = [a.name for a in op.attributes if a.type not in ("float", "double", "Scalar")]
    return replace(
        op,
        arguments=tensors + op.attributes,
        infer_meta_params=(*op.inputs, *added, *exact),
        kernel_params=op.kernel_params or tuple(a.name for a in op.arguments),
        optional=op.optional + added,
        no_need_buffer=op.no_need_buffer + added,
        shape_inputs=added,
    )


def _types(arguments: Sequence[Argument]) -> list[str]:
    return [_KINDS.get(argument.type, argument.type) for argument in arguments]
