"""The order that kthvalue selects in, as plain signed integers, on either backend."""

import numpy as np

from minphi.core.dtypes import FLOATS, DType
from minphi.kernels.compile.aliases import Builder, Value


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def key_range(dtype: DType) -> tuple[int, int]:
    limits = np.iinfo(key_dtype(dtype))
    return int(limits.min), int(limits.max)


def order_key(builder: Builder, bits: Value, dtype: DType) -> Value:
    """Keys for the bits of a value or a vector, which may be sign-extended.

    Both zeros give 0, and every NaN gives the greatest key.
    """
    if dtype not in FLOATS:
        return bits
    kind, most = bits.type, key_range(dtype)[1]
    infinity = int(np.array(np.inf, dtype).view(key_dtype(dtype)))
    magnitude = builder.and_(bits, kind(most))
    is_negative = builder.icmp_signed("<", bits, kind(0))
    signed = builder.select(is_negative, builder.neg(magnitude), magnitude)
    return builder.select(builder.icmp_signed(">", magnitude, kind(infinity)), kind(most), signed)
