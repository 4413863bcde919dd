"""DLPack, both ways.

NumPy makes and consumes the capsules, with sound deleters, over arrays that are never read. What
NumPy cannot know or express (a GPU, bfloat16, our copy) is changed in the capsule itself.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.core.dtypes import BFLOAT16

CPU, CUDA = 1, 2
HOST_CODES, CUDA_CODES = (CPU, 3), (CUDA, 13)  # with pinned memory, and managed memory
LEGACY_STREAM = 1  # stream 0, as DLPack and the CUDA array interface write it
_UINT_CODE, _BFLOAT_CODE = 1, 4
_FLAGS_OFFSET, _VERSIONED_HEADER_BYTES = 24, 32
_IS_COPIED = 2


class _DLTensorStart(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype_code", ctypes.c_uint8),
    )


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major_version", ctypes.c_uint32),
        ("minor_version", ctypes.c_uint32),
        ("others", ctypes.c_void_p * 4),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def describer(kind: type) -> int | None:
    """The address of the C function that fills a DLTensor for this type's arrays, if any."""
    if (offered := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        return None
    api = _ExchangeApi.from_address(_capsule_pointer(offered, b"dlpack_exchange_api"))
    return api.dltensor_from_py_object_no_sync if api.major_version == 1 else None


def capsule(
    array: NDArray[Any], device: tuple[int, int], max_version: tuple[int, int] | None, is_copy: bool
) -> object:
    is_bfloat = array.dtype == BFLOAT16
    exported = array.view(np.uint16) if is_bfloat else array
    result = exported.__dlpack__(max_version=max_version)
    tensor = _tensor_in(result)
    tensor.device_type, tensor.device_id = device
    if is_bfloat:
        tensor.dtype_code = _BFLOAT_CODE
    if is_copy and b"versioned" in (name := _capsule_name(result)):
        flags = ctypes.c_uint64.from_address(_capsule_pointer(result, name) + _FLAGS_OFFSET)
        flags.value |= _IS_COPIED
    return result


def consume(producer: Any, stream: int | None) -> NDArray[Any]:
    """An array at the producer's address, which keeps its memory alive.

    It is read-only if the producer says so, or is too old to say.
    """
    options = {} if stream is None else {"stream": stream}
    try:
        offered = producer.__dlpack__(**options, max_version=(1, 0))
    except TypeError:
        offered = producer.__dlpack__(**options)
    tensor = _tensor_in(offered)
    device_type, dtype_code = tensor.device_type, tensor.dtype_code
    tensor.device_type = CPU
    tensor.dtype_code = _UINT_CODE if dtype_code == _BFLOAT_CODE else dtype_code
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: offered))
    finally:
        tensor.device_type, tensor.dtype_code = device_type, dtype_code
    return array.view(BFLOAT16) if dtype_code == _BFLOAT_CODE else array


def _tensor_in(capsule: object) -> _DLTensorStart:
    name = _capsule_name(capsule)
    start = _capsule_pointer(capsule, name)
    if b"versioned" not in name:
        return _DLTensorStart.from_address(start)
    if (major := ctypes.c_uint32.from_address(start).value) != 1:
        raise BufferError(f"its DLPack version is {major}, not 1")
    return _DLTensorStart.from_address(start + _VERSIONED_HEADER_BYTES)
