"""Each primitive on Python's numbers, for constants and for what is computed on the host."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from minphi.core.dtypes import BOOL, FLOAT32, FLOATS, DType

Number: TypeAlias = Any  # a Python float, int or bool, as its node's dtype has it

# Functions of the C library, by their names in `math`. They are long enough to branch around.
UNARY = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf erfc gamma lgamma cbrt"""
LIBRARY = (*UNARY.split(), "pow", "atan2", "hypot", "fmod")
# These are one instruction, or a few.
INSTRUCTIONS = ("sqrt", "floor", "ceil", "trunc", "copysign")


def _fma(x: float, y: float, z: float) -> float:
    return float(Fraction(x) * Fraction(y) + Fraction(z)) or x * y + z  # a Fraction has no -0.0


def _quotient(x: int, y: int) -> int:
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


_OPERATORS = "add sub mul truediv neg abs lt le eq ne and_ or_ xor invert lshift rshift"
_EXACT: dict[str, Callable[..., Number]] = {
    **{name: getattr(math, name) for name in (*LIBRARY, "sqrt", "copysign")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc")},
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{"not_": operator.not_, "max": max, "min": min, "fma": _fma, "quotient": _quotient},
    "select": lambda condition, chosen, otherwise: chosen if condition else otherwise,
    "cast": lambda x: x,
    "custom": lambda value, *_: value,
}
# What IEEE 754 gives where Python raises. NumPy has the rest, by the same name.
_SPECIAL: dict[str, Callable[..., Number]] = {
    "truediv": np.divide,
    "fma": lambda x, y, z: x * y + z,
    "gamma": lambda x: math.copysign(math.inf, x) if x >= 0 or x % 1 > 0 else math.nan,
    "lgamma": lambda x: math.inf,
}


def evaluate(op: str, dtype: DType, values: Sequence[Number], detail: Any = None) -> Number:
    if op == "lookup":
        return rounded(detail.array.flat[values[0]].item(), dtype)
    try:
        return rounded(_EXACT[op](*values), dtype)
    except (ValueError, ArithmeticError):
        with np.errstate(all="ignore"):
            return rounded((_SPECIAL.get(op) or getattr(np, op))(*values), dtype)


def rounded(number: Number, dtype: DType) -> Number:
    """As a kernel converts: integers wrap, and a float becomes one by saturating."""
    if dtype == BOOL:
        return bool(number)
    if dtype in FLOATS:
        if dtype != FLOAT32:
            return float(number)
        with np.errstate(over="ignore"):
            return float(np.float32(number))
    span = 1 << 8 * dtype.itemsize
    low = -span // 2 if dtype.kind == "i" else 0
    if isinstance(number, float):
        return 0 if number != number else int(min(max(number, low), low + span - 1))
    return (number - low) % span + low
