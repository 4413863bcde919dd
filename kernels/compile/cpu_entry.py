"""The two ways into a CPU kernel: a C function, and a Python built-in that fills in its words.

The built-in spares a small call ctypes and `struct`, which would take a third of its time. Its
`self` is the words, as bytes, with each operand's word holding the position of its argument.
"""

import ctypes
import struct
from collections.abc import Callable

import llvmlite.binding as llvm

ENTRY, METHOD = "minphi_kernel", "minphi_method"
_FASTCALL = 0x80
_READ_FLOAT = "double", "PyFloat_AsDouble"
_READ_INTEGER = "i64", "PyLong_AsUnsignedLongLongMask"
_PYTHON = {
    "PyBytes_AsString": "ptr @{}(ptr)",
    "PyBytes_Size": "i64 @{}(ptr)",
    "PyFloat_AsDouble": "double @{}(ptr)",
    "PyLong_AsUnsignedLongLongMask": "i64 @{}(ptr)",
    "PyErr_Occurred": "ptr @{}()",
    "PyEval_SaveThread": "ptr @{}()",
    "PyEval_RestoreThread": "void @{}(ptr)",
    "Py_IncRef": "void @{}(ptr)",
}
for _name in _PYTHON:
    llvm.add_symbol(_name, ctypes.cast(ctypes.pythonapi[_name], ctypes.c_void_p).value)
_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def source(codes: str) -> str:
    """LLVM IR around Numba's `body`, whose own C wrapper would need Numba's runtime."""
    text = "".join(f"declare {form.format(name)}\n" for name, form in _PYTHON.items())
    fills = ""
    for n, code in enumerate(codes):
        kind, read = _READ_FLOAT if code == "d" else _READ_INTEGER
        fills += f"""
  %word{n} = getelementptr i64, ptr %words, i64 {n}
  %position{n} = load i64, ptr %word{n}
  %slot{n} = getelementptr ptr, ptr %arguments, i64 %position{n}
  %argument{n} = load ptr, ptr %slot{n}
  %value{n} = call {kind} @{read}(ptr %argument{n})
  store {kind} %value{n}, ptr %word{n}"""
    return f"""{text}declare i32 @body(ptr, ptr, ptr, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define void @{ENTRY}(ptr %words, i32 %number) {{
  %task = sext i32 %number to i64
  %unused = alloca ptr
  call i32 @body(ptr %unused, ptr %unused, ptr %words, i64 %task)
  ret void
}}
@name = constant [7 x i8] c"kernel\\00"
@{METHOD} = global {{ptr, ptr, i32, ptr}} {{ptr @name, ptr @built_in, i32 {_FASTCALL}, ptr null}}
define ptr @built_in(ptr %self, ptr %arguments, i64 %count) {{
  %template = call ptr @PyBytes_AsString(ptr %self)
  %size = call i64 @PyBytes_Size(ptr %self)
  %words = alloca i8, i64 %size, align 16
  call void @llvm.memcpy.p0.p0.i64(ptr %words, ptr %template, i64 %size, i1 false){fills}
  %error = call ptr @PyErr_Occurred()
  %is_sound = icmp eq ptr %error, null
  br i1 %is_sound, label %run, label %failed
run:
  %thread = call ptr @PyEval_SaveThread()
  call void @{ENTRY}(ptr %words, i32 0)
  call void @PyEval_RestoreThread(ptr %thread)
  call void @Py_IncRef(ptr %self)
  ret ptr %self
failed:
  ret ptr null
}}"""


class NativeKernel:
    def __init__(self, engine: llvm.ExecutionEngine) -> None:
        self.address = engine.get_function_address(ENTRY)
        # Of the words and a task. ctypes is faster when it has no argument types to check.
        self.run: Callable[..., None] = ctypes.CFUNCTYPE(None)(self.address)
        self._method = engine.get_global_value_address(METHOD)  # a PyMethodDef, never freed

    def built_in(self, positions: tuple[int, ...], constants: bytes) -> Callable[..., None]:
        """Task 0, with no scratch, as a function of the launch's arguments."""
        words = struct.pack(f"{len(positions)}q8x", *positions) + constants
        return _new_function(self._method, words, None)
