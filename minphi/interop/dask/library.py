"""Dask arrays, which stay lazy."""

import math

import dask.array as da
import numpy as np

from minphi.core.dtypes import as_dtype
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.core.op import Array, Run
from minphi.dispatch.arguments import Call, Target
from minphi.dispatch.instruments import range_checker
from minphi.dispatch.libraries import Imported, describe, is_foreign, library_of, metas_of
from minphi.dispatch.prepare import prepare
from minphi.eager.tensor import Tensor, to_tensor
from minphi.interop.dask.graph import lazy_results
from minphi.interop.foreign import ForeignLibrary


class _Dask(ForeignLibrary):
    array_type = Tensor  # of a call that must be computed at once

    def intercept(self, call: Call) -> Run | None:
        if call.targets:
            return None
        call = call._replace(operands=tuple(map(_lazy, call.operands, call.labels)))
        plan = prepare(call.op, metas_of(call), call.attributes, call.options)
        range_checker(plan)(call.operands)
        return lambda *_: call.op.result(lazy_results(call, plan))

    def check_target(self, array: Array, target: Target) -> None:
        raise target.error(TypeError, "is a Dask array, which is immutable", "compute it")

    def describe(self, array: Array, where: str) -> TensorMeta:
        if any(map(math.isnan, array.shape)):
            raise ValueError(
                f"{where} has the unknown shape {array.shape}; call its .compute_chunk_sizes()"
            )
        if isinstance(array._meta, np.ma.MaskedArray):
            raise TypeError(f"{where} is a masked array, whose mask would be lost; fill it first")
        device = describe(array._meta, where).device if is_foreign(array._meta) else HOST
        return dense_meta(tuple(map(int, array.shape)), as_dtype(array.dtype, where), device)

    def imported(self, array: Array, where: str) -> Imported:
        computed = array.compute()
        if (library := library_of(computed)).is_foreign:
            return library.imported(computed, where)
        tensor = to_tensor(library.plain(computed, where))
        tensor._buffer.flags.writeable = False  # a write would not reach the Dask array
        return Imported(tensor)

    def is_on_host(self, array: Array) -> bool:
        return not is_foreign(array._meta) or library_of(array._meta).is_on_host(array._meta)

    def records_ops(self, array: Array) -> bool:
        return True


def _lazy(operand: Array, where: str) -> Array:
    if isinstance(operand, da.Array):
        return operand
    library = library_of(operand)
    is_away = library.is_foreign and not library.is_on_host(operand)
    if is_away and hasattr(operand, "__array_function__"):
        return da.from_array(operand, asarray=False)
    plain = library.plain(operand, where)
    array = plain.numpy() if isinstance(plain, Tensor) else plain
    return da.from_array(array) if isinstance(array, np.ndarray) else array


DASK = _Dask()
