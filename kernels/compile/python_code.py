"""Python's arithmetic, where Numba's differs from it or one backend lacks it.

They are traced or compiled as a formula's helpers, in its dtype, but their own operators are the
machine's.
"""

import math
import operator
from types import CodeType
from typing import Any

import numpy as np

from minphi.kernels.compile.aliases import Jitted

Pair = tuple[float, float]
_MOST_FACTORS = 8  # each multiplication rounds, so a higher power goes to `pow`


def owns(code: CodeType) -> bool:
    return code.co_filename == owns.__code__.co_filename


def pick(x: float, y: float, for_integers: Jitted, for_reals: Jitted) -> Jitted:
    """Stands for an intrinsic, which chooses by the types of `x` and `y`."""


def fma(x: float, y: float, z: float) -> Any:
    """Stands for an intrinsic: x * y + z, rounded once."""


def _is_single() -> bool:
    return 1.0 + 2.0**-30 == 1.0  # Python folds the sum, and the constant then takes the dtype


def larger(a: float, b: float) -> float:
    return b if b > a else a


def smaller(a: float, b: float) -> float:
    return b if b < a else a


def _clip(x: float, low: float, high: float) -> float:
    x = low if (x < low) | (low != low) else x
    return high if (x > high) | (high != high) else x


def _where(condition: bool, a: float, b: float) -> float:
    return a if condition else b


def _sign(x: float) -> float:
    return 1.0 if x > 0.0 else -1.0 if x < 0.0 else x + 0.0


def to_float(x: float) -> float:
    return x * 1.0


def log_to_base(x: float, base: float) -> float:
    # In float32, only log2 keeps the powers of two exact.
    return math.log2(x) / math.log2(base) if _is_single() else math.log(x) / math.log(base)


def _rounded(x: float, digits: int, is_exact: bool) -> float:
    """Scaling may round a number onto a tie, so what it lost decides, if `is_exact`."""
    scale, low, size = 1.0, 0.0, math.fabs(x)
    for _ in range(min(abs(int(digits)), 400)):
        product = scale * 10.0
        low = fma(scale, 10.0, -product) + low * 10.0
        scale = product + low
        low -= scale - product
    if digits >= 0:
        scaled = size * scale
        lost = fma(size, scale, -scaled) + size * low
    else:
        scaled = size / scale
        lost = (fma(-scaled, scale, size) - scaled * low) / scale
    whole = math.floor(scaled) * 1.0
    excess = (scaled - whole - 0.5) + (lost if is_exact else 0.0)
    if (excess > 0.0) | ((excess == 0.0) & (math.floor(whole * 0.5) * 2.0 != whole)):
        whole += 1.0
    if scaled < (2.0**24 if _is_single() else 2.0**53):
        size = whole / scale if digits >= 0 else whole * scale
    elif digits < 0 and size < math.inf and not scale < math.inf:
        size = 0.0
    return math.copysign(size, x)


def _round(number: float, ndigits: int = 0) -> float:
    return _rounded(number, ndigits, True)


def _numpy_round(a: float, decimals: int = 0) -> float:
    return _rounded(a, decimals, _is_single())  # NumPy scales in float64, and ignores the loss


def _reciprocal_power(x: float, n: int) -> float:
    product = x ** (n & 15)
    return 1.0 / product if abs(product) < math.inf else (1.0 / x) ** (n & 15)


def _whole_power(x: float, n: int) -> float:
    if -_MOST_FACTORS <= n <= _MOST_FACTORS:
        factors = abs(n) & 15  # the mask lets LLVM drop Numba's path for huge exponents, in float64
        return x**factors if n >= 0 else _reciprocal_power(x, factors)
    odd = n & 1 if abs(n) > 1 << 24 else 0  # as a float, it would lose the bit that gives the sign
    return math.pow(x, n - odd) * (x if odd else 1.0)


def _real_power(x: float, y: float) -> float:
    return math.pow(x, y)


def power(x: float, y: float) -> Any:
    return pick(y, y, _whole_power, _real_power)(x * 1.0, y)


def _real_divmod(x: float, y: float) -> Pair:
    """Numba's takes LLVM's remainder, which on a GPU is not exact."""
    rest = math.fmod(x, y)
    ratio = (x - rest) / y
    if rest != 0.0 and (rest < 0.0) != (y < 0.0):
        ratio, rest = ratio - 1.0, rest + y
    whole = math.floor(ratio) * 1.0
    whole += 1.0 if ratio - whole > 0.5 else 0.0
    return x / y if y == 0.0 else math.copysign(whole, x / y), math.copysign(rest, y)


def _integer_divmod(x: int, y: int) -> tuple[int, int]:
    return x // y, x % y


def _divmod(x: float, y: float) -> Any:
    return pick(x, y, _integer_divmod, _real_divmod)(x, y)


# LLVM leaves a shift by 64 or more undefined.
def _shift_left(x: int, n: int) -> int:
    return x << (min(int(n), 63) & 63) << int(n > 63)


def _shift_right(x: int, n: int) -> int:
    return x >> (min(int(n), 63) & 63) >> int(n > 63)


OPERATORS: dict[object, Jitted] = {
    operator.pow: power,
    operator.floordiv: lambda x, y: _divmod(x, y)[0],
    operator.mod: lambda x, y: _divmod(x, y)[1],
    operator.lshift: _shift_left,
    operator.rshift: _shift_right,
}
# Where the code's own derivative would be wrong. Each has its arguments' places among the
# function's arguments, its results and their gradients.
GRADIENTS: dict[object, tuple[Jitted, tuple[int, ...]]] = {
    _sign: (lambda g: None, (2,)),
    _rounded: (lambda g: (None, None, None), (4,)),
    _reciprocal_power: (lambda x, n, out, g: (-g * n * (out / x), None), (0, 1, 2, 3)),
    _real_divmod: (lambda whole, _, g: (g, -g * whole), (2, 4, 5)),
}
FUNCTIONS: dict[object, Jitted] = {
    **{getattr(np, name): getattr(math, name) for name in ("exp", "expm1", "log1p", "sqrt")},
    **{getattr(np, name): getattr(math, name) for name in ("floor", "ceil", "trunc", "copysign")},
    **{getattr(np, name): getattr(math, name) for name in ("fabs", "isinf", "isfinite", "fmod")},
    **{max: larger, min: smaller, np.clip: _clip, np.where: _where, np.sign: _sign},
    **{np.abs: abs, np.square: lambda x: x * x, float: to_float, divmod: _divmod},
    **{round: _round, np.rint: _round, np.round: _numpy_round, np.around: _numpy_round},
    **{np.mod: OPERATORS[operator.mod], np.floor_divide: OPERATORS[operator.floordiv]},
    **{pow: power, np.power: power, np.float_power: _real_power, **OPERATORS},
}
