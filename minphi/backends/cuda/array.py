"""A tensor as a plain GPU kernel receives it."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minphi.core.backend import Memory
from minphi.core.keys import Layout
from minphi.core.meta import TensorMeta, dense_meta


class DeviceArray:
    """`numba.cuda.jit` kernels and CuPy accept it."""

    def __init__(self, memory: Memory, meta: TensorMeta) -> None:
        self._memory, self._meta = memory, meta
        self._is_contiguous = meta.is_stored_as(Layout.NCHW)
        self.shape, self.dtype, self.size = meta.shape, meta.dtype, meta.size
        self.ndim, self.strides = len(meta.shape), meta.byte_strides()
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (memory.pointer if meta.size else 0, not memory.writeable),
            "shape": meta.shape,
            "strides": None if self._is_contiguous else self.strides,
            "typestr": meta.dtype.str,
            # Numba would stop the host on a named stream, and the kernel runs on ours anyway.
            "stream": None,
        }

    def reshape(self, *shape: Any) -> "DeviceArray":
        """A view, which only a C-contiguous tensor has."""
        if not self._is_contiguous:
            raise ValueError(
                f"a tensor with strides {self.strides} cannot be reshaped; "
                "register the kernel for ALL_LAYOUT"
            )
        sizes = np.broadcast_to(0, self.shape).reshape(*shape).shape
        return DeviceArray(self._memory, dense_meta(sizes, self.dtype, self._meta.device))

    def ravel(self) -> "DeviceArray":
        return self.reshape(self.size)

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        if np.dtype(dtype).itemsize != self.dtype.itemsize:
            raise ValueError(f"cannot view {self.dtype} as {dtype}; choose a dtype of its size")
        return DeviceArray(self._memory, self._meta._replace(dtype=np.dtype(dtype)))

    @cached_property
    def _numba_type_(self) -> object:
        """Left to infer it, numba-cuda 0.30 takes every eighth element for a contiguous array."""
        from numba.cuda import types

        element = getattr(types, self.dtype.name.replace("bool", "boolean"))
        return types.Array(element, self.ndim, "C" if self._is_contiguous else "A")
