"""A tensor seen as rows along one axis, each with one element in some smaller tensors."""

from typing import NamedTuple

from minphi.core.meta import TensorMeta
from minphi.kernels.plan.spaces import Dim, Space, count, merge


class Rows(NamedTuple):
    length: int
    step: int  # between a row's elements
    space: Space  # finds a row's start, then its element in each of the smaller tensors
    total: int
    itemsizes: tuple[int, ...]


def plan_rows(axis: int, whole: TensorMeta | None, *per_row: TensorMeta | None) -> Rows:
    assert whole
    others = [meta for meta in per_row if meta]
    itemsizes = tuple(meta.dtype.itemsize for meta in (whole, *others))
    shape, strides = list(whole.shape or [1]), list(whole.strides or [1])
    length, step = shape.pop(axis), strides.pop(axis)
    columns = [strides]
    for meta in others:
        columns.append(list(meta.strides))
        if len(meta.shape) > len(shape):  # keepdim
            columns[-1].pop(axis)
    dims = [Dim(size, tuple(c[i] for c in columns)) for i, size in enumerate(shape) if size != 1]
    zeros = (0,) * len(columns)
    space = merge(sorted(dims, key=lambda dim: abs(dim.strides[0]))) or (Dim(1, zeros),)
    return Rows(length, step if length > 1 else 1, space, count(space), itemsizes)
