"""The dtype in which a call computes."""

from functools import reduce

import numpy as np

from minphi.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, DType
from minphi.core.meta import TensorMeta


def promote(op: str, operands: dict[str, TensorMeta]) -> DType:
    """Numbers yield to 0-d tensors, and those to tensors of higher rank."""
    if len(dtypes := {meta.dtype for meta in operands.values()}) == 1:
        return dtypes.pop()
    floats = {name: meta for name, meta in operands.items() if meta.dtype in FLOATS}
    integers = {name: meta for name, meta in operands.items() if name not in floats}
    integer_tensors = [name for name, meta in integers.items() if not meta.is_number]
    if floats and integer_tensors:
        raise _mismatch(op, operands, integer_tensors[0], next(iter(floats)))

    candidates = floats or integers
    strongest = max(map(_strength, candidates.values()))
    deciding = {name: m.dtype for name, m in candidates.items() if _strength(m) == strongest}
    dtype = reduce(_promote_pair, deciding.values())
    if not floats and dtype in FLOATS:  # uint64 with a signed type
        signed, unsigned = (next(n for n in deciding if deciding[n].kind == k) for k in "iu")
        raise _mismatch(op, operands, unsigned, signed)
    return dtype


def _strength(meta: TensorMeta) -> int:
    return 0 if meta.is_number else 2 if meta.shape else 1


def _promote_pair(a: DType, b: DType) -> DType:
    return FLOAT32 if {a, b} == {FLOAT16, BFLOAT16} else np.promote_types(a, b)


def _mismatch(op: str, operands: dict[str, TensorMeta], odd: str, other: str) -> TypeError:
    dtype = operands[other].dtype
    partner = "a Python float" if operands[other].is_number else dtype
    return TypeError(
        f"{op}: {odd} is {operands[odd].dtype} and {other} is {partner}, which do not promote; "
        f"convert one with minphi.cast({odd}, '{dtype}')"
    )
