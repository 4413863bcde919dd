"""Python to LLVM IR. No other module imports Numba's private ones."""

import math
import pkgutil
from collections.abc import Callable, Hashable
from functools import partial

import numba
import numpy as np
from llvmlite.ir import Module
from numba import int64, types
from numba.core import cgutils, ir, rewrites
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.extending import intrinsic

from minphi.kernels.compile import settings
from minphi.kernels.compile.aliases import Builder, Context, IrType, Jitted, NumbaType, Typed, Value
from minphi.kernels.compile.builder_code import I32, I64, Function, call_function
from minphi.kernels.compile.cpu import ENTRY, Source
from minphi.kernels.compile.formula_code import formula_compiler
from minphi.kernels.compile.scalar_code import primitive_decorator
from minphi.kernels.compile.tables_code import embedding
from minphi.kernels.plan.body import Formula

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


def _power(_: Context, x: NumbaType, y: NumbaType) -> Typed:
    """The fence hides a constant base: LLVM would turn 8^y into 2^(3y), which rounds twice."""
    kind = (
        types.float32 if types.float32 in (x, y) and types.float64 not in (x, y) else types.float64
    )

    def emit(context: Context, b: Builder, signature: NumbaType, args: list[Value]) -> Value:
        base = call_function(b, f"llvm.arithmetic.fence.f{kind.bitwidth}", args[0].type, args[0])
        return call_function(b, f"llvm.pow.f{kind.bitwidth}", base.type, base, args[1])

    return kind(kind, kind), emit


def _cube_root(_: Context, x: NumbaType) -> Typed:
    """Numba's is an inexact pow, which is right only if LLVM goes on to turn it into this call."""
    kind, name = (x, "cbrtf") if x == types.float32 else (types.float64, "cbrt")
    return kind(kind), lambda c, b, _, args: call_function(b, name, args[0].type, args[0])


# `math` rounds to an integer, which cannot be NaN or huge. The GPU's result is a float.
_SWAPS: dict[object, Jitted] = {
    getattr(math, name): getattr(np, name) for name in ("floor", "ceil", "trunc", "fmod")
}
_SWAPS |= {math.pow: intrinsic(_power), np.cbrt: intrinsic(_cube_root)}
_compile_formula = formula_compiler(inlined, intrinsic, ir, rewrites, _tables, _SWAPS)


def compile_formula(formula: Formula) -> tuple[str, ...]:
    entry, library = _compile_formula(formula)
    return entry, library.get_llvm_str()


def build_jitted(kernel_of: tuple[str, Hashable]) -> Source:
    """From a builder of a Python function of the words and a task, and that builder's variant.

    Numba's own C wrapper would need its runtime.
    """
    with settings.compiling():
        kernel = pkgutil.resolve_name(kernel_of[0])(kernel_of[1])
        compiled = numba.cfunc(types.void(WORDS, int64), error_model="numpy")(kernel)
    f = Function(Module(), ENTRY, [I64.as_pointer(), I32])
    (words, task), unused = f.arguments, f.array(I64, 1)
    name = compiled.native_name.removeprefix("cfunc.")
    f.call(name, I32, unused, unused, words, task.cast("sext", I64))
    f.leave()
    return Source((str(f.module), compiled.inspect_llvm()), is_optimised=True)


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
