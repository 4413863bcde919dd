"""Whether the GPU's Python packages are present, and getting them to work together."""

import importlib.util
from typing import TYPE_CHECKING, cast

import numpy as np

from minphi.core.backend import Backend
from minphi.core.devices import get_backend
from minphi.core.errors import DeviceError

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend

INSTALL_HINT = "install minphi with its cuda13 extra (cuda12 for drivers before 580)"


def open_gpu() -> Backend:
    for package, module in (("numba-cuda", "numba_cuda"), ("cuda-bindings", "cuda.bindings")):
        try:
            found = importlib.util.find_spec(module)
        except ImportError:
            found = None
        if found is None:
            raise DeviceError(f"the GPU is unusable: {package} is missing; {INSTALL_HINT}")
    from minphi.backends.cuda.backend import CudaBackend

    restore_row_stack()
    return CudaBackend(0)


def gpu_backend(device: str) -> "CudaBackend":
    return cast("CudaBackend", get_backend(device))


def restore_row_stack() -> None:
    """numba-cuda 0.30 compiles nothing without this name, which NumPy 2.5 removed."""
    vars(np).setdefault("row_stack", np.vstack)
