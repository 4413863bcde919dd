"""An opaque formula to LLVM IR. No other module imports Numba's private ones."""

import math
from collections.abc import Callable
from functools import partial

import numba
import numpy as np
from numba import types
from numba.core import ir, rewrites
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.extending import intrinsic

from minphi.kernels.compile.aliases import Builder, Context, Jitted, NumbaType, Typed, Value
from minphi.kernels.compile.builder_code import call_function
from minphi.kernels.compile.formula_code import formula_compiler
from minphi.kernels.compile.tables_code import embedding
from minphi.kernels.plan.body import Formula


def _inlined(function: Callable[..., object]) -> Jitted:
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(forceinline=True, **options)(function)
    # Numba would compile it again for each constant that it is called with.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)
    return dispatcher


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
_compile_formula = formula_compiler(_inlined, intrinsic, ir, rewrites, _tables, _SWAPS)


def compile_formula(formula: Formula) -> tuple[str, ...]:
    entry, library = _compile_formula(formula)
    return entry, library.get_llvm_str()
