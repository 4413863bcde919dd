"""Dask arrays, which stay lazy."""

import math
from typing import Any

import dask.array as da
import numpy as np

from minphi.core.dtypes import as_dtype
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.dispatch.prepare import prepare
from minphi.eager.adapters.dask_graph import lazy_results
from minphi.eager.apply import apply_as_tensors
from minphi.eager.foreign import Adapter, adapter_of, borrow, is_foreign, is_on_host
from minphi.eager.instruments import range_checker
from minphi.eager.operands import describe, metas_of, plain_operand
from minphi.eager.producers import Loan
from minphi.eager.tensor import Tensor, to_tensor
from minphi.eager.tracing import Arguments


class _Dask(Adapter):
    def apply(self, call: Arguments) -> Any:
        op = call.op
        if call.inplace:
            if isinstance(call.target, da.Array):
                raise TypeError(
                    f"{op.name}_: {op.inplace} is a Dask array, which is immutable; use {op.name}"
                )
            return apply_as_tensors(call)
        operands = tuple(map(_lazy, call.operands, op.labels))
        plan = prepare(op, metas_of(op, operands), call.attributes, call.wanted)
        range_checker(plan)(operands)
        results = lazy_results(plan, operands, call.wanted)
        return results[0] if len(results) == 1 else tuple(results)

    def describe(self, array: Any, where: str) -> TensorMeta:
        if any(map(math.isnan, array.shape)):
            raise ValueError(
                f"{where} has the unknown shape {array.shape}; call its .compute_chunk_sizes()"
            )
        if isinstance(array._meta, np.ma.MaskedArray):
            raise TypeError(f"{where} is a masked array, whose mask would be lost; fill it first")
        device = describe(array._meta, where).device if adapter_of(array._meta) else HOST
        return dense_meta(tuple(map(int, array.shape)), as_dtype(array.dtype, where), device)

    def borrow(self, array: Any, where: str) -> Loan:
        computed = array.compute()
        if is_foreign(computed):
            return borrow(computed, where)
        tensor = to_tensor(plain_operand(computed, where))
        tensor._buffer.flags.writeable = False  # a write would not reach the Dask array
        return Loan(tensor)

    def is_on_host(self, array: Any) -> bool:
        return not is_foreign(array._meta) or is_on_host(array._meta)

    def records_ops(self, array: Any) -> bool:
        return True


def _lazy(operand: Any, where: str) -> Any:
    if isinstance(operand, da.Array):
        return operand
    if is_foreign(operand) and not is_on_host(operand) and hasattr(operand, "__array_function__"):
        return da.from_array(operand, asarray=False)
    plain = plain_operand(operand, where)
    array = plain.numpy() if isinstance(plain, Tensor) else plain
    return da.from_array(array) if isinstance(array, np.ndarray) else array


adapter = _Dask()
