"""The host. Its buffers are NumPy arrays."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.backends.pool import Pool
from minphi.core.backend import Backend, DeviceModel, Memory
from minphi.core.meta import TensorMeta, dense_strides
from minphi.core.settings import thread_count

# From here up, malloc returns fresh pages, and faulting them in costs more than the kernel.
_POOLED_BYTES = 128 << 10
_CACHE_LINE = 64

# NumPy's ABI puts an array's address right after the object header. Index this by id(array) // 8.
DATA_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_uint64))


def address_of(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, which itself would take as long as a small op."""
    address: int = DATA_FIELDS[id(array) >> 3]
    return address


def advise_huge_pages(address: int, nbytes: int) -> None:
    """As NumPy does for its own arrays. Filling fresh small pages takes longer than most ops."""
    if advice := getattr(mmap, "MADV_HUGEPAGE", None):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.pythonapi.madvise(start, length, advice)


class _Exporter:
    def __init__(self, memory: Memory, meta: TensorMeta) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.pointer, not memory.writeable),
            "shape": meta.shape,
            "strides": meta.byte_strides(),
            "typestr": f"<u{meta.dtype.itemsize}",  # the protocol cannot name bfloat16
        }


def array_over(memory: Memory, meta: TensorMeta) -> NDArray[Any]:
    """An array at `memory`'s address, which keeps `memory` alive."""
    if not memory.pointer:  # as another library's empty tensor has
        return np.empty(meta.shape, meta.dtype)
    return np.asarray(_Exporter(memory, meta)).view(meta.dtype)


@cache  # one for each of the pool's size classes
def _window_type(size: int) -> Any:
    return ctypes.c_char * size


class CpuBackend(Backend):
    def __init__(self) -> None:
        super().__init__("CPU")
        self._storage: dict[int, NDArray[np.uint8]] = {}
        # Coarse size classes cost nothing here: pages that are never touched are not resident.
        self.pool = Pool(self._acquire, self._storage.pop, precision=4)

    def allocate(self, nbytes: int) -> Memory:
        return self.pool.take(self.pool.size_class(nbytes))

    def copy_to_device(self, pointer: int, source: NDArray[np.uint8]) -> None:
        ctypes.memmove(pointer, address_of(source), source.nbytes)

    def copy_to_host(self, target: NDArray[np.uint8], pointer: int) -> None:
        ctypes.memmove(address_of(target), pointer, target.nbytes)

    def allocator(self, meta: TensorMeta) -> Callable[[], NDArray[Any]]:
        nbytes = meta.nbytes
        shape, dtype = meta.shape, meta.dtype
        if nbytes < _POOLED_BYTES and meta.strides == dense_strides(shape):
            return partial(np.empty, shape, dtype)
        strides = meta.byte_strides() if nbytes else None
        if nbytes < _POOLED_BYTES:
            return partial[Any](np.ndarray, shape, dtype, None, 0, strides)
        take, size = self.pool.take, self.pool.size_class(nbytes)
        window_at = _window_type(min(size, sys.maxsize)).from_address

        def allocate() -> NDArray[Any]:
            block = take(size)
            window = window_at(block.pointer)
            window.block = block  # back to the pool once the array and all its views are gone
            return np.ndarray(shape, dtype, window, 0, strides)

        return allocate

    def address(self, buffer: NDArray[Any]) -> int:
        return address_of(buffer)

    def release_memory(self) -> None:
        self.pool.trim()

    def describe(self) -> str:
        cpuinfo = Path("/proc/cpuinfo")
        for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
        return platform.processor() or platform.machine()

    def device_model(self) -> DeviceModel:
        return DeviceModel(self.describe(), thread_count())

    def _acquire(self, size: int) -> int:
        for _attempt in range(2):
            try:
                storage = np.empty(min(size + _CACHE_LINE, sys.maxsize), np.uint8)
            except MemoryError:
                self.pool.trim()
            else:
                pointer = -(-address_of(storage) // _CACHE_LINE) * _CACHE_LINE
                self._storage[pointer] = storage
                return pointer
        raise MemoryError(f"cannot allocate {size:,} bytes on cpu")
