"""Logarithms, and the inverse hyperbolic functions that are made of them.

Each splits its argument into 2^k (1 + f), where k is whole and 1 + f is from sqrt(1/2) to sqrt(2).
"""

import math
from fractions import Fraction

from minphi.kernels.compile.builder_code import Expr, Term, larger, where
from minphi.kernels.cpu.math import coefficients_code as fits
from minphi.kernels.cpu.math.real_code import (
    LN2,
    LN10,
    bits,
    fabs,
    flipped,
    fma,
    from_bits,
    limits,
    polynomial,
    short_words,
    sqrt,
    words,
)


def _split_normal(x: Expr, shift: Term = 0) -> tuple[Expr, Expr]:
    """k - shift, and f."""
    width, least = limits(x).nmant, bits(x.like(math.sqrt(0.5)))
    moved = bits(x) + (bits(x.like(1)) - least)
    # AVX2 cannot convert 64-bit integers, so the exponent becomes the low bits of a float.
    biased = from_bits((moved >> width) | bits(x.like(2.0**width)), x)
    k = biased - (x.like(shift) + (2.0**width + limits(x).maxexp - 1))
    return k, from_bits((moved & (2**width - 1)) + least, x) - 1


def split(x: Expr) -> tuple[Expr, Expr]:
    """k and f."""
    is_tiny = x < float(limits(x).tiny)
    return _split_normal(where(is_tiny, x * 2.0**64, x), where(is_tiny, x.like(64), 0))


def _joined(k: Expr, f: Expr, log_base: Fraction = Fraction(1)) -> Expr:
    """Only the last sum rounds by much, so a result that is a whole number is exact."""
    k_high, k_low = short_words(k, LN2 / log_base)
    f_high, f_low = words(f, 1 / log_base)
    high = fma(f, f_high, k * k_high)
    low = fma(f, f_high, k * k_high - high)
    low = fma(k, k_low, low) if k_low else low
    curve = polynomial(f, fits.LOG) * f
    return high + fma(fma(curve, f_high, f_low) if f_low else curve, f, low)


def _in_domain(x: Expr, result: Expr) -> Expr:
    """The result, where x is positive and finite."""
    return where(x <= 0, where(x == 0, x.like(-math.inf), math.nan), where(x < math.inf, result, x))


def log(x: Expr) -> Expr:
    return _in_domain(x, _joined(*split(x)))


def log2(x: Expr) -> Expr:
    return _in_domain(x, _joined(*split(x), LN2))


def log10(x: Expr) -> Expr:
    return _in_domain(x, _joined(*split(x), LN10))


def _log1p(x: Expr, shift: Term = 0) -> Expr:
    """log(1 + x) - shift log(2). What 1 + x loses to rounding is put back into f."""
    total = x + 1
    k, f = _split_normal(total, shift)
    inverse_scale = from_bits(larger(bits(f + 1) - bits(total) + bits(x.like(1)), 0), x)
    return _in_domain(total, _joined(k, fma(x - (total - 1), inverse_scale, f)))


def log1p(x: Expr) -> Expr:
    return where(x == 0, x, _log1p(x))


def _log1p_or_doubled(x: Expr, near: Expr) -> Expr:
    """log(1 + near), or log(2x) where they are the same and `near` may have overflowed."""
    is_far = x > 2.0**30
    return _log1p(where(is_far, x - 1, near), where(is_far, x.like(-1), 0))


def asinh(x: Expr) -> Expr:
    size = fabs(x)
    near = fma(size / (sqrt(fma(x, x, 1)) + 1), size, size)
    return flipped(_log1p_or_doubled(size, near), bits(x))


def acosh(x: Expr) -> Expr:
    over = x - 1
    near = over + sqrt(fma(over, over, over + over))
    return where(x < 1, math.nan, _log1p_or_doubled(x, near))


def atanh(x: Expr) -> Expr:
    size = fabs(x)
    twice, gap = size + size, 1 - size
    near = where(size < 0.5, fma(twice / gap, size, twice), twice / gap)
    return flipped(_log1p(near) * 0.5, bits(x))
