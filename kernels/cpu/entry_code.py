"""The C function behind every built-in that `entry` makes."""

from llvmlite import ir

from minphi.kernels.compile.builder_code import F64, I8, I32, I64, VOID, Function
from minphi.kernels.compile.cpu import ENTRY, Source
from minphi.kernels.cpu.words import COUNT, OPERANDS


def build(_: None) -> Source:
    pointer = I8.as_pointer()
    f = Function(ir.Module(), ENTRY, [pointer, pointer.as_pointer(), I64], pointer)
    self, arguments, _count = f.arguments
    template, size = f.call("PyBytes_AsString", pointer, self), f.call("PyBytes_Size", I64, self)
    last = template.at(size - 8)
    kernel = last.address().pointer_to(I64).load(align=1)
    words = f.array(I64, size // 8)
    f.call("memcpy", pointer, words, template, size & -8)
    operands, codes = words.at(OPERANDS), last.at(-words[COUNT])
    with f.range(0, words[COUNT]) as n:
        argument = arguments[operands[n]]
        for is_float in f.branches(codes[n] == ord("d")):
            if is_float:
                operands[n] = f.call("PyFloat_AsDouble", F64, argument).cast("bitcast", I64)
            else:
                operands[n] = f.call("PyLong_AsUnsignedLongLongMask", I64, argument)
    with f.when(f.call("PyErr_Occurred", pointer).address() != 0):
        f.leave(f.constant(0).pointer_to(I8))
    thread = f.call("PyEval_SaveThread", pointer)
    f.call(kernel, VOID, words, f.constant(0, I32))
    f.call("PyEval_RestoreThread", VOID, thread)
    f.call("Py_IncRef", VOID, self)
    f.leave(self)
    return Source((str(f.module),))
