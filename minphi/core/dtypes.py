"""The supported dtypes and their names."""

from enum import Enum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from minphi.core.errors import suggest

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES: dict[str, DType] = {dtype.name: dtype for dtype in (*FLOATS, BOOL, *INTEGERS)}
_CANONICAL = {dtype: dtype for dtype in DTYPES.values()}


def name_of(value: object) -> str:
    """The text of a name given as a string or as a member of any enum."""
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    return str(value)


def as_dtype(value: Any, where: str) -> DType:
    """A supported dtype, in native byte order. `where` starts the error message."""
    if isinstance(value, np.dtype) and value in _CANONICAL:  # a dtype's `name` is slow
        return _CANONICAL[value]
    text = name_of(value).lower() if isinstance(value, str | Enum) else None
    try:
        name = text if text in DTYPES else np.dtype(text or value).name
    except (TypeError, ValueError):
        name = str(value).removeprefix("torch.")
    if value is None or name not in DTYPES:
        raise TypeError(f"{where}: dtype {value!r} is not supported; {suggest(str(name), DTYPES)}")
    return DTYPES[name]


def compute_dtype(dtype: DType) -> DType:
    """Half types compute in float32."""
    return FLOAT32 if dtype in HALVES else dtype
