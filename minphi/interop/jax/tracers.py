"""JAX's tracers, which have a shape and a dtype but no memory."""

import jax

from minphi.core.dtypes import as_dtype
from minphi.core.meta import HOST, TensorMeta, dense_meta, gpu_device
from minphi.core.op import Array
from minphi.dispatch.libraries import Imported
from minphi.eager.tensor import Tensor
from minphi.interop.foreign import ForeignLibrary


class _Tracers(ForeignLibrary):
    array_type = Tensor

    def describe(self, array: Array, where: str) -> TensorMeta:
        """Its device is not yet known. A call on a GPU finds the CPU's kernels too."""
        device = gpu_device(0) if jax.default_backend() == "gpu" else HOST
        return dense_meta(array.shape, as_dtype(array.dtype, where), device)

    def imported(self, array: Array, where: str) -> Imported:
        raise TypeError(
            f"{where} is a {type(array).__name__}, which has no values; "
            "under jax.jit, jax.grad and jax.vmap, call minphi.for_jax(op) in the op's place"
        )


TRACERS = _Tracers()
