"""Rules for ops that reduce, scan or select along axes."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from minphi.core.dtypes import FLOATS, INT64, DType, compute_dtype
from minphi.core.meta import Axes, Shape, TensorMeta
from minphi.infermeta.context import InferContext, Outputs


def without_axes(shape: Shape, axes: Iterable[int], keepdim: bool) -> Shape:
    gone = set(axes)
    return tuple(1 if i in gone else n for i, n in enumerate(shape) if keepdim or i not in gone)


def distinct_axes(ctx: InferContext, x: TensorMeta, axis: Axes) -> list[int]:
    chosen = () if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = [ctx.axis(one, x.shape) for one in chosen]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{ctx.op}: axis={axis} repeats an axis; name each one once")
    return axes


def kthvalue(ctx: InferContext, x: TensorMeta, k: int, axis: int, keepdim: bool) -> Outputs:
    axis = ctx.axis(axis, x.shape)
    length, where = x.shape[axis] if x.shape else 1, f"axis {axis} of shape {x.shape}"
    if length == 0:
        raise ValueError(f"{ctx.op}: {where} is empty; select along an axis that has elements")
    if not 1 <= k <= length:
        raise ValueError(f"{ctx.op}: k={k} is out of range for {where}; use 1..{length}")
    shape = without_axes(x.shape, [axis], keepdim)
    return [(shape, ctx.dtype), (shape, INT64)]


def kthvalue_grad(ctx: InferContext, x: TensorMeta, indices: TensorMeta, *_: object) -> Outputs:
    if indices.dtype != INT64:
        raise TypeError(f"{ctx.op}: indices has dtype {indices.dtype}; cast it to int64")
    return [(x.shape, ctx.dtype)]


def reduce(
    ctx: InferContext, x: TensorMeta, axis: Axes, keepdim: bool, reduce_all: bool = False
) -> Outputs:
    axes = distinct_axes(ctx, x, axis)
    gone = axes if axes and not reduce_all else range(len(x.shape))
    return [(without_axes(x.shape, gone, keepdim), ctx.dtype)]


def total(
    ctx: InferContext, x: TensorMeta, axis: Axes, dtype: DType | bool | None, keepdim: bool = False
) -> Outputs:
    if len(ctx.definition.infer_meta_params) == 3:  # (x, axis, keepdim), as our own sum has
        dtype, keepdim = ctx.dtype if ctx.dtype in FLOATS else INT64, bool(dtype)
    elif not isinstance(dtype, np.dtype):  # phi widens only these two
        dtype = INT64 if ctx.dtype.name in ("bool", "int32") else ctx.dtype
    return reduce(replace(ctx, dtype=dtype), x, axis, keepdim)


def logsumexp(
    ctx: InferContext, x: TensorMeta, axis: Axes, keepdim: bool, reduce_all: bool
) -> Outputs:
    """phi takes `reduce_all` here, but goes by the axes alone."""
    return reduce(ctx, x, axis, keepdim)


def reduce_whole(ctx: InferContext, x: TensorMeta) -> Outputs:
    return [((), ctx.dtype)]


def arg_extreme(
    ctx: InferContext, x: TensorMeta, axis: int, keepdims: bool, flatten: bool, dtype: DType | None
) -> Outputs:
    axes = range(len(x.shape)) if flatten else [ctx.axis(axis, x.shape)]
    if x.shape and any(x.shape[one] == 0 for one in axes):
        raise ctx.misfit("select along an axis that has elements")
    return [(without_axes(x.shape, axes, keepdims), _index_dtype(ctx, dtype))]


def mode(ctx: InferContext, x: TensorMeta, axis: int, keepdim: bool) -> Outputs:
    return kthvalue(ctx, x, 1, axis, keepdim)


def topk(ctx: InferContext, x: TensorMeta, k: int, axis: int, *_: object) -> Outputs:
    axis = ctx.axis(axis, x.shape)
    length = x.shape[axis] if x.shape else 1
    if isinstance(k, float) or not 1 <= k <= length:
        raise ValueError(
            f"{ctx.op}: k={k} does not fit axis {axis} of shape {x.shape}; "
            f"use an integer in 1..{length}"
        )
    shape = tuple(k if i == axis else size for i, size in enumerate(x.shape))
    return [(shape, ctx.dtype), (shape, INT64)]


def along(ctx: InferContext, x: TensorMeta, axis: Axes) -> Outputs:
    """Like x, once the axes are known to be x's."""
    distinct_axes(ctx, x, axis)
    return [(x.shape, ctx.dtype)]


def roll(ctx: InferContext, x: TensorMeta, shifts: Shape, axis: Shape) -> Outputs:
    if len(shifts) != (len(axis) or 1):
        raise ValueError(
            f"{ctx.op}: shifts={shifts} does not fit axis={axis}; "
            "give one shift for each axis, or one shift and no axis"
        )
    return along(ctx, x, tuple({ctx.axis(one, x.shape) for one in axis}))  # one may repeat


def argsort(ctx: InferContext, x: TensorMeta, axis: int, *_: object) -> Outputs:
    return [*along(ctx, x, axis), (x.shape, INT64)]


def scan(ctx: InferContext, x: TensorMeta, axis: int, flatten: bool, *_: object) -> Outputs:
    return [((x.size,), ctx.dtype)] if flatten else along(ctx, x, axis)


def scan_with_indices(ctx: InferContext, x: TensorMeta, axis: int, dtype: DType | None) -> Outputs:
    return [*along(ctx, x, axis), (x.shape, _index_dtype(ctx, dtype))]


def index_select(ctx: InferContext, x: TensorMeta, index: TensorMeta, axis: int) -> Outputs:
    _index_dtype(ctx, index.dtype)
    axis = ctx.axis(axis, x.shape)
    if not x.shape or not index.shape or index.shape[1:] not in ((), (1,)):
        raise ctx.misfit("select from a tensor that has axes, with a vector of indices")
    return [((*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :]), ctx.dtype)]


def take_along_axis(ctx: InferContext, x: TensorMeta, index: TensorMeta, axis: int) -> Outputs:
    _index_dtype(ctx, index.dtype)
    ctx.axis(axis, x.shape)
    if not x.shape or len(index.shape) != len(x.shape):
        raise ctx.misfit("give both the same number of axes, one or more")
    return [(index.shape, x.dtype)]


def layer_norm(
    ctx: InferContext,
    x: TensorMeta,
    scale: TensorMeta | None,
    bias: TensorMeta | None,
    epsilon: float,
    begin_norm_axis: int,
) -> Outputs:
    if not 0 < begin_norm_axis < len(x.shape):
        raise IndexError(
            f"{ctx.op}: begin_norm_axis={begin_norm_axis} is out of range for shape {x.shape}; "
            "leave at least one axis on each side of it"
        )
    row = (math.prod(x.shape[begin_norm_axis:]),)
    if any(one and one.shape != row for one in (scale, bias)):
        raise ctx.misfit(f"give the scale and the bias the shape {row}")
    statistic = x.shape[:begin_norm_axis], compute_dtype(ctx.dtype)
    return [(x.shape, ctx.dtype), statistic, statistic]


def _index_dtype(ctx: InferContext, dtype: DType | None) -> DType:
    if dtype is not None and dtype.name not in ("int32", "int64"):
        raise TypeError(f"{ctx.op}: indices cannot have dtype {dtype}; use int32 or int64")
    return INT64 if dtype is None else dtype
