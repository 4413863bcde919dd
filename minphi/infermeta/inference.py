"""Applies an op's shape rule, and says what follows from which rule it has."""

import dis
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from minphi.core.dtypes import DType, as_dtype
from minphi.core.meta import BY_VALUE, HOST, as_size, dense_meta
from minphi.core.op import BUILT_IN, Op, Traits
from minphi.infermeta import selection
from minphi.infermeta.axes import along, kthvalue
from minphi.infermeta.context import InferContext, Output, Outputs
from minphi.infermeta.elementwise import elementwise, gradients, unchanged, where
from minphi.infermeta.rows import ROW_RULE, row
from minphi.infermeta.table import PROMOTES_FROM, is_built_in, rule_named


def infer_outputs(op: Op, dtype: DType, arguments: dict[str, Any]) -> Outputs:
    """`arguments` holds a TensorMeta or None for each input, and each attribute's value."""
    if op.backend_from:
        _check_backend(op, arguments)
    if op.forward_op:
        _check_against_forward(op, op.forward_op, dtype, arguments)
    return _apply_rule(op, op.name, dtype, arguments)


def _check_backend(op: Op, arguments: dict[str, Any]) -> None:
    """A call runs on its tensors' accelerator, so that must be where `kernel.backend` points."""
    devices = {name: arguments[name].device for name in op.inputs if arguments[name]}
    away = [name for name, device in devices.items() if device not in (HOST, BY_VALUE)]
    if away and not {*away} & {*op.backend_from}:
        raise ValueError(
            f"{op.name}: it runs where {op.backend_from[0]} is, on the CPU, but {away[0]} is on "
            f"{devices[away[0]]}; move them to one device with .to()"
        )


def _rule_of(op: Op) -> Callable[..., Any]:
    try:
        rule: Callable[..., Any] = rule_named(op.infer_meta) or pkgutil.resolve_name(op.infer_meta)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{op.name}: cannot import the rule {op.infer_meta!r}: {error}; "
            "correct the spec, or put its module on the Python path"
        ) from error
    return rule


def traits(op: Op) -> Traits:
    if (found := op.traits) is None:
        rule, forward = _rule_of(op), op.forward_op
        read, promoted = _arguments_read(rule, op.infer_meta_params), set(op.dtype_from)
        if is_built_in(rule) and rule in PROMOTES_FROM:
            params, start = op.infer_meta_params, PROMOTES_FROM[rule]
            promoted = {*op.dtype_from, *params} & {*op.inputs} - {*params[:start]}
            promoted -= {*op.uncast_inputs}
        elif forward and op.is_derived:  # it computes in the dtype that the forward op did
            sources = traits(forward).promoted
            promoted = {own for own, name in op.forward_names if name in sources}
        elif forward and (is_elementwise(op) or traits(forward).rule in (where, row)):
            sources = traits(forward).promoted | {*forward.outputs}
            promoted = {name for name in op.inputs if op.source_of(name)[0] in sources}
        if forward:  # whose rule checks this op's arguments too
            read |= {n for n in op.arguments if op.source_of(n)[0] in traits(forward).read}
        op.traits = found = Traits(rule, is_elementwise(op), frozenset(promoted), frozenset(read))
    return found


def is_elementwise(op: Op) -> bool:
    """Whether the op broadcasts and promotes its tensors, or is the gradient of one that does."""
    while op.forward_op and rule_named(op.infer_meta) in (gradients, unchanged):
        op = op.forward_op
    return rule_named(op.infer_meta) is elementwise


def is_pointwise(op: Op) -> bool:
    """Whether its shape rule leaves it possible that each element is computed apart."""
    rule = traits(op.root).rule
    return not is_built_in(rule) or rule.__module__ == elementwise.__module__


def is_selection(op: Op) -> bool:
    """Whether it is a built-in op that picks from rows along `axis`, or a gradient of one."""
    rule = traits(op.root).rule
    return op.root.origin == BUILT_IN and (
        rule is kthvalue or rule.__module__ == selection.__name__
    )


def is_rowwise(op: Op) -> bool:
    """Whether each of its rows is computed apart, by a row formula or as a gradient of one."""
    return op.root.infer_meta == ROW_RULE or rule_named(op.root.infer_meta) is row


def _arguments_read(rule: Callable[..., Any], params: tuple[str, ...]) -> set[str]:
    """All of `params`, but for those whose parameter the rule's code never mentions."""
    if not inspect.isfunction(rule) or {"locals", "vars", "eval"} & {*rule.__code__.co_names}:
        return set(params)
    code, mentioned = rule.__code__, {*rule.__code__.co_cellvars}
    for step in dis.get_instructions(code):
        if step.opcode in dis.haslocal:
            mentioned.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:1]  # as in *rest
    parameters = (code.co_varnames[: code.co_argcount] + rest * (len(params) + 1))[1:]
    return {name for name, own in zip(params, parameters, strict=False) if own in mentioned}


