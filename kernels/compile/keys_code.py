"""The order that kthvalue selects in, as plain signed integers, on either backend."""

from typing import Any

import numpy as np

from minphi.core.dtypes import FLOATS, DType
from minphi.kernels.compile.scalar_code import Value


def key_dtype(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def order_key(builder: Any, bits: Value, dtype: DType) -> Value:
    """Keys for the bits of a value or a vector, which may be sign-extended.

    Both zeros give 0, and every NaN gives the greatest key.
    """
    if dtype not in FLOATS:
        return bits
    kind, integer = bits.type, key_dtype(dtype)
    most, infinity = int(np.iinfo(integer).max), int(np.array(np.inf, dtype).view(integer))
    magnitude = builder.and_(bits, kind(most))
    signed = builder.select(
        builder.icmp_signed("<", bits, kind(0)), builder.neg(magnitude), magnitude
    )
    return builder.select(builder.icmp_signed(">", magnitude, kind(infinity)), kind(most), signed)
