"""Each function as an LLVM module, to link into a kernel for a CPU with fused multiply-add."""

from collections.abc import Callable
from functools import cache

from llvmlite import ir

from minphi.core.dtypes import DType
from minphi.kernels.compile.builder_code import F32, F64, Expr, Function
from minphi.kernels.cpu.math import (
    exponential_code,
    huge_code,
    logarithm_code,
    power_code,
    trigonometry_code,
)

_WRITERS: dict[str, Callable[..., Expr]] = {
    name: getattr(module, name)
    for module, names in (
        (exponential_code, "exp exp2 expm1 sinh cosh tanh erf erfc"),
        (logarithm_code, "log log2 log10 log1p asinh acosh atanh"),
        (power_code, "pow hypot"),
        (trigonometry_code, "sin cos tan asin acos atan atan2"),
    )
    for name in names.split()
}
FUNCTIONS = frozenset(_WRITERS)
_WRITERS["arithmetic.fence"] = lambda x: x  # it kept pow whole until now, but stops SIMD
NAMES = frozenset(_WRITERS)


@cache
def definition(name: str, dtype: DType) -> str:
    """The text of a module that defines the scalar `minphi.<name>.<f32|f64>`."""
    write, bits, module = _WRITERS[name], 8 * dtype.itemsize, ir.Module()
    kind = F64 if bits == 64 else F32
    parameters = [kind] * write.__code__.co_argcount
    function = Function(module, f"minphi.{name}.f{bits}", parameters, kind)
    function.definition.linkage = "linkonce_odr"
    function.definition.attributes.add("alwaysinline")
    function.leave(write(*function.arguments))
    return "\n".join(
        huge_code.definitions(bits) if value.name.startswith(huge_code.PREFIX) else str(value)
        for value in module.global_values
    )
