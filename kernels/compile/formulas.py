"""The seam between a loop and its formula.

A formula is LLVM IR that defines one function of scalars, each of its own dtype. A loop declares
that function and calls it, and the two are linked and then optimised together. So a formula is
compiled once for all its loops, and a loop does not care where the formula's IR came from.
"""

import pkgutil
from collections.abc import Hashable, Sequence
from functools import lru_cache

from llvmlite import ir

from minphi.kernels.compile import settings
from minphi.kernels.compile.builder_code import Expr, Function
from minphi.kernels.compile.cache import Transient, cached_code
from minphi.kernels.compile.scalar_code import storage_type
from minphi.kernels.plan.body import Formula, identity

SYMBOL = "minphi_formula"


def formula_type(formula: Formula) -> ir.FunctionType:
    results = ir.LiteralStructType(list(map(storage_type, formula.results)))
    return ir.FunctionType(results, list(map(storage_type, formula.parameters)))


def call_formula(f: Function, formula: Formula, arguments: Sequence[Expr]) -> list[Expr]:
    if formula.function is identity:  # of any number of values
        return list(arguments)
    results = f.call(SYMBOL, formula_type(formula).return_type, *arguments)
    return [results.field(i) for i in range(len(formula.results))]


def formula_modules(compiler: str, formula: Formula, target: Hashable) -> tuple[str, ...]:
    """`compiler` is the import path of a backend's function from a formula to modules of IR."""
    return _modules(compiler, formula, (target, repr(settings.numba_settings())))


@lru_cache(maxsize=32)
def _modules(compiler: str, formula: Formula, target: Hashable) -> tuple[str, ...]:
    if formula.function is identity:
        return ()

    def compile_formula() -> bytes:
        with settings.compiling():
            modules = pkgutil.resolve_name(compiler)(formula)
        return (bytes if settings.is_portable(modules) else Transient)("\0".join(modules).encode())

    return tuple(cached_code((compiler, formula, target), compile_formula).decode().split("\0"))
