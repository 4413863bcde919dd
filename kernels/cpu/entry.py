"""A CPU kernel as a Python built-in, which spares a small call ctypes and `struct`.

They would take a third of its time. A kernel's `self` is bytes: the words, with each operand's
position in its place, then the operands' struct codes, and the kernel's address.
"""

import ctypes
import struct
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from minphi.kernels.compile.cpu import NativeKernel, load_kernel

_FASTCALL = 0x80
_PYTHON = """PyBytes_AsString PyBytes_Size PyFloat_AsDouble PyLong_AsUnsignedLongLongMask
    PyErr_Occurred PyEval_SaveThread PyEval_RestoreThread Py_IncRef PyBytes_FromStringAndSize
    PyErr_Clear PyObject_CallOneArg PyTuple_GetItem"""
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache  # one for each C function
def _method(builder: str, variant: Hashable) -> int:
    """The address of a PyMethodDef, which is never freed."""
    for name in _PYTHON.split():
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    function = load_kernel(builder, variant).address
    definition = ctypes.create_string_buffer(64)
    name_at = ctypes.addressof(definition) + 32
    struct.pack_into("PPiP7s", definition, 0, name_at, function, _FASTCALL, 0, b"kernel")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return ctypes.addressof(definition)


def python_function(builder: str, variant: Hashable, self: object) -> Callable[..., Any]:
    """Of a C function that takes `self`, the arguments and their count."""
    function: Callable[..., Any] = _new_function(_method(builder, variant), self, None)
    return function


def built_in(
    kernel: NativeKernel, codes: str, positions: tuple[int, ...], constants: bytes
) -> Callable[..., None]:
    """Task 0, with no scratch, as a function of the launch's arguments."""
    count = len(positions)
    words = struct.pack(f"{count + 1}q8x", count, *positions)
    tail = codes.encode() + struct.pack("Q", kernel.address)
    return python_function("minphi.kernels.cpu.entry_code:build", None, words + constants + tail)
