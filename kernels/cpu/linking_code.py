"""Gives a formula our own math functions, which vectorise, in place of the C library's."""

import re
from collections import Counter
from collections.abc import Iterator

from llvmlite import ir

from minphi.core.dtypes import FLOAT32, FLOAT64, DType
from minphi.kernels.compile.captures import FormulaError
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.compile.graph_code import Dialect
from minphi.kernels.cpu.convert_code import CpuConverter
from minphi.kernels.cpu.math.library_code import FUNCTIONS, NAMES, definition
from minphi.kernels.expr.folding import INSTRUCTIONS

_NAME = "|".join(map(re.escape, sorted(NAMES)))
_CALLEE = re.compile(rf'@"?(?:llvm\.({_NAME})\.f(32|64)|({_NAME})(f?))"?\(')
_WRAPPED = re.compile(r"@numba_((?:gamma|ldexp|frexp|nextafter)f?)\(")
_DECLARATION = re.compile(r"declare .*?@([^(]+)\(")
_MOST_INLINED_CALLS = 64  # beyond which a loop goes without SIMD, and does not take minutes


def _function_name(name: str, dtype: DType) -> str:
    if name in (*INSTRUCTIONS, "fabs", "fma"):
        return f"llvm.{name}.f{8 * dtype.itemsize}"
    return name + "f" * (dtype == FLOAT32)


# SIMD runs both sides of a branch, which then only keeps calls from sharing their work. The angles'
# functions have a slow path.
_BRANCHLESS = FUNCTIONS - {"sin", "cos", "tan"} if has_feature("fma") else frozenset()
DIALECT = Dialect(ir.Module, _function_name, 0, CpuConverter, unguarded=_BRANCHLESS)


def link_math(modules: tuple[str, ...]) -> tuple[list[str], list[str], int]:
    """The modules with calls renamed, a module for each function called, and how many calls."""
    used = Counter[tuple[str, DType]]()

    def ours(call: re.Match[str]) -> str:
        name, is_single = call[1] or call[3], call[2] == "32" or call[4] == "f"
        used[name, FLOAT32 if is_single else FLOAT64] += 1
        return f"@minphi.{name}.f{32 if is_single else 64}("

    def renamed(text: str) -> Iterator[str]:
        declared = set()
        for line in text.split("\n"):
            if not line.startswith("@"):  # a captured table may hold any text
                line = _WRAPPED.sub(lambda call: f"@{call[1].replace('gamma', 'tgamma')}(", line)
                line = _CALLEE.sub(ours, line) if has_feature("fma") else line
            if found := _DECLARATION.match(line):
                # Code that needs a symbol of Numba's runtime would abort a process that lacks it.
                if found[1].startswith(("numba_", "NRT_")):
                    raise FormulaError(
                        f"a kernel cannot allocate or use Python, but it calls {found[1]}"
                    )
                if found[1] in declared:  # C's `expf` and LLVM's `exp.f32` now have one name
                    continue
                declared.add(found[1])
            yield line

    texts = ["\n".join(renamed(text)) for text in modules]
    definitions = [definition(*key) for key in used]
    calls = used.total() - len(used)  # each function's declaration was counted too
    if calls > _MOST_INLINED_CALLS:
        definitions = [text.replace("alwaysinline", "noinline") for text in definitions]
    return texts, definitions, calls
