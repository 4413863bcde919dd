"""Checks a spec as a whole: that names are unique, and that each gradient fits its forward op."""

from collections.abc import Iterable, Sequence

from .errors import suggest
from .signature import Argument
from .spec import OpSpec

# Types between which phi's restatements move freely.
_KINDS = {"int64_t": "int", "double": "float", "IntArray": "int[]"}


def link(entries: Iterable[OpSpec]) -> tuple[OpSpec, ...]:
    entries = tuple(entries)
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
            if op.forward.name not in ops:
                hint = suggest(op.forward.name, ops)
                raise op.error("forward", f"unknown op {op.forward.name!r} in forward; {hint}")
            _check_gradient(op, ops[op.forward.name])
    for op in entries:
        _check_backward(op, ops)
    return entries


def forward_names(op: OpSpec, forward: OpSpec) -> dict[str, str]:
    """A backward op's name for each argument and output of its forward op -> that op's own."""
    restated = op.forward if op.forward and op.forward.arguments else forward
    theirs, ours = ([*(a.name for a in e.arguments), *e.outputs] for e in (forward, restated))
    return dict(zip(ours, theirs, strict=True))


def _check_backward(op: OpSpec, ops: dict[str, OpSpec]) -> None:
    givers: dict[str, str] = {}
    for name in op.backward:
        gradient = ops.get(name)
        if not (gradient and gradient.forward and gradient.forward.name == op.name):
            own = [n for n, other in ops.items() if other.forward and other.forward.name == op.name]
            hint = suggest(name, own) if own else f"add `backward_op : {name}`, or drop the key"
            raise op.error("backward", f"backward {name!r} is no backward_op of this op; {hint}")
        for output in gradient.outputs:
            source = forward_names(gradient, op)[output.removesuffix("_grad")]
            if source in givers:
                both = f"{givers[source]} and {name}"
                raise op.error("backward", f"{both} both give {source}'s gradient; keep one")
            givers[source] = name


def _check_gradient(op: OpSpec, forward: OpSpec) -> None:
    stated = op.forward if op.forward and op.forward.arguments else forward
    arguments, outputs = stated.arguments, stated.outputs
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


def _types(arguments: Sequence[Argument]) -> list[str]:
    return [_KINDS.get(argument.type, argument.type) for argument in arguments]
