"""The dtype in which a call computes."""

from functools import lru_cache, reduce

import numpy as np

from minphi.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, DType
from minphi.core.meta import TensorMeta

_Operand = tuple[str, DType, int]  # name, dtype and strength


def promote(op: str, operands: dict[str, TensorMeta]) -> DType:
    """Numbers yield to 0-d tensors, and those to tensors of higher rank."""
    return _promote(op, tuple([(name, m.dtype, _strength(m)) for name, m in operands.items()]))


@lru_cache(maxsize=1024)
def _promote(op: str, operands: tuple[_Operand, ...]) -> DType:
    floats = [one for one in operands if one[1] in FLOATS]
    integers = [one for one in operands if one not in floats]
    if floats and (tensors := [one for one in integers if one[2]]):
        raise _mismatch(op, tensors[0], floats[0])

    strongest = max(strength for *_, strength in floats or integers)
    deciding = [one for one in floats or integers if one[2] == strongest]
    dtype = reduce(_promote_pair, [dtype for _, dtype, _ in deciding])
    if not floats and dtype in FLOATS:  # uint64 with a signed type
        signed, unsigned = (next(one for one in deciding if one[1].kind == k) for k in "iu")
        raise _mismatch(op, unsigned, signed)
    return dtype


def _strength(meta: TensorMeta) -> int:
    return 0 if meta.is_number else 2 if meta.shape else 1


def _promote_pair(a: DType, b: DType) -> DType:
    return FLOAT32 if {a, b} == {FLOAT16, BFLOAT16} else np.promote_types(a, b)


def _mismatch(op: str, odd: _Operand, other: _Operand) -> TypeError:
    (name, dtype, _), (other_name, other_dtype, is_tensor) = odd, other
    return TypeError(
        f"{op}: {name} is {dtype} and {other_name} is "
        f"{other_dtype if is_tensor else 'a Python float'}, which do not promote; "
        f"convert one with minphi.cast({name}, '{other_dtype}')"
    )
