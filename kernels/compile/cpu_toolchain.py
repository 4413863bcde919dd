"""Python to LLVM IR. No other module imports Numba's private ones."""

from collections.abc import Callable
from functools import partial

import numba
from numba import int64, types
from numba.core import cgutils, ir, rewrites
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.extending import intrinsic

from minphi.kernels.compile import formula_code
from minphi.kernels.compile.aliases import Builder, Context, IrType, Jitted, NumbaType, Typed, Value
from minphi.kernels.compile.scalar_code import primitive_decorator
from minphi.kernels.compile.tables_code import embedding

__all__ = ["cgutils"]

WORDS = types.CPointer(int64)
primitive = primitive_decorator(intrinsic)


def jitted(function: Callable[..., object], forceinline: bool = False) -> Jitted:
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(forceinline=forceinline, **options)(function)
    # Numba would compile it again for each constant that it is called with.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)
    return dispatcher


inlined = partial(jitted, forceinline=True)
_tables = partial(embedding, CPUContext, global_compiler_lock, space=0)
formula_compiler = partial(formula_code.formula_compiler, inlined, intrinsic, ir, rewrites, _tables)


def compile_ir(kernel: Callable[..., None]) -> tuple[str, str]:
    """A module's text, and the name in it of the kernel, which has Numba's calling convention."""
    compiled = numba.cfunc(types.void(WORDS, int64), error_model="numpy")(kernel)
    return compiled.inspect_llvm(), compiled.native_name.removeprefix("cfunc.")


def on_stack(builder: Builder, kind: IrType, length: int) -> Value:
    pointer = cgutils.alloca_once(builder, kind, size=length)
    pointer.align = 64
    return pointer


@intrinsic(prefer_literal=True)
def stack_array(_: Context, example: NumbaType, length: NumbaType) -> Typed:
    signature = types.CPointer(example)(example, length)
    return signature, lambda c, b, _, args: on_stack(b, args[0].type, length.literal_value)


# The built-in `min` and `max` would each cost a compilation.
@primitive(int64(int64, int64))
def smaller(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


@primitive(int64(int64, int64))
def larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed(">", a, b), a, b)
