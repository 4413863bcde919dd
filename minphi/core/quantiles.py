"""What the shape rules and the kernels of quantiles agree on."""

from minphi.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType

METHODS = ("linear", "lower", "higher", "nearest", "midpoint")


def quantile_dtype(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else FLOAT32 if dtype.itemsize <= 2 else FLOAT64
