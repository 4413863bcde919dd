"""Shape rules: each validates a call and states its outputs, from metadata alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from minphi.core.dtypes import FLOATS, INT64, DType
from minphi.core.meta import Shape, TensorMeta

Outputs: TypeAlias = list[tuple[Shape, DType]]


@dataclass(frozen=True)
class InferContext:
    op: str
    dtype: DType  # the kernel's
    tensors: dict[str, TensorMeta]

    def gradient_of(self, x: TensorMeta) -> tuple[Shape, DType]:
        """A gradient has its input's shape and dtype; a number or an integer has no float dtype."""
        return x.shape, x.dtype if x.dtype in FLOATS and not x.is_number else self.dtype

    def require_shape(self, name: str, shape: Shape) -> None:
        given = self.tensors[name].shape
        if given != shape:
            raise ValueError(
                f"{self.op}: {name} has shape {given}; give it the forward result's shape, {shape}"
            )

    def broadcast(self, names: Iterable[str]) -> Shape:
        shapes = {name: self.tensors[name].shape for name in names}
        result = []
        for axis in range(-max(map(len, shapes.values())), 0):
            sizes = {shape[axis] for shape in shapes.values() if len(shape) >= -axis} - {1}
            if len(sizes) > 1:
                given = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
                raise ValueError(
                    f"{self.op}: cannot broadcast {given}; make the sizes on axis {axis} equal or 1"
                )
            result.append(sizes.pop() if sizes else 1)
        return tuple(result)

    def axis(self, axis: int, shape: Shape) -> int:
        rank = max(len(shape), 1)
        if not -rank <= axis < rank:
            raise IndexError(
                f"{self.op}: axis={axis} is out of range for shape {shape}; use {-rank}..{rank - 1}"
            )
        return axis % rank


@dataclass(frozen=True)
class Rule:
    infer: Callable[..., Outputs]  # takes the context, then the spec's `param`s
    # Whether the kernel's dtype is promoted from every tensor, not only from `data_type`.
    promotes_all: bool = False


def _elementwise(context: InferContext, *_: Any) -> Outputs:
    return [(context.broadcast(context.tensors), context.dtype)]


def _elementwise_grad(context: InferContext, *inputs: TensorMeta) -> Outputs:
    results = [name for name in context.tensors if name in ("out", "out_grad")]
    shape = context.broadcast(name for name in context.tensors if name not in results)
    for name in results:
        context.require_shape(name, shape)
    return [context.gradient_of(x) for x in inputs]


def _without_axes(shape: Shape, axes: Iterable[int], keepdim: bool) -> Shape:
    gone = set(axes)
    return tuple(1 if i in gone else n for i, n in enumerate(shape) if keepdim or i not in gone)


def _kthvalue(context: InferContext, x: TensorMeta, k: int, axis: int, keepdim: bool) -> Outputs:
    axis = context.axis(axis, x.shape)
    length, where = x.shape[axis] if x.shape else 1, f"axis {axis} of shape {x.shape}"
    if length == 0:
        raise ValueError(f"{context.op}: {where} is empty; select along an axis that has elements")
    if not 1 <= k <= length:
        raise ValueError(f"{context.op}: k={k} is out of range for {where}; use 1..{length}")
    shape = _without_axes(x.shape, [axis], keepdim)
    return [(shape, context.dtype), (shape, INT64)]


def _kthvalue_grad(
    context: InferContext,
    x: TensorMeta,
    indices: TensorMeta,
    out_grad: TensorMeta,
    k: int,
    axis: int,
    keepdim: bool,
) -> Outputs:
    (shape, _), _ = _kthvalue(context, x, k, axis, keepdim)
    context.require_shape("indices", shape)
    context.require_shape("out_grad", shape)
    if indices.dtype != INT64:
        raise TypeError(f"{context.op}: indices has dtype {indices.dtype}; cast it to int64")
    return [(x.shape, context.dtype)]


def _sum(context: InferContext, x: TensorMeta, axis: Shape | None, keepdim: bool) -> Outputs:
    axes = [context.axis(one, x.shape) for one in axis or range(len(x.shape))]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{context.op}: axis={axis} repeats an axis; name each one once")
    dtype = context.dtype if context.dtype in FLOATS else INT64
    return [(_without_axes(x.shape, axes, keepdim), dtype)]


def _sum_grad(
    context: InferContext, x: TensorMeta, out_grad: TensorMeta, axis: Shape | None, keepdim: bool
) -> Outputs:
    context.require_shape("out_grad", _sum(context, x, axis, keepdim)[0][0])
    return [context.gradient_of(x)]


def _cast(context: InferContext, x: TensorMeta, dtype: DType) -> Outputs:
    return [(x.shape, dtype)]


def _cast_grad(context: InferContext, x: TensorMeta, out_grad: TensorMeta) -> Outputs:
    context.require_shape("out_grad", x.shape)
    return [(x.shape, x.dtype)]


RULES = {
    "ElementwiseInferMeta": Rule(_elementwise, promotes_all=True),
    "GeneralUnaryGradInferMeta": Rule(_elementwise_grad, promotes_all=True),
    "GeneralBinaryGradInferMeta": Rule(_elementwise_grad, promotes_all=True),
    "KthvalueInferMeta": Rule(_kthvalue),
    "KthvalueGradInferMeta": Rule(_kthvalue_grad),
    "SumInferMeta": Rule(_sum),
    "SumGradInferMeta": Rule(_sum_grad),
    "CastInferMeta": Rule(_cast),
    "CastGradInferMeta": Rule(_cast_grad),
}
