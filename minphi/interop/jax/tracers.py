"""JAX's tracers, which have a shape and a dtype but no memory."""

import jax

from minphi.core.dtypes import as_dtype
from minphi.core.meta import HOST, TensorMeta, dense_meta, gpu_device
from minphi.core.op import Array, Arrays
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


def varying_with(operands: Arrays, values: Arrays) -> Arrays:
    """Under `shard_map`, marks the arrays as differing between devices wherever an operand does."""
    axes = frozenset[object]().union(*map(_varying, operands))

    def marked(value: Array) -> Array:
        missing = isinstance(value, jax.Array) and axes - _varying(value)
        return jax.lax.pcast(value, tuple(missing), to="varying") if missing else value

    return tuple(map(marked, values))


def _varying(value: Array) -> frozenset[object]:
    kind = jax.typeof(value) if isinstance(value, jax.core.Tracer) else None
    if manual := getattr(kind, "manual_axis_type", None):
        return frozenset(manual.varying)
    return frozenset(getattr(kind, "vma", ()))  # as older versions name it


TRACERS = _Tracers()
