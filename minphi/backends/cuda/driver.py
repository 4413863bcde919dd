"""Checked calls into the CUDA driver."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from minphi.core.backend import UnfitDeviceError
from minphi.core.errors import DeviceError

__all__ = ["Context", "DriverFunction", "checked", "cu", "ordinal_of", "start_driver"]

DriverFunction = Callable[..., tuple[Any, ...]]  # gives a status, then its results


def checked(function: DriverFunction, *arguments: object) -> Any:
    """Calls a driver function, and returns its first result if it has one."""
    results = function(*arguments)
    if status := results[0]:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory")
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[1] if len(results) > 1 else None


def start_driver() -> None:
    try:
        checked(cu.cuInit, 0)
    except (RuntimeError, OSError) as error:
        reason = str(error).strip().splitlines()[0]
        raise DeviceError(
            f"the GPU is unusable: the NVIDIA driver did not start ({reason}); "
            "install the driver, check `nvidia-smi`, or use device='cpu'"
        ) from None


def ordinal_of(pointer: int) -> int:
    """The number of the GPU that an address is on; negative if it is on none."""
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(checked(cu.cuPointerGetAttributes, 1, [ordinal], pointer)[0])


class Context:
    """A device's primary context, which PyTorch, CuPy, JAX and Numba also use."""

    def __init__(self, index: int) -> None:
        """Until `retain`, this takes none of the device's memory and only gives attributes."""
        start_driver()
        count = checked(cu.cuDeviceGetCount)
        if index >= count:
            raise DeviceError(f"gpu:{index} does not exist; use gpu:0..gpu:{count - 1}")
        self._index, self.device = index, checked(cu.cuDeviceGet, index)
        # Owners of memory that work on any stream may still be using. Each comes first to
        # `dropped`, with its size.
        self.dropped: list[tuple[object, int]] = []
        self.retired: list[object] = []
        self.retired_bytes = 0
        self._settling = threading.RLock()

    def retain(self) -> None:
        try:
            self._handle = checked(cu.cuDevicePrimaryCtxRetain, self.device)
        except (DeviceError, MemoryError) as error:
            raise UnfitDeviceError(
                f"gpu:{self._index} is unusable: {error}; free it, or use device='auto'"
            ) from None
        self._address = int(self._handle)

    def retire_dropped(self) -> None:
        while self.dropped:
            try:
                owner, nbytes = self.dropped.pop()
            except IndexError:  # another thread was quicker
                return
            self.retired.append(owner)
            self.retired_bytes += nbytes

    def synchronize(self) -> None:
        with self._settling:
            self.retire_dropped()
            finished, self.retired_bytes = len(self.retired), 0
            self.call(cu.cuCtxSynchronize)
            del self.retired[:finished]

    def is_current(self) -> bool:
        status, current = cu.cuCtxGetCurrent()
        return not status and int(current) == self._address

    @contextmanager
    def current(self) -> Iterator[None]:
        """A thread that had no context keeps GPU 0's, so that its next launch needs no switch.

        Keeping any other would change the current device of every CUDA library.
        """
        previous = checked(cu.cuCtxGetCurrent)
        try:
            checked(cu.cuCtxSetCurrent, self._handle)
            yield
        finally:
            if int(previous) or self._index:
                checked(cu.cuCtxSetCurrent, previous)

    def call(self, function: DriverFunction, *arguments: object) -> Any:
        if self.is_current():
            return checked(function, *arguments)
        with self.current():
            return checked(function, *arguments)

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute, attribute, self.device))
