"""Whether the GPU's Python packages are present, and getting them to work together."""

import importlib.util
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, cast

import numpy as np

from minphi.core.backend import Backend
from minphi.core.devices import first_usable_gpu, get_backend
from minphi.core.errors import DeviceError
from minphi.core.meta import gpu_device

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend

INSTALL_HINT = "install minphi with its cuda13 extra (cuda12 for drivers before 580)"


def check_installed() -> None:
    for package, module in (("numba-cuda", "numba_cuda"), ("cuda-bindings", "cuda.bindings")):
        try:
            found = importlib.util.find_spec(module)
        except ImportError:
            found = None
        if found is None:
            raise DeviceError(f"the GPU is unusable: {package} is missing; {INSTALL_HINT}")


@cache
def _driver() -> ModuleType:
    check_installed()
    from minphi.backends.cuda import driver

    return driver


def open_gpu(index: int = 0) -> Backend:
    _driver()
    from minphi.backends.cuda.backend import CudaBackend

    restore_row_stack()
    return CudaBackend(index)


def gpu_backend(device: str) -> "CudaBackend":
    return cast("CudaBackend", get_backend(device))


def gpu_holding(pointer: int | None) -> "CudaBackend":
    """The GPU that an address is on, found without opening another. Any, if it is on none."""
    driver = _driver()
    driver.start_driver()
    try:
        index = driver.ordinal_of(pointer) if pointer else -1
    except DeviceError:  # the driver may insist on some context
        with gpu_backend(first_usable_gpu()).context.current():
            index = driver.ordinal_of(pointer)
    return gpu_backend(gpu_device(index) if index >= 0 else first_usable_gpu())


def restore_row_stack() -> None:
    """numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 removed."""
    vars(np).setdefault("row_stack", np.vstack)
