"""The device "shm". It has one kernel of its own, and runs every other op by CPU fallback."""

import ctypes
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

import minphi as mp


class SharedMemoryBackend(mp.Backend):
    def __init__(self) -> None:
        super().__init__("SHM")

    def allocate(self, nbytes: int) -> mp.Memory:
        try:
            pages = np.frombuffer(mmap.mmap(-1, max(nbytes, 1)), np.uint8)
        except OSError as error:
            raise MemoryError(f"cannot map {nbytes:,} bytes") from error
        return mp.Memory(pages.ctypes.data, owner=pages)

    def copy_to_device(self, pointer: int, source: NDArray[np.uint8]) -> None:
        ctypes.memmove(pointer, source.ctypes.data, source.nbytes)

    def copy_to_host(self, target: NDArray[np.uint8], pointer: int) -> None:
        ctypes.memmove(target.ctypes.data, pointer, target.nbytes)

    def expose(self, buffer: mp.Memory, meta: Any) -> NDArray[Any]:
        pages: Any = buffer.owner
        return np.ndarray(meta.shape, meta.dtype, pages, 0, meta.byte_strides())


@mp.register_kernel("add", backend="SHM", dtypes=["float32", "float64"])
def add(ctx: Any, x: NDArray[Any], y: NDArray[Any], out: NDArray[Any]) -> None:
    np.add(x, y, out=out)
