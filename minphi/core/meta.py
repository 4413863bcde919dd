"""What is known of a tensor without its data."""

import math
import operator
from typing import Any, NamedTuple, TypeAlias

from minphi.core.dtypes import DType
from minphi.core.keys import Layout

Shape: TypeAlias = tuple[int, ...]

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
        wanted = dense_strides(self.shape, layout)
        return self.size == 0 or all(
            size == 1 or have == want
            for size, have, want in zip(self.shape, self.strides, wanted, strict=True)
        )

    def byte_span(self) -> tuple[int, int]:
        """The lowest byte and one past the highest, relative to the first element's address."""
        if self.size == 0:
            return 0, 0
        reach = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + 1
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    def byte_strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)


def dense_strides(shape: Shape, layout: Layout = Layout.NCHW) -> Shape:
    channels_last = layout == Layout.NHWC and len(shape) == 4
    strides, step = [0] * len(shape), 1
    for axis in (1, 3, 2, 0) if channels_last else reversed(range(len(shape))):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def dense_meta(shape: Shape, dtype: DType, device: str, layout: Layout = Layout.NCHW) -> TensorMeta:
    return TensorMeta(shape, dense_strides(shape, layout), dtype, device)


def number_meta(dtype: DType) -> TensorMeta:
    return TensorMeta((), (), dtype, BY_VALUE)


def gpu_device(index: int) -> str:
    return f"gpu:{index}" if index else "gpu"


def device_index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def as_size(value: Any) -> Any:
    """An integer. One that `torch.compile` is tracing stays symbolic, and so serves any shape."""
    return value if type(value).__name__ == "SymInt" else operator.index(value)
