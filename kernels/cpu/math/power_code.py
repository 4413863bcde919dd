"""pow and hypot.

pow is e^(y log x), which magnifies the logarithm's error. So float32 is widened to float64, and a
float64 carries a second, low word. That also leaves exact every power that can be.
"""

import math
from fractions import Fraction

from minphi.kernels.compile.builder_code import F64, Expr, where
from minphi.kernels.cpu.math import exponential_code, logarithm_code
from minphi.kernels.cpu.math.real_code import (
    LN2,
    at_least,
    at_most,
    bits,
    exact_product,
    exact_sum,
    fabs,
    flipped,
    fma,
    from_bits,
    intrinsic,
    is_double,
    limits,
    nearest,
    series,
    short_words,
    sqrt,
    words,
)


def _log_words(x: Expr) -> tuple[Expr, Expr]:
    """log(2^k (1 + f)) = k log 2 + 2 atanh(s), where s = f / (2 + f), by Taylor's series."""
    (k, f), (ln2, ln2_low) = logarithm_code.split(x), short_words(x, LN2)
    divisor, divisor_low = exact_sum(x.like(2), f)
    inverse = 1 / divisor
    s = f * inverse
    s_low = (fma(-s, divisor, f) - s * divisor_low) * inverse
    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    cube_low = fma(square_low, s, cube_low)
    term, term_low = exact_product(cube, 2 / 3)
    term_low += fma(cube, words(x, Fraction(2, 3))[1], cube_low * (2 / 3))
    fifth = fma(cube, square, fma(cube_low, square, cube * square_low))
    rest = series(square, [2 / n for n in range(5, 27, 2)])
    high, first_low = exact_sum(s * 2, term)
    high, second_low = exact_sum(k * ln2, high)
    low = fma(k, ln2_low, first_low + second_low) + (s_low * 2) * fma(square, square + 1, 1)
    return exact_sum(high, fma(fifth, rest, low + term_low))


def _with_ends(x: Expr, logarithm: Expr) -> Expr:
    return where(x < math.inf, where(x == 0, -math.inf, logarithm), x)


def _double_power(x: Expr, y: Expr) -> Expr:
    (high, low), (ln2, ln2_low) = _log_words(x), short_words(x, LN2)
    exponent, exponent_low = exact_product(y, _with_ends(x, high))
    low = where(fabs(exponent) < 750, fma(y, low, exponent_low), 0)
    exponent = at_least(at_most(exponent, 750), -750)
    n, biased = nearest(exponent, 1 / math.log(2), 2 * 1023)
    r, r_low = exact_sum(fma(n, -ln2, exponent), fma(n, -ln2_low, low))
    high, low = exact_sum(x.like(1), r)
    rest = series(r, [1 / math.factorial(i) for i in range(2, 15)])
    return exponential_code.scaled(high + fma(r * r, rest, fma(r_low, high, low)), biased)


def _single_power(x: Expr, y: Expr) -> Expr:
    """2^(y log2 x), by Taylor's series."""
    k, f = (part.cast("fpext", F64) for part in logarithm_code.split(x))
    s = f / (f + 2)
    k = _with_ends(x, k.cast("fptrunc", x.type)).cast("fpext", F64)
    logarithm = fma(s, series(s * s, [2 / n / math.log(2) for n in range(1, 15, 2)]), k)
    exponent = at_least(at_most(y.cast("fpext", F64) * logarithm, 170), -170)
    n, biased = nearest(exponent, 1, 1023)
    power = series(exponent - n, [math.log(2) ** i / math.factorial(i) for i in range(9)])
    return (power * from_bits(biased << 52, power)).cast("fptrunc", x.type)


def pow(x: Expr, y: Expr) -> Expr:
    result = (_double_power if is_double(x) else _single_power)(fabs(x), y)
    is_whole = y == intrinsic("trunc", y)
    is_odd = is_whole & (y * 0.5 != intrinsic("trunc", y * 0.5))
    result = where(is_odd, flipped(result, bits(x)), result)
    result = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)
    stays_one = (fabs(x) == 1) & (fabs(y) == math.inf)
    return where((y == 0) | (x == 1) | stays_one, 1, result)


def hypot(x: Expr, y: Expr) -> Expr:
    """Scaled where a square would leave the range."""
    total, edge = fabs(x) + fabs(y), 2.0 ** (limits(x).maxexp * 3 // 8)

    def scale(step: float) -> Expr:
        return where(total > edge, 1 / step, where(total < 1 / edge, step, x.like(1)))

    a, b = x * scale(edge**2), y * scale(edge**2)
    result = sqrt(fma(a, a, b * b)) * scale(edge**-2)
    return where((fabs(x) == math.inf) | (fabs(y) == math.inf), math.inf, result)
