"""What is known of a tensor without its data."""

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from minphi.core.dtypes import FLOAT64, INT64, DType
from minphi.core.keys import Layout

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | tuple[int, ...] | None

HOST = "cpu"
# The device of a Python number, which has no memory and is passed by value.
BY_VALUE = ""


class TensorMeta(NamedTuple):
    shape: Shape
    strides: Shape  # in elements
    dtype: DType
    device: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The bytes from the lowest element to the highest, gaps included."""
        low, high = self.byte_span()
        return high - low

    @property
    def is_number(self) -> bool:
        return self.device == BY_VALUE

    @property
    def layout(self) -> Layout:
        if self.is_stored_as(Layout.NCHW):
            return Layout.NCHW
        return Layout.NHWC if self.is_stored_as(Layout.NHWC) else Layout.STRIDED

    def __str__(self) -> str:
        return "a number" if self.is_number else f"{self.dtype}{list(self.shape)}"

    def is_stored_as(self, layout: Layout) -> bool:
        """Strides of length-1 axes do not count. Below or above rank 4, NHWC means C order."""
        shape, strides, step = self.shape, self.strides, 1
        for axis in _inner_first(len(shape), layout):
            if shape[axis] != 1 and strides[axis] != step:
                return 0 in shape
            step *= shape[axis]
        return True

    def byte_span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, relative to the first element's address."""
        low, high = 0, 1
        for size, step in zip(self.shape, self.strides, strict=True):
            if size == 0:
                return 0, 0
            if step < 0:
                low += (size - 1) * step
            else:
                high += (size - 1) * step
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def byte_strides(self) -> Shape:
        return tuple([stride * self.dtype.itemsize for stride in self.strides])


def _inner_first(rank: int, layout: Layout) -> Iterable[int]:
    return (1, 3, 2, 0) if rank == 4 and layout == Layout.NHWC else range(rank - 1, -1, -1)


def _packed(shape: Shape, inner_first: Iterable[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in inner_first:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def dense_strides(shape: Shape, layout: Layout = Layout.NCHW) -> Shape:
    return _packed(shape, _inner_first(len(shape), layout))


def strides_like(shape: Shape, model: TensorMeta) -> Shape:
    """Dense, with the axes in the order of `model`'s. Those it does not step along stay put."""
    shared = range(-1, -min(len(shape), len(model.shape)) - 1, -1)
    moving = [axis for axis in shared if model.shape[axis] != 1 and model.strides[axis] != 0]
    by_stride = iter(sorted(moving, key=lambda axis: abs(model.strides[axis])))
    axes = range(-1, -len(shape) - 1, -1)
    return _packed(shape, [next(by_stride) if axis in moving else axis for axis in axes])


def dense_meta(shape: Shape, dtype: DType, device: str, layout: Layout = Layout.NCHW) -> TensorMeta:
    return TensorMeta(shape, dense_strides(shape, layout), dtype, device)


def chosen_axes(axis: Axes, rank: int) -> Shape:
    """In ascending order, from valid ones. None is all, and a 0-d tensor has none."""
    if axis is None or not rank:
        return tuple(range(rank))
    return tuple(sorted([one % rank for one in (axis if isinstance(axis, tuple) else (axis,))]))


def number_meta(dtype: DType) -> TensorMeta:
    return TensorMeta((), (), dtype, BY_VALUE)


NUMBERS: dict[type, TensorMeta] = {float: number_meta(FLOAT64), int: number_meta(INT64)}


def gpu_device(index: int) -> str:
    return f"gpu:{index}" if index else "gpu"


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def as_size(value: Any) -> int:
    """An integer. One that `torch.compile` is tracing stays symbolic, and so serves any shape."""
    size: int = value if type(value).__name__ == "SymInt" else operator.index(value)
    return size
