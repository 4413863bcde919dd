"""The flags of an exported capsule: 1 is read-only, and 2 is copied."""

import ctypes

import numpy as np
import pytest

import minphi as mp

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def flags_of(tensor, **options):
    capsule = tensor.__dlpack__(max_version=(1, 0), **options)
    return ctypes.c_uint64.from_address(_pointer(capsule, b"dltensor_versioned") + 24).value


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_a_copy_is_flagged(dtype, device):
    tensor = mp.to_tensor([1.0, 2.0], device, dtype)
    assert [flags_of(tensor, copy=copy) for copy in (None, False, True)] == [0, 0, 2]
    assert flags_of(tensor, dl_device=(1, 0)) == (0 if device == "cpu" else 2)
    assert "versioned" not in repr(tensor.__dlpack__(copy=True))


def test_a_copy_of_a_read_only_array_is_writable():
    tensor = mp.to_tensor(np.broadcast_to(np.ones(1), 3))
    assert (flags_of(tensor), flags_of(tensor, copy=True)) == (1, 2)
    assert np.from_dlpack(tensor, copy=True).tolist() == [1, 1, 1]
