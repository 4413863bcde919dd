"""Reads users' arrays as metadata and a buffer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.core.dtypes import FLOAT64, FLOATS, DType, as_dtype
from minphi.core.meta import HOST, TensorMeta


def host_array(value: Any, where: str) -> NDArray[Any]:
    """`value` as an array that kernels can address; a copy only if it has to be."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{where} is a masked array, whose mask would be lost; pass its .filled()")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{where} is not rectangular; pass an array ({error})") from None
    except (RuntimeError, TypeError) as error:
        if not isinstance(value, list | tuple):
            raise
        raise TypeError(
            f"{where} holds arrays that NumPy cannot read ({error}); stack them first"
        ) from error
    if array.dtype.kind in "OSU":
        raise TypeError(
            f"{where} is {value!r:.60}, which is not numeric; pass an array or a number"
        )
    dtype = as_dtype(array.dtype, where)
    return array if is_addressable(array) else array.astype(dtype, order="C")


def exact_integers(data: Any, dtype: DType, where: str) -> Any:
    """Python ints as an array for `dtype`, neither wrapped nor rounded. Other data as it is."""
    if not all(type(leaf) is int for leaf in np.asarray(data, object).flat):
        return data
    try:
        return np.asarray(data, FLOAT64 if dtype in FLOATS else dtype)
    except OverflowError as error:
        raise ValueError(f"{where}: {error}; choose a wider dtype than {dtype}") from None


def is_addressable(array: NDArray[Any]) -> bool:
    """False for swapped bytes, and for a field of a packed record."""
    return array.dtype.isnative and not any(step % (array.itemsize or 1) for step in array.strides)


def host_meta(array: NDArray[Any], where: str) -> TensorMeta:
    dtype = as_dtype(array.dtype, where)
    return TensorMeta(array.shape, tuple(s // dtype.itemsize for s in array.strides), dtype, HOST)
