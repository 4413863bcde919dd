"""Rules for products and rearrangements of matrices."""

from dataclasses import replace

from minphi.core.meta import Shape, TensorMeta
from minphi.infermeta.context import InferContext, Outputs


def matmul(
    ctx: InferContext,
    x: TensorMeta,
    y: TensorMeta,
    transpose_x: bool = False,
    transpose_y: bool = False,
) -> Outputs:
    # A vector has no rows or columns of its own, and transposing it changes nothing.
    left, right = (
        x.shape[-2:][:: -1 if transpose_x else 1],
        y.shape[-2:][:: -1 if transpose_y else 1],
    )
    if not left or not right or left[-1] != right[0]:
        raise ctx.misfit("give the first as many columns as the second has rows")
    batches = {f"the batch of {n}": m._replace(shape=m.shape[:-2]) for n, m in (("x", x), ("y", y))}
    batch = replace(ctx, tensors=batches).broadcast(batches)
    return [(batch + left[:-1] + right[1:], ctx.dtype)]


def bmm(ctx: InferContext, x: TensorMeta, y: TensorMeta) -> Outputs:
    if not len(x.shape) == len(y.shape) == 3 or x.shape[0] != y.shape[0]:
        raise ctx.misfit("pass two stacks of equally many matrices")
    return matmul(ctx, x, y)


def bmm_grad(ctx: InferContext, x: TensorMeta, y: TensorMeta, out_grad: TensorMeta) -> Outputs:
    return [ctx.gradient_of(x), ctx.gradient_of(y)]


def mv(ctx: InferContext, x: TensorMeta, vec: TensorMeta) -> Outputs:
    if (len(x.shape), len(vec.shape)) != (2, 1):
        raise ctx.misfit("pass a matrix and a vector")
    return matmul(ctx, x, vec)


def dot(ctx: InferContext, x: TensorMeta, y: TensorMeta) -> Outputs:
    if x.shape != y.shape or len(x.shape) not in (1, 2):
        raise ctx.misfit("pass two vectors, or two matrices, of one shape")
    return [(x.shape[:-1], ctx.dtype)]


def triangle(ctx: InferContext, x: TensorMeta, diagonal: int) -> Outputs:
    if len(x.shape) < 2:
        raise ctx.misfit("pass a matrix, or a stack of them")
    return [(x.shape, ctx.dtype)]


def trace(ctx: InferContext, x: TensorMeta, offset: int, axis1: int, axis2: int) -> Outputs:
    axes = {ctx.axis(axis1, x.shape), ctx.axis(axis2, x.shape)}
    if len(axes) < 2:
        raise ValueError(f"{ctx.op}: {axis1} and {axis2} are one axis of {x.shape}; name two")
    return [(tuple(size for i, size in enumerate(x.shape) if i not in axes), ctx.dtype)]


def transpose(ctx: InferContext, x: TensorMeta, perm: Shape) -> Outputs:
    return [(tuple(x.shape[axis] for axis in _permutation(ctx, x, perm)), ctx.dtype)]


def transpose_grad(ctx: InferContext, out_grad: TensorMeta, perm: Shape) -> Outputs:
    axes = _permutation(ctx, out_grad, perm)
    return transpose(ctx, out_grad, tuple(map(axes.index, range(len(axes)))))


def _permutation(ctx: InferContext, x: TensorMeta, perm: Shape) -> list[int]:
    axes = [ctx.axis(axis, x.shape) for axis in perm]
    if sorted(axes) != list(range(len(x.shape))):
        raise ValueError(f"{ctx.op}: perm={perm} does not fit {x.shape}; name each axis once")
    return axes