def _apply_rule(op: Op, caller: str, dtype: DType, arguments: dict[str, Any]) -> Outputs:
    tensors = {name: arguments[name] for name in op.inputs if arguments.get(name)}
    ctx, rule = InferContext(caller, dtype, tensors, op), traits(op).rule
    given = rule(ctx, *[arguments[name] for name in op.infer_meta_params])
    if is_built_in(rule) and len(given) == len(op.outputs):
        return list(given)
    try:
        is_one = len(op.outputs) == 1 and len(given) == 2
        outputs = [output and _checked(*output) for output in ([given] if is_one else given)]
        if len(outputs) == len(op.outputs):
            return outputs
    except (TypeError, ValueError):
        pass
    raise TypeError(
        f"{caller}: the rule {op.infer_meta} gave {given!r}; use a rule that gives one "
        f"(shape, dtype) for each of {', '.join(op.outputs)}"
    )


def _checked(shape: Iterable[int], dtype: object) -> Output:
    sizes = tuple(map(as_size, shape))
    if any(size < 0 for size in sizes):
        raise ValueError(sizes)
    return sizes, as_dtype(dtype, "")


def _check_against_forward(op: Op, forward: Op, dtype: DType, arguments: dict[str, Any]) -> None:
    """An output of the forward op, and its gradient, must have the shape that it would have had."""
    sources = {name: op.source_of(name) for name in op.arguments}
    given = {source: arguments[name] for name, (source, is_grad) in sources.items() if not is_grad}
    if op.is_derived and forward.forward_op:  # it takes all of that op's arguments
        _check_against_forward(forward, forward.forward_op, dtype, given)
    shapes = {name: given[name].shape for name in forward.outputs if given.get(name)}
    needed = set(forward.infer_meta_params)
    required = needed & {*forward.inputs} - {*forward.optional}
    if needed <= given.keys() and all(given[name] for name in required):
        results = zip(forward.outputs, _apply_rule(forward, op.name, dtype, given), strict=True)
        shapes = {name: result[0] for name, result in results if result}
    for name in op.inputs:
        shape = shapes.get(sources[name][0])
        if arguments[name] and shape is not None and arguments[name].shape != shape:
            raise ValueError(
                f"{op.name}: {name} has shape {arguments[name].shape}; "
                f"give it the forward result's shape, {shape}"
            )


def like_inputs(ctx: InferContext, *values: Any) -> Outputs:
    """The rule of a backward entry that names none: each gradient is like its input."""
    op = ctx.definition
    known = dict(zip(op.infer_meta_params, values, strict=True))
    results = []
    for output in op.outputs:
        meta = known[name := output.removesuffix("_grad")]
        if meta is None and name in op.shape_inputs:
            meta = _deduced(ctx, op, op.source_of(output)[0], known)
            if meta is None and not _is_optional(op, output):
                raise TypeError(f"{ctx.op}: {output} is shaped like {name}; pass it as {name}=")
        results.append(ctx.gradient_of(meta))
    return results


def _is_optional(op: Op, output: str) -> bool:
    return bool(op.forward_op and op.source_of(output)[0] in op.forward_op.optional)


def _deduced(ctx: InferContext, op: Op, name: str, known: dict[str, Any]) -> Any:
    """The meta of the forward op's `name`, if the arguments of `op` that are known imply it."""
    forward = op.forward_op
    assert forward
    # A gradient stands for its tensor, whose shape it has.
    given = {op.source_of(own)[0]: value for own, value in known.items() if value is not None}
    if name in given:
        return given[name]
    if forward.forward_op:
        return _deduced(ctx, forward, forward.source_of(name)[0], given)
    rule, params = traits(forward).rule, forward.infer_meta_params
    if name in forward.inputs:
        keeps_shape = rule in (unchanged, along) and name == params[0]
        is_alone = rule is elementwise and forward.inputs == (name,)
        return given.get(forward.outputs[0]) if keeps_shape or is_alone else None
    dtypes = {attribute.name for attribute in forward.attributes if attribute.type == "DataType"}
    if ({*params} & {*forward.inputs} | traits(forward).read - dtypes) - given.keys():
        return None
    results = _apply_rule(forward, ctx.op, ctx.dtype, dict.fromkeys(params) | given)
    result = results[forward.outputs.index(name)]
    return result and dense_meta(result[0], ctx.dtype, HOST)
