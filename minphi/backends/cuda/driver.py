"""Checked calls into the CUDA driver."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from minphi.core.errors import DeviceError

__all__ = ["Context", "DriverFunction", "checked", "cu"]

DriverFunction = Callable[..., tuple[Any, ...]]  # gives a status, then its results


def checked(function: DriverFunction, *arguments: object) -> Any:
    """Calls a driver function, and returns its first result if it has one."""
    status, *results = function(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


class Context:
    """A device's primary context, which PyTorch, CuPy, JAX and Numba also use."""

    def __init__(self, index: int) -> None:
        try:
            checked(cu.cuInit, 0)
        except (RuntimeError, OSError) as error:
            reason = str(error).strip().splitlines()[0]
            raise DeviceError(
                f"the GPU is unusable: the NVIDIA driver did not start ({reason}); "
                "install the driver, check `nvidia-smi`, or use device='cpu'"
            ) from None
        count = checked(cu.cuDeviceGetCount)
        if index >= count:
            raise DeviceError(f"gpu:{index} does not exist; use gpu:0..gpu:{count - 1}")
        self.device = checked(cu.cuDeviceGet, index)
        self._handle = checked(cu.cuDevicePrimaryCtxRetain, self.device)
        # Owners of memory that work on any stream may still be using.
        self.retired: list[object] = []
        self.retired_bytes = 0
        self._settling = threading.RLock()

    def synchronize(self) -> None:
        with self._settling:
            finished, self.retired_bytes = len(self.retired), 0
            self.call(cu.cuCtxSynchronize)
            del self.retired[:finished]

    @contextmanager
    def current(self) -> Iterator[None]:
        """A thread that had no context keeps this one, so its next launch needs no switch."""
        previous = checked(cu.cuCtxGetCurrent)
        checked(cu.cuCtxSetCurrent, self._handle)
        try:
            yield
        finally:
            if int(previous):
                checked(cu.cuCtxSetCurrent, previous)

    def call(self, function: DriverFunction, *arguments: object) -> Any:
        with self.current():
            return checked(function, *arguments)

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute, attribute, self.device))
