"""The seam between a loop and its formula.

A formula is LLVM IR that defines one function of scalars, each of its own dtype. A loop declares
that function and calls it, and the two are linked and then optimised together. So a loop does not
care whether the IR was lowered from a graph, or compiled by Numba from an opaque function.
"""

import pkgutil
from collections.abc import Hashable, Sequence
from functools import lru_cache

from llvmlite import ir

from minphi.kernels.compile import settings
from minphi.kernels.compile.builder_code import Expr, Function
from minphi.kernels.compile.cache import Transient, cached_code
from minphi.kernels.compile.graph_code import Dialect, lower
from minphi.kernels.compile.scalar_code import storage_type
from minphi.kernels.expr.graph import Graph
from minphi.kernels.plan.body import Formula

SYMBOL = "minphi_formula"


def formula_type(formula: Formula) -> ir.FunctionType:
    results = ir.LiteralStructType(list(map(storage_type, formula.results)))
    return ir.FunctionType(results, list(map(storage_type, formula.parameters)))


def call_formula(f: Function, formula: Formula, arguments: Sequence[Expr]) -> list[Expr]:
    results = f.call(SYMBOL, formula_type(formula).return_type, *arguments)
    return [results.field(i) for i in range(len(formula.results))]


def formula_modules(
    formula: Formula, dialect: Dialect, compiler: str, target: Hashable
) -> tuple[str, ...]:
    """`compiler` is the import path of a backend's function from an opaque formula to its IR."""
    if isinstance(formula.source, Graph):
        return (lower(formula.source, SYMBOL, formula_type(formula), dialect),)
    return _compiled(compiler, formula, (target, repr(settings.numba_settings())))


@lru_cache(maxsize=32)
def _compiled(compiler: str, formula: Formula, target: Hashable) -> tuple[str, ...]:
    def compile_formula() -> bytes:
        with settings.compiling():
            modules = pkgutil.resolve_name(compiler)(formula)
        return (bytes if settings.is_portable(modules) else Transient)("\0".join(modules).encode())

    return tuple(cached_code((compiler, formula, target), compile_formula).decode().split("\0"))
