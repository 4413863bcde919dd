"""The circular functions and their inverses."""

import math

from minphi.kernels.compile.builder_code import Expr, where
from minphi.kernels.cpu.math import coefficients_code as fits
from minphi.kernels.cpu.math.huge_code import unless_huge
from minphi.kernels.cpu.math.real_code import (
    PI,
    bits,
    exact_product,
    exact_sum,
    fabs,
    flipped,
    fma,
    limits,
    nearest,
    odd_polynomial,
    polynomial,
    sqrt,
    words,
)


def _sine(x: Expr, quarter_turns: int, sign: Expr) -> Expr:
    """Of |x| and some quarter turns, from |x| = n pi / 2 + r. sin and cos of one x share most."""
    r = fabs(x)
    n, quadrant = nearest(r, 2 / math.pi)
    for word in words(x, PI / 2, 3):
        r = fma(n, -word, r)
    cosine = fma(polynomial(r * r, fits.COS), r * r, 1)
    result = where((quadrant & 1) == quarter_turns, odd_polynomial(r, fits.SIN), cosine)
    return flipped(result, ((quadrant + quarter_turns) << (limits(x).bits - 2)) ^ sign)


def sin(x: Expr) -> Expr:
    return unless_huge("sin", x, _sine(x, 0, bits(x)))


def cos(x: Expr) -> Expr:
    return unless_huge("cos", x, _sine(x, 1, bits(x.like(0))))


def tan(x: Expr) -> Expr:
    """As in `_sine`, but r needs a low word."""
    (n, quadrant), (first, second, third) = nearest(fabs(x), 2 / math.pi), words(x, PI / 2, 3)
    step, step_low = exact_product(n, -second)
    r, low = exact_sum(fma(n, -first, fabs(x)), step)
    low, square = fma(n, -third, low + step_low), r * r
    near = r + fma(fma(polynomial(square, fits.TAN), r, low), square, low)
    return unless_huge("tan", x, flipped(where((quadrant & 1) == 0, near, -1 / near), bits(x)))


def _turned(quarter_turns: Expr, angle: Expr) -> Expr:
    high, low = words(angle, PI / 2)
    return fma(quarter_turns, high, fma(quarter_turns, low, angle))


def atan(x: Expr) -> Expr:
    size = fabs(x)
    angle = odd_polynomial(where(size > 1, -1 / size, size), fits.ATAN)
    return flipped(_turned(where(size > 1, x.like(1), 0), angle), bits(x))


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = fabs(y), fabs(x)
    is_steep = rise > run
    slope = where(is_steep, -run, rise) / where(is_steep, rise, run)
    slope = where(rise == run, where(run == 0, run, 1), slope)  # two zeros, or two infinities
    quarter_turns = where(is_steep, 1, where(bits(x) < 0, x.like(2), 0))
    angle = odd_polynomial(flipped(slope, bits(x)), fits.ATAN)
    return flipped(_turned(quarter_turns, angle), bits(y))


def _arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Whether |x| > 1/2. If so, acos |x|, which is 2 asin sqrt((1 - |x|) / 2); if not, asin |x|."""
    is_far, half_gap = fabs(x) > 0.5, fma(fabs(x), -0.5, 0.5)
    square, lead = where(is_far, half_gap, x * x), where(is_far, sqrt(half_gap) * 2, fabs(x))
    return is_far, fma(polynomial(square, fits.ASIN) * square, lead, lead)


def asin(x: Expr) -> Expr:
    is_far, angle = _arcsine(x)
    return flipped(where(is_far, _turned(x.like(1), -angle), angle), bits(x))


def acos(x: Expr) -> Expr:
    is_far, angle = _arcsine(x)
    angle, quarter_turns = flipped(angle, bits(x)), where(x < 0, x.like(2), 0)
    return _turned(where(is_far, quarter_turns, 1), where(is_far, angle, -angle))
