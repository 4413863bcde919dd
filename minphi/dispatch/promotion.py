"""The dtype in which a call computes."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from minphi.core.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, FLOATS, DType
from minphi.core.meta import TensorMeta
from minphi.core.op import BUILT_IN, Op
from minphi.infermeta import traits

Operands = dict[str, TensorMeta]


class Promotion(NamedTuple):
    dtypes: tuple[DType, ...]  # the key's is the first that has a kernel, or else the last
    promoted: Operands  # the tensors that decide it
    integers: frozenset[str] = frozenset()  # the operands that keep their kind inside a formula


def promote(op: Op, tensors: Operands) -> Promotion:
    """Numbers yield to 0-d tensors, and those to tensors of higher rank."""
    deciding = traits(op).promoted
    promoted = {name: meta for name, meta in tensors.items() if name in deciding}
    if not any([meta.device for meta in promoted.values()]):  # numbers yield to the first tensor
        promoted |= [pair for pair in tensors.items() if pair[0] not in op.uncast_inputs][:1]
    if len(dtypes := {meta.dtype for meta in tensors.values()}) == 1 and dtypes <= {*FLOATS}:
        return Promotion((*dtypes,), promoted)

    floats = {name: meta for name, meta in promoted.items() if meta.dtype in FLOATS}
    whole = {name: meta for name, meta in tensors.items() if meta.dtype not in FLOATS}
    arrays = {name: meta for name, meta in whole.items() if not meta.is_number}
    code = op.code if arrays or not floats else None
    keeps_kinds, has_float_array = code and code.keeps_kinds, any(m.device for m in floats.values())
    # Beside floats alone, a Python int is a float.
    integers = frozenset(whole if keeps_kinds and arrays else ())
    if keeps_kinds and not has_float_array:
        is_narrow = arrays and all(meta.dtype.itemsize <= 2 for meta in arrays.values())
        exact = () if floats else _exact_dtypes(op, promoted)
        return Promotion((*exact, FLOAT32 if is_narrow else FLOAT64), promoted, integers)
    if not floats:
        return Promotion((_integer_dtype(op.name, promoted),), promoted)
    odd = [name for name in promoted if name in arrays]
    if odd and not (has_float_array and code and code.elementwise):
        raise _mismatch(op.name, promoted, odd[0], next(iter(floats)))
    return Promotion((reduce(_promote_pair, _strongest(floats).values()),), promoted, integers)


def _exact_dtypes(op: Op, operands: Operands) -> tuple[DType, ...]:
    """The integer key that may take a formula's call."""
    if all(DTYPES[kernel.key.dtype] in FLOATS for kernel in op.kernels):
        return ()
    if op.origin == BUILT_IN:  # which keeps a 0-d tensor's value too
        operands = {n: m._replace(shape=()) for n, m in operands.items()}
    return (_integer_dtype(op.name, operands),)


def _integer_dtype(op: str, operands: Operands) -> DType:
    deciding = _strongest(operands)
    if (dtype := reduce(_promote_pair, deciding.values())) in FLOATS:  # uint64 with a signed type
        signed, unsigned = (next(n for n in deciding if deciding[n].kind == k) for k in "iu")
        raise _mismatch(op, operands, unsigned, signed)
    return dtype


def _strongest(operands: Operands) -> dict[str, DType]:
    strongest = max(map(_strength, operands.values()))
    return {name: meta.dtype for name, meta in operands.items() if _strength(meta) == strongest}


def _strength(meta: TensorMeta) -> int:
    return 0 if meta.is_number else 2 if meta.shape else 1


def _promote_pair(a: DType, b: DType) -> DType:
    return FLOAT32 if {a, b} == {FLOAT16, BFLOAT16} else np.promote_types(a, b)


def _mismatch(op: str, operands: Operands, odd: str, other: str) -> TypeError:
    dtype = operands[other].dtype
    partner = "a Python float" if operands[other].is_number else dtype
    return TypeError(
        f"{op}: {odd} is {operands[odd].dtype} and {other} is {partner}, which do not promote; "
        f"convert one with minphi.cast({odd}, '{dtype}')"
    )
