"""The circular functions and their inverses."""

import math

from minphi.kernels.compile.builder_code import Expr, where
from minphi.kernels.cpu.math import coefficients_code as fits
from minphi.kernels.cpu.math.huge_code import Reduced, unless_huge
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


def _sine(x: Expr, quadrant: Expr, r: Expr, _: Expr) -> Expr:
    is_odd, cosine = (quadrant & 1) == 1, fma(polynomial(r * r, fits.COS), r * r, 1)
    result = where(is_odd, cosine, odd_polynomial(r, fits.SIN))
    return flipped(result, (quadrant << (limits(x).bits - 2)) ^ bits(x))


def _cosine(x: Expr, quadrant: Expr, r: Expr, low: Expr) -> Expr:
    return _sine(x.like(0), quadrant + 1, r, low)


def _tangent(x: Expr, quadrant: Expr, r: Expr, low: Expr) -> Expr:
    near = r + fma(fma(polynomial(r * r, fits.TAN), r, low), r * r, low)
    return flipped(where((quadrant & 1) == 0, near, -1 / near), bits(x))


def _circular(name: str, x: Expr, write: Reduced) -> Expr:
    """From |x| = n pi / 2 + r. LLVM shares most of the work between sin and cos of one angle."""
    (n, quadrant), (first, second, third) = nearest(fabs(x), 2 / math.pi), words(x, PI / 2, 3)
    r = fma(n, -first, fabs(x))
    if name == "tan":  # it magnifies r's error, so r has a low word
        step, step_low = exact_product(n, -second)
        r, low = exact_sum(r, step)
        low = fma(n, -third, low + step_low)
    else:
        r, low = fma(n, -third, fma(n, -second, r)), x.like(0)
    return unless_huge(name, x, write(x, quadrant, r, low), write)


def sin(x: Expr) -> Expr:
    return _circular("sin", x, _sine)


def cos(x: Expr) -> Expr:
    return _circular("cos", x, _cosine)


def tan(x: Expr) -> Expr:
    return _circular("tan", x, _tangent)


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
