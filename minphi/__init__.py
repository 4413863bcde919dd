"""minphi: an op spec, a kernel registry, a dispatcher, and Numba kernels for CPU and GPU."""

from minphi import api, op_table, row, testing
from minphi.api import *  # noqa: F403
from minphi.autodiff.transforms import grad, jvp, value_and_grad, vjp
from minphi.codegen.errors import SpecError
from minphi.core.backend import Backend, Memory
from minphi.core.devices import declare_backend, register_backend, release_memory, synchronize
from minphi.core.errors import DeviceError, FallbackWarning, KernelNotFoundError
from minphi.core.factory import KernelFactory
from minphi.core.kernel import kernels_of
from minphi.core.keys import KernelKey, Layout
from minphi.core.listing import list_kernels
from minphi.core.tuned import load_tuning, save_tuning
from minphi.dispatch.fallback import fallback
from minphi.dispatch.libraries import ANY_PRODUCER, LIBRARY_PATHS
from minphi.dispatch.numerics import check_numerics
from minphi.eager.by_name import call
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import Tensor, to_tensor
from minphi.extension.formula_kernels import register_formula
from minphi.extension.formulas import elementwise, rowwise
from minphi.extension.kernels import register_kernel, unregister_kernel
from minphi.extension.rules import register_infer_meta
from minphi.extension.specs import load_ops
from minphi.inspection.explain import explain
from minphi.inspection.profile import profile
from minphi.interop.jax import for_jax
from minphi.interop.torch import register_operator
from minphi.lists.foreach import foreach
from minphi.static.build import build
from minphi.tuning.prefer import prefer
from minphi.tuning.tune import tune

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
    "SpecError",
    "Tensor",
    "TensorSpec",
    "build",
    "call",
    "check_numerics",
    "elementwise",
    "explain",
    "fallback",
    "for_jax",
    "foreach",
    "grad",
    "jvp",
    "list_kernels",
    "load_ops",
    "load_tuning",
    "prefer",
    "profile",
    "register_backend",
    "register_formula",
    "register_infer_meta",
    "register_kernel",
    "release_memory",
    "row",
    "rowwise",
    "save_tuning",
    "synchronize",
    "testing",
    "to_tensor",
    "tune",
    "unregister_kernel",
    "value_and_grad",
    "vjp",
]
__all__ += api.__all__

declare_backend("CPU", "minphi.backends.cpu:CpuBackend")
declare_backend("GPU", "minphi.backends.cuda.install:open_gpu")
LIBRARY_PATHS["numpy", "ndarray"] = "minphi.dispatch.host_arrays:BUFFERS"
LIBRARY_PATHS["minphi", "Tensor"] = "minphi.eager.tensor:TENSORS"
LIBRARY_PATHS["minphi", "Traced"] = "minphi.eager.traced:TRACED"
LIBRARY_PATHS["torch", "Tensor"] = "minphi.interop.torch.library:TORCH"
LIBRARY_PATHS["torch", "DTensor"] = "minphi.interop.torch.dtensor:DTENSORS"
LIBRARY_PATHS["jax", "Tracer"] = "minphi.interop.jax.tracers:TRACERS"
LIBRARY_PATHS["cupy", "ndarray"] = "minphi.interop.cupy:CUPY"
LIBRARY_PATHS["dask", "Array"] = "minphi.interop.dask.library:DASK"
LIBRARY_PATHS[ANY_PRODUCER] = "minphi.interop.producers:PRODUCERS"
KernelFactory.define_built_in(op_table.OPS, kernels_of(op_table.KERNELS))
register_operator()
