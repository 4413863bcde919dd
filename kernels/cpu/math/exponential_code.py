"""Exponentials, and the hyperbolic and error functions.

e^x is split into 2^n e^r, where n is whole and |r| <= log(2) / 2.
"""

import math

from minphi.kernels.compile.builder_code import Expr, larger, where
from minphi.kernels.cpu.math import coefficients_code as fits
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
    is_double,
    limits,
    nearest,
    odd_polynomial,
    polynomial,
    series,
    words,
)

_LOG2_E = float(1 / LN2)


def _bias(x: Expr) -> int:
    return limits(x).maxexp - 1


def _power_of_two(biased: Expr, model: Expr) -> Expr:
    return from_bits(biased << limits(model).nmant, model)


def _clamped(x: Expr, unit: float) -> Expr:
    """To where 2^(x / unit) is long since zero or infinite."""
    limit = round(1.5 * _bias(x) * unit)
    return at_least(at_most(x, limit), -limit)


def scaled(x: Expr, twice_biased: Expr) -> Expr:
    """x 2^n, in two steps, since 2^n itself may be out of range."""
    half = twice_biased >> 1
    return x * _power_of_two(half, x) * _power_of_two(twice_biased - half, x)


def _split(x: Expr, offset: int) -> tuple[Expr, Expr, Expr]:
    """n + offset in an integer's low bits, and r as an exact word and a small one."""
    (n, biased), (high, low) = nearest(x, _LOG2_E, offset), words(x, LN2)
    return biased, fma(n, -high, x), n * -low


def _reduced(x: Expr, offset: int) -> tuple[Expr, Expr]:
    """n + offset in an integer's low bits, and r."""
    (n, biased), (high, low) = nearest(x, _LOG2_E, offset), words(x, LN2)
    return biased, fma(n, -low, fma(n, -high, x))


def _slope(r: Expr) -> Expr:
    """(e^r - 1) / r"""
    return fma(polynomial(r, fits.EXP), r, 1)


def exp(x: Expr) -> Expr:
    biased, r = _reduced(_clamped(x, math.log(2)), 2 * _bias(x))
    return scaled(fma(_slope(r), r, 1), biased)


def exp2(x: Expr) -> Expr:
    x = _clamped(x, 1)
    n, biased = nearest(x, 1, 2 * _bias(x))
    return scaled(fma(polynomial(x - n, fits.EXP2), x - n, 1), biased)


def expm1(x: Expr) -> Expr:
    """Half of the result comes first, since 2^n may be infinite where the result is not."""
    clamped = at_least(at_most(x, (_bias(x) + 1.25) * math.log(2)), -40)
    biased, high, low = _split(clamped, _bias(x) - 1)
    r, scale = high + low, _power_of_two(biased, x)
    rest = fma(polynomial(r, fits.EXPM1), r * r, low)
    half = fma(scale, rest, fma(scale, high, scale - 0.5))
    return where(fabs(x) < 2.0**-60, x, half + half)


def _hyperbolic(size: Expr, sign: int) -> Expr:
    """(e^x + sign e^-x) / 2, from the even and odd terms of e^r. Half comes first, as in expm1."""
    bias, shift = _bias(size), limits(size).nmant
    biased, high, low = _split(at_most(size, (bias + 2.25) * math.log(2)), bias - 2)
    up = _power_of_two(biased, size)
    down = from_bits(larger(bits(up).like((2 * bias - 4) << shift) - bits(up), 0), size) * sign
    r, terms = high + low, fits.EXPM1[is_double(size)]
    square = r * r
    even = series(square, terms[::2]) * square
    odd = fma(series(square, terms[1::2]) * r, square, low)
    (level, level_low), slope = exact_sum(up, down), up - down
    half = fma(slope, high, level) + fma(level, even, fma(slope, odd, level_low))
    return half + half


def sinh(x: Expr) -> Expr:
    return where(fabs(x) < 2.0**-60, x, flipped(_hyperbolic(fabs(x), -1), bits(x)))


def cosh(x: Expr) -> Expr:
    return _hyperbolic(fabs(x), 1)


def tanh(x: Expr) -> Expr:
    size = at_most(fabs(x), 20)
    biased, r = _reduced(size + size, _bias(x))
    scale = _power_of_two(biased, x)
    far = 1 - 2 / fma(_slope(r), r * scale, scale + 1)
    return flipped(where(size < 1, odd_polynomial(size, fits.TANH), far), bits(x))


def erf(x: Expr) -> Expr:
    size = at_most(fabs(x), 6 if is_double(x) else 4)
    near = fma(polynomial(size * size, fits.ERF), size, size)
    root = polynomial(size - 1, fits.ERF_TAIL)  # erfc itself falls too fast for a short polynomial
    far = fma(root * root, -(root * root), 1)
    return flipped(where(size < 1, near, far), bits(x))


def erfc(x: Expr) -> Expr:
    size = at_most(fabs(x), 27.3 if is_double(x) else 10.1)
    square, square_low = exact_product(size, -size)
    biased, high, low = _split(square, 2 * _bias(x))
    r, w = high + (low + square_low), size / (size + 3)
    rise, tilt = _slope(r) * r, polynomial(w - 0.5, fits.ERFC) * w
    tail = scaled((fma(rise, tilt, rise) + tilt + 1) / fma(size, 2, 1), biased)
    return where(x < 0, 2 - tail, tail)
