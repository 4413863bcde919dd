"""Gives a formula our own math functions, which vectorise, in place of the C library's."""

import re

from llvmlite import ir

from minphi.core.dtypes import FLOAT32, FLOAT64, DType
from minphi.kernels.compile.builder_code import F64, Expr, Function
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.compile.scalar_code import storage_type
from minphi.kernels.cpu.map import math_code

NAMES = frozenset(("exp", "log", "pow", "tanh"))
_CALLEE = re.compile(r"@(?:llvm\.(\w+)\.f(32|64)|(\w+?)(f?))\(")


def definition(name: str, dtype: DType) -> str:
    kind = storage_type(dtype)
    f = Function(
        ir.Module(), f"minphi.{name}.f{8 * dtype.itemsize}", [kind] * (1 + (name == "pow")), kind
    )
    f.definition.attributes.add("alwaysinline")
    reals = [math_code._Real(f.builder, one.cast("fpext", F64).value) for one in f.arguments]
    f.leave(
        Expr(f.builder, getattr(math_code, f"_{name}")(*reals, dtype == FLOAT64).value).cast(
            "fptrunc", kind
        )
    )
    return str(f.module)


def link_math(modules: tuple[str, ...]) -> tuple[str, ...]:
    """The modules with their calls renamed, and then a module for each function that they call."""
    if not has_feature("fma"):
        return modules
    used: dict[tuple[str, DType], str] = {}

    def renamed(call: re.Match[str]) -> str:
        name, is_single = call[1] or call[3], call[2] == "32" or call[4] == "f"
        if name not in NAMES or (name, is_single) == ("tanh", False):
            return call[0]
        used[name, FLOAT32 if is_single else FLOAT64] = ""
        return f"@minphi.{name}.f{32 if is_single else 64}("

    texts = [_CALLEE.sub(renamed, text) for text in modules]
    return *texts, *[definition(*key) for key in used]
