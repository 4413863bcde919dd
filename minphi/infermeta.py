"""Shape rules: each validates a call and states its outputs, from metadata alone."""

import dis
import inspect
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from minphi.core.dtypes import FLOATS, INT64, DType, as_dtype
from minphi.core.meta import Shape, TensorMeta, as_size
from minphi.core.op import Op, Traits

Output: TypeAlias = tuple[Shape, DType] | None
Outputs: TypeAlias = list[Output]


@dataclass(slots=True)
class InferContext:
    """The first argument of a rule."""

    op: str
    dtype: DType  # the kernel's
    tensors: dict[str, TensorMeta]
    definition: Op

    def gradient_of(self, x: TensorMeta | None) -> Output:
        """A gradient has its input's shape and dtype; a number or an integer has no float dtype."""
        return x and (x.shape, x.dtype if x.dtype in FLOATS and not x.is_number else self.dtype)

    def broadcast(self, names: Iterable[str]) -> Shape:
        shapes = {name: self.tensors[name].shape for name in names}
        result = [1] * max(map(len, shapes.values()))
        for shape in shapes.values():
            for axis, size in enumerate(shape, -len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size != 1 and size != result[axis]:
                    given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
                    raise ValueError(
                        f"{self.op}: cannot broadcast {given}; "
                        f"make the sizes on axis {axis} equal or 1"
                    )
        return tuple(result)

    def axis(self, axis: int, shape: Shape) -> int:
        rank = max(len(shape), 1)
        if not -rank <= axis < rank:
            raise IndexError(
                f"{self.op}: axis={axis} is out of range for shape {shape}; use {-rank}..{rank - 1}"
            )
        return int(axis) % rank


def infer_outputs(op: Op, dtype: DType, arguments: dict[str, Any]) -> Outputs:
    """`arguments` holds a TensorMeta or None for each input, and each attribute's value."""
    if op.forward_op:
        _check_against_forward(op, op.forward_op, dtype, arguments)
    return _apply_rule(op, op.name, dtype, arguments)


def _rule_of(op: Op) -> Callable[..., Any]:
    try:
        rule: Callable[..., Any] = RULES.get(op.infer_meta) or pkgutil.resolve_name(op.infer_meta)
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
        if rule is _elementwise:
            promoted = {*op.dtype_from, *op.infer_meta_params} & {*op.inputs}
        elif forward and is_elementwise(op):
            sources = traits(forward).promoted | {*forward.outputs}
            promoted = {name for name in op.inputs if op.source_of(name)[0] in sources}
        if forward:  # whose rule checks this op's arguments too
            read |= {n for n in op.arguments if op.source_of(n)[0] in traits(forward).read}
        op.traits = found = Traits(rule, is_elementwise(op), frozenset(promoted), frozenset(read))
    return found


def is_elementwise(op: Op) -> bool:
    """Whether the op broadcasts and promotes its tensors, or is the gradient of one that does."""
    if op.forward_op and RULES.get(op.infer_meta) in (_gradients, _unchanged):
        op = op.forward_op
    return RULES.get(op.infer_meta) is _elementwise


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
    if getattr(rule, "__module__", None) == __name__ and len(given) == len(op.outputs):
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


def _elementwise(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    op = ctx.definition
    shape = ctx.broadcast([name for name in op.infer_meta_params if name in ctx.tensors])
    return [(shape, ctx.dtype)] * len(op.outputs)


def _broadcast(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    """A rule apart, because it promotes only the tensors in `data_type`, and so not a mask."""
    return _elementwise(ctx, x)


def _unchanged(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    op = ctx.definition
    is_promoted = x.is_number or op.infer_meta_params[0] in op.dtype_from
    like_x = x.shape, ctx.dtype if is_promoted else x.dtype
    return [ctx.gradient_of(x) if op.forward else like_x] * len(op.outputs)


def _gradients(ctx: InferContext, *inputs: TensorMeta | None) -> Outputs:
    return list(map(ctx.gradient_of, inputs))


def _without_axes(shape: Shape, axes: Iterable[int], keepdim: bool) -> Shape:
    gone = set(axes)
    return tuple(1 if i in gone else n for i, n in enumerate(shape) if keepdim or i not in gone)


def _kthvalue(ctx: InferContext, x: TensorMeta, k: int, axis: int, keepdim: bool) -> Outputs:
    axis = ctx.axis(axis, x.shape)
    length, where = x.shape[axis] if x.shape else 1, f"axis {axis} of shape {x.shape}"
    if length == 0:
        raise ValueError(f"{ctx.op}: {where} is empty; select along an axis that has elements")
    if not 1 <= k <= length:
        raise ValueError(f"{ctx.op}: k={k} is out of range for {where}; use 1..{length}")
    shape = _without_axes(x.shape, [axis], keepdim)
    return [(shape, ctx.dtype), (shape, INT64)]


def _kthvalue_grad(ctx: InferContext, x: TensorMeta, indices: TensorMeta, *_: object) -> Outputs:
    if indices.dtype != INT64:
        raise TypeError(f"{ctx.op}: indices has dtype {indices.dtype}; cast it to int64")
    return [(x.shape, ctx.dtype)]


def _reduce(ctx: InferContext, x: TensorMeta, axis: int | Shape | None, keepdim: bool) -> Outputs:
    chosen = (axis,) if isinstance(axis, int) else axis or range(len(x.shape))
    axes = [ctx.axis(one, x.shape) for one in chosen]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{ctx.op}: axis={axis} repeats an axis; name each one once")
    return [(_without_axes(x.shape, axes, keepdim), ctx.dtype)]


def _sum(ctx: InferContext, x: TensorMeta, axis: int | Shape | None, keepdim: bool) -> Outputs:
    dtype = ctx.dtype if ctx.dtype in FLOATS else INT64
    return _reduce(replace(ctx, dtype=dtype), x, axis, keepdim)


def _cast(ctx: InferContext, x: TensorMeta, dtype: DType) -> Outputs:
    return [(x.shape, dtype)]


def _cast_grad(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    return [(x.shape, x.dtype)]


# A rule takes the context, then the spec's `param`s.
RULES: dict[str, Callable[..., Any]] = {
    "ElementwiseInferMeta": _elementwise,
    "LerpInferMeta": _elementwise,
    "BroadcastInferMeta": _broadcast,
    "UnchangedInferMeta": _unchanged,
    "GeneralUnaryGradInferMeta": _gradients,
    "GeneralBinaryGradInferMeta": _gradients,
    "GeneralTernaryGradInferMeta": _gradients,
    "KthvalueInferMeta": _kthvalue,
    "KthvalueGradInferMeta": _kthvalue_grad,
    "ReduceInferMeta": _reduce,
    "SumInferMeta": _sum,
    "CastInferMeta": _cast,
    "CastGradInferMeta": _cast_grad,
}
