"""A tensor seen as rows along some axes, each with its results in some smaller tensors."""

import math
from typing import NamedTuple

from minphi.core.meta import Axes, TensorMeta, chosen_axes, dense_strides
from minphi.kernels.plan.spaces import Dim, Space, count, merge


class Rows(NamedTuple):
    length: int
    step: int  # between a row's elements
    space: Space  # finds a row's start, then its first result in each of two smaller tensors
    total: int
    itemsizes: tuple[int, ...]
    steps: tuple[int, ...]  # between a row's results, in each of those


def plan_rows(
    axis: Axes, whole: TensorMeta, *others: TensorMeta | None, leading: bool = False
) -> Rows:
    """`whole` must have a `row_step`. If `leading`, a row's results lie along a first, new axis."""
    axes = chosen_axes(axis, len(whole.shape))
    kept = [i for i in range(len(whole.shape)) if i not in axes]
    columns, steps = [[whole.strides[i] for i in kept]], []
    for meta in others:
        strides = list(meta.strides if meta else [0] * (len(kept) + leading))
        step = strides.pop(0) if leading else 0
        if len(strides) > len(kept):  # it keeps the axes
            step, strides = step if leading else strides[axes[0]], [strides[i] for i in kept]
        columns.append(strides)
        steps.append(step)
    sizes = [whole.shape[i] for i in kept]
    dims = [Dim(*pair) for pair in zip(sizes, zip(*columns, strict=True), strict=True)]
    dims = sorted([dim for dim in dims if dim.size != 1], key=lambda dim: abs(dim.strides[0]))
    space, own = merge(dims) or (Dim(1, (0,) * len(columns)),), row_step(whole, axis)
    itemsizes = tuple([meta.dtype.itemsize if meta else 0 for meta in (whole, *others)])
    assert own is not None
    return Rows(row_length(whole.shape, axis), own, space, count(space), itemsizes, tuple(steps))


def row_length(shape: tuple[int, ...], axis: Axes) -> int:
    return math.prod([shape[i] for i in chosen_axes(axis, len(shape))])


def row_count(shape: tuple[int, ...], axis: Axes) -> int:
    axes = chosen_axes(axis, len(shape))
    return math.prod([size for i, size in enumerate(shape) if i not in axes])


def row_step(meta: TensorMeta, axis: Axes) -> int | None:
    """None if a row's elements, in C order, are not evenly spaced."""
    axes = chosen_axes(axis, len(meta.shape))[::-1]
    dims = merge([Dim(meta.shape[i], (meta.strides[i],)) for i in axes if meta.shape[i] != 1])
    return None if len(dims) > 1 and meta.size else dims[0].strides[0] if dims else 1


def in_memory_order(meta: TensorMeta, axis: Axes) -> TensorMeta:
    """The same rows, with each one's elements in another order."""
    axes, places = chosen_axes(axis, len(meta.shape)), list(range(len(meta.shape)))
    for place, own in zip(axes, sorted(axes, key=lambda i: -abs(meta.strides[i])), strict=True):
        places[place] = own
    shape, strides = (tuple([values[i] for i in places]) for values in meta[:2])
    return meta._replace(shape=shape, strides=strides)


def with_dense_rows(meta: TensorMeta, axis: Axes) -> TensorMeta:
    """For a copy."""
    axes = chosen_axes(axis, len(meta.shape))
    order = [*[i for i in range(len(meta.shape)) if i not in axes], *axes]
    strides = dense_strides(tuple([meta.shape[i] for i in order]))
    return meta._replace(strides=tuple([strides[order.index(i)] for i in range(len(order))]))
