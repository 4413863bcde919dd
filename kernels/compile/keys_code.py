"""The order that selection follows, as plain signed integers, on either backend."""

import numpy as np

from minphi.core.dtypes import FLOATS, DType
from minphi.kernels.compile.aliases import Builder, Value
from minphi.kernels.compile.builder_code import Expr, where
from minphi.kernels.compile.scalar_code import storage_type


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def key_range(dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(key_dtype(dtype))
    return int(limits.min), int(limits.max)


def infinity_bits(dtype: DType) -> int:
    return int(np.array(np.inf, dtype).view(key_dtype(dtype)))


def order_key(builder: Builder, bits: Value, dtype: DType, keeps_zeros: bool = False) -> Value:
    """Keys for the bits of a value or a vector, which may be sign-extended.

    Every NaN gives the greatest key. Both zeros give 0, unless it `keeps_zeros` apart.
    """
    kind, (least, most) = bits.type, key_range(dtype)
    if dtype not in FLOATS:
        return builder.xor(bits, kind(least)) if dtype.kind == "u" else bits
    infinity = infinity_bits(dtype)
    magnitude = builder.and_(bits, kind(most))
    is_negative = builder.icmp_signed("<", bits, kind(0))
    negated = builder.xor(magnitude, kind(-1)) if keeps_zeros else builder.neg(magnitude)
    signed = builder.select(is_negative, negated, magnitude)
    return builder.select(builder.icmp_signed(">", magnitude, kind(infinity)), kind(most), signed)


def value_of_key(key: Expr, dtype: DType) -> Expr:
    """Of one that keeps the zeros apart, and may be sign-extended."""
    least, most = key_range(dtype)
    if dtype in FLOATS:
        key = where(key < 0, key ^ most, key)
    elif dtype.kind == "u":
        key = key ^ least
    return key.cast("trunc", storage_type(key_dtype(dtype))).cast("bitcast", storage_type(dtype))
