"""Rules for topk, the medians and the quantiles."""

from minphi.core.dtypes import INT64
from minphi.core.meta import Axes, TensorMeta
from minphi.core.quantiles import METHODS, quantile_dtype
from minphi.infermeta.axes import distinct_axes, without_axes
from minphi.infermeta.context import InferContext, Outputs


def topk(ctx: InferContext, x: TensorMeta, k: int, axis: int) -> Outputs:
    axis = ctx.axis(axis, x.shape)
    least, length = (0, x.shape[axis]) if x.shape else (1, 1)
    if not least <= k <= length:
        raise ValueError(
            f"{ctx.op}: k={k} is out of range for axis {axis} of shape {x.shape}; "
            f"use {least}..{length}"
        )
    shape = tuple([k if i == axis else size for i, size in enumerate(x.shape)])
    return [(shape, ctx.dtype), (shape, INT64)]


def median(ctx: InferContext, x: TensorMeta, axis: Axes, keepdim: bool) -> Outputs:
    axes = range(len(x.shape)) if axis is None else distinct_axes(ctx, x, axis)
    return [(without_axes(x.shape, axes, keepdim), quantile_dtype(ctx.dtype))]


def quantile(
    ctx: InferContext,
    x: TensorMeta,
    q: float | tuple[float, ...],
    axis: Axes,
    keepdim: bool,
    method: str,
) -> Outputs:
    for one in q if isinstance(q, tuple) else (q,):
        if not 0 <= one <= 1:
            raise ValueError(f"{ctx.op}: q={one} is out of range; use a fraction from 0 to 1")
    if method not in METHODS:
        raise ValueError(f"{ctx.op}: method={method!r} is unknown; use one of {', '.join(METHODS)}")
    first = (len(q),) if isinstance(q, tuple) else ()
    return [one and ((*first, *one[0]), one[1]) for one in median(ctx, x, axis, keepdim)]
