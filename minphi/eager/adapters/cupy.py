"""CuPy arrays, on CuPy's current stream and memory pool."""

from typing import Any

import cupy

from minphi.core.backend import Memory
from minphi.core.dtypes import as_dtype
from minphi.core.meta import TensorMeta, device_index, gpu_device
from minphi.eager.adapters.in_memory import InMemoryAdapter
from minphi.eager.apply import apply_as_tensors
from minphi.eager.producers import Loan, strided_as
from minphi.eager.tensor import Tensor
from minphi.eager.tracing import Arguments


class _CuPy(InMemoryAdapter):
    def apply(self, call: Arguments) -> Any:
        return apply_as_tensors(call) if call.inplace else self.compute(call)

    def describe(self, array: Any, where: str) -> TensorMeta:
        meta = TensorMeta(
            array.shape, (), as_dtype(array.dtype, where), gpu_device(array.device.id)
        )
        return strided_as(meta, array.data.ptr, array.strides, where)

    def borrow(self, array: Any, where: str) -> Loan:
        meta = self.describe(array, where)
        return Loan(Tensor(meta, self.buffer(array, meta)), self.stream(meta.device))

    def is_on_host(self, array: Any) -> bool:
        return False

    def buffer(self, array: Any, meta: TensorMeta) -> Memory:
        return Memory(array.data.ptr, array)

    def empty(self, meta: TensorMeta) -> Any:
        return self._array(meta, self.allocate(meta.device, meta.nbytes).owner)

    def wrap(self, tensor: Tensor) -> Any:
        meta, memory = tensor._meta, tensor._buffer
        (low, high), index = meta.byte_span(), device_index(meta.device)
        block = cupy.cuda.UnownedMemory(memory.pointer + low, high - low, memory, index)
        return self._array(meta, cupy.cuda.MemoryPointer(block, -low))

    def stream(self, device: str) -> int:
        return int(cupy.cuda.get_current_stream(device_index(device)).ptr)

    def allocate(self, device: str, nbytes: int) -> Memory:
        with cupy.cuda.Device(device_index(device)):
            block = cupy.cuda.alloc(nbytes)
        return Memory(block.ptr, block)

    def _array(self, meta: TensorMeta, block: Any) -> Any:
        return cupy.ndarray(meta.shape, meta.dtype, block, meta.byte_strides())


adapter = _CuPy()
