"""minphi: an op spec, a kernel registry, a dispatcher, and Numba kernels for CPU and GPU."""

from minphi import api, op_table, testing
from minphi.api import *  # noqa: F403
from minphi.core.backend import Backend, Memory
from minphi.core.devices import declare_backend, register_backend, release_memory, synchronize
from minphi.core.errors import DeviceError, FallbackWarning, KernelNotFoundError
from minphi.core.factory import KernelFactory
from minphi.core.keys import KernelKey, Layout
from minphi.core.listing import list_kernels
from minphi.dispatch.fallback import fallback
from minphi.eager.apply import call
from minphi.eager.tensor import Tensor, to_tensor
from minphi.extension import register_kernel, unregister_kernel

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "DeviceError",
    "FallbackWarning",
    "KernelFactory",
    "KernelKey",
    "KernelNotFoundError",
    "Layout",
    "Memory",
    "Tensor",
    "call",
    "fallback",
    "list_kernels",
    "register_backend",
    "register_kernel",
    "release_memory",
    "synchronize",
    "testing",
    "to_tensor",
    "unregister_kernel",
]
__all__ += api.__all__

declare_backend("CPU", "minphi.backends.cpu:CpuBackend")
declare_backend("GPU", "minphi.backends.cuda.install:open_gpu")
KernelFactory.load_table(op_table.OPS, op_table.KERNELS)
