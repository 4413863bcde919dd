"""A device with no kernels, for testing fallback without a GPU."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from minphi.backends.cpu import address_of, array_over
from minphi.core.backend import Backend, Memory
from minphi.core.meta import TensorMeta
from minphi.testing.harness import HostArray


class MockBackend(Backend):
    """Allocates and copies in host memory of its own. Kernels for it receive NumPy arrays."""

    def __init__(self, name: str = "MOCK") -> None:
        super().__init__(name)
        self.uploads = self.downloads = 0

    def allocate(self, nbytes: int) -> Memory:
        storage = np.full(max(nbytes, 1), 0xFF, np.uint8)  # NaN, so unwritten output shows
        return Memory(address_of(storage), storage)

    def copy_to_device(self, pointer: int, source: NDArray[np.uint8]) -> None:
        self.uploads += 1
        ctypes.memmove(pointer, address_of(source), source.nbytes)

    def copy_to_host(self, target: NDArray[np.uint8], pointer: int) -> None:
        self.downloads += 1
        ctypes.memmove(address_of(target), pointer, target.nbytes)

    def expose(self, buffer: Memory, meta: TensorMeta) -> HostArray:
        return array_over(buffer, meta)
