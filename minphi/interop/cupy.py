"""CuPy arrays, on CuPy's current stream and memory pool."""

from collections.abc import Callable, Hashable

import cupy

from minphi.core.dtypes import as_dtype
from minphi.core.meta import TensorMeta, device_index, gpu_device
from minphi.core.op import Array
from minphi.eager.tensor import Tensor
from minphi.interop.foreign import ForeignLibrary, strided_as


def _key(array: Array) -> Hashable:
    data = array.data
    return array.shape, array.strides, array.dtype, data.device_id, data.ptr % array.itemsize


class _CuPy(ForeignLibrary):
    array_type = cupy.ndarray
    keys = {cupy.ndarray: _key}  # noqa: RUF012

    def describe(self, array: Array, where: str) -> TensorMeta:
        dtype, device = as_dtype(array.dtype, where), gpu_device(array.device.id)
        meta = TensorMeta(array.shape, (), dtype, device)
        return strided_as(meta, array.data.ptr, array.strides, where)

    def address(self, meta: TensorMeta) -> str:
        return "{}.data.ptr"

    def allocator(self, meta: TensorMeta) -> Callable[[], Array]:
        index, nbytes, strides = device_index(meta.device), meta.nbytes, meta.byte_strides()

        def allocate() -> Array:
            with cupy.cuda.Device(index):
                return cupy.ndarray(meta.shape, meta.dtype, cupy.cuda.alloc(nbytes), strides)

        return allocate

    def stream(self, device: str) -> Callable[[], int]:
        index = device_index(device)
        return lambda: cupy.cuda.get_current_stream(index).ptr

    def wrap(self, tensor: Tensor) -> Array:
        meta, memory = tensor._meta, tensor._buffer
        (low, high), index = meta.byte_span(), device_index(meta.device)
        block = cupy.cuda.UnownedMemory(memory.pointer + low, high - low, memory, index)
        pointer = cupy.cuda.MemoryPointer(block, -low)
        return cupy.ndarray(meta.shape, meta.dtype, pointer, meta.byte_strides())


CUPY = _CuPy()
