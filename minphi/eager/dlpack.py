"""DLPack export.

NumPy builds the capsule, with a sound deleter, over an array that is never read. The two fields
that NumPy cannot express, a GPU and bfloat16, are then set in the capsule itself.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.core.dtypes import BFLOAT16

CPU, CUDA = 1, 2
_BFLOAT_CODE = 4
_VERSIONED_HEADER_BYTES = 32


class _DLTensorStart(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype_code", ctypes.c_uint8),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule(array: NDArray[Any], device: tuple[int, int], max_version: Any) -> Any:
    is_bfloat = array.dtype == BFLOAT16
    exported = array.view(np.uint16) if is_bfloat else array
    result = exported.__dlpack__(max_version=max_version)
    name = _capsule_name(result)
    start = _capsule_pointer(result, name)
    tensor = _DLTensorStart.from_address(start + _VERSIONED_HEADER_BYTES * (b"versioned" in name))
    tensor.device_type, tensor.device_id = device
    if is_bfloat:
        tensor.dtype_code = _BFLOAT_CODE
    return result
