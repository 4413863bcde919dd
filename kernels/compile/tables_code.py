"""Puts the arrays that a formula captures into its code, at any size.

Numba would refer to one over 1 MB by its address in this process, and numba-cuda would use constant
memory, of which there is 64 KB.
"""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

from minphi.kernels.compile.aliases import Builder, Context, NumbaType, Value
from minphi.kernels.compile.builder_code import I8, I64


def table_data(module: ir.Module, table: Any, space: int) -> Value:
    content = bytearray(table.tobytes() or b"\0")
    name = f"table_{hashlib.sha256(content).hexdigest()}"
    if (data := module.globals.get(name)) is None:
        data = ir.GlobalVariable(module, ir.ArrayType(I8, len(content)), name, space)
        data.linkage, data.global_constant, data.align = "internal", True, 16
        data.initializer = data.value_type(content)
    return data


@contextmanager
def embedding(target: Context, lock: AbstractContextManager[object], space: int) -> Iterator[None]:
    """`target` is the class of a toolchain's contexts, and `space` an LLVM address space."""

    def embed(context: Context, b: Builder, kind: NumbaType, table: Any) -> Value:
        assert kind.layout == "C"
        data = table_data(b.module, table, space)
        start = b.addrspacecast(data, data.value_type.as_pointer()) if space else data
        array = context.make_array(kind)(context, b)
        context.populate_array(
            array,
            data=b.bitcast(start, array.data.type),
            shape=list(map(I64, table.shape)),
            strides=list(map(I64, table.strides)),
            itemsize=I64(table.itemsize),
            meminfo=None,
        )
        return array._getvalue()

    with lock:  # so that no other thread's function is compiled this way
        numbas, target.make_constant_array = target.make_constant_array, embed
        try:
            yield
        finally:
            target.make_constant_array = numbas
