"""Gives a formula our own math functions, which vectorise, in place of the C library's."""

import re

from minphi.core.dtypes import FLOAT32, FLOAT64, DType
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.cpu.math.library_code import NAMES, definition

_NAME = "|".join(sorted(NAMES))
_CALLEE = re.compile(rf"@(?:llvm\.({_NAME})\.f(32|64)|({_NAME})(f?))\(")
# Every declaration of ours but the last: C's `expf` and LLVM's `exp.f32` end with the same name.
_REPEATED = re.compile(r"^declare .*(@minphi\.[\w.]+\().*\n(?=(?:.*\n)*?declare .*\1)", re.M)


def link_math(modules: tuple[str, ...]) -> tuple[str, ...]:
    """The modules with their calls renamed, and then a module for each function that they call."""
    if not has_feature("fma"):
        return modules
    used: dict[tuple[str, DType], str] = {}

    def renamed(call: re.Match[str]) -> str:
        name, is_single = call[1] or call[3], call[2] == "32" or call[4] == "f"
        used[name, FLOAT32 if is_single else FLOAT64] = ""
        return f"@minphi.{name}.f{32 if is_single else 64}("

    texts = [_REPEATED.sub("", _CALLEE.sub(renamed, text)) for text in modules]
    return *texts, *[definition(*key) for key in used]
