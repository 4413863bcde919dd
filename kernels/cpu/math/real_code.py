"""Arithmetic that the functions share, written once for float32 and float64."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from minphi.kernels.compile.builder_code import F64, I32, I64, Expr, Term, call_function, where

Fit: TypeAlias = tuple[Sequence[float], Sequence[float]]  # coefficients for float32 and float64
LN2 = Fraction("0.6931471805599453094172321214581765680755")
LN10 = Fraction("2.3025850929940456840179914546843642076011")
PI = Fraction("3.141592653589793238462643383279502884197169399375105820974945")


def is_double(x: Expr) -> bool:
    return x.type == F64


def limits(x: Expr) -> "np.finfo[Any]":
    return np.finfo(np.float64 if is_double(x) else np.float32)


def words(x: Expr, number: Fraction, count: int = 2) -> list[float]:
    """Floats of x's type, largest first, whose sum is nearest to the number."""
    first = float(limits(x).dtype.type(float(number)))
    return [first, *words(x, number - Fraction(first), count - 1)] if count else []


def short_words(x: Expr, number: Fraction) -> tuple[float, float]:
    """Two words, of which the first is so short that its product with an exponent is exact."""
    unit = 2 ** (limits(x).nmant - limits(x).nexp)
    high = Fraction(round(number * unit), unit)
    return float(high), float(number - high)


def intrinsic(name: str, x: Expr, *others: Term) -> Expr:
    values = [x.like(one).value for one in (x, *others)]
    name = f"llvm.{name}.f{limits(x).bits}"
    return Expr(x.builder, call_function(x.builder, name, x.type, *values))


def fma(x: Expr, factor: Term, term: Term) -> Expr:
    return intrinsic("fma", x, factor, term)


def fabs(x: Expr) -> Expr:
    return intrinsic("fabs", x)


def sqrt(x: Expr) -> Expr:
    return intrinsic("sqrt", x)


def at_most(x: Expr, limit: float) -> Expr:
    """NaN stays NaN."""
    return where(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    """NaN stays NaN."""
    return where(x < limit, limit, x)


def bits(x: Expr) -> Expr:
    return x.cast("bitcast", I64 if is_double(x) else I32)


def from_bits(pattern: Expr, model: Expr) -> Expr:
    return pattern.cast("bitcast", model.type)


def flipped(x: Expr, sign: Expr) -> Expr:
    """-x where the top bit of the integer `sign` is set. It is a step shorter than copysign."""
    return from_bits(bits(x) ^ (sign & bits(x.like(-0.0))), x)


def nearest(x: Expr, factor: float, offset: int = 0) -> tuple[Expr, Expr]:
    """The whole number n nearest to x * factor, and an integer whose low bits are n + offset."""
    rounder = 1.5 * 2.0 ** limits(x).nmant + offset  # a sum with it has no bits for a fraction
    total = fma(x, factor, rounder)
    return total - rounder, bits(total)


def exact_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    total = larger + smaller
    return total, smaller - (total - larger)


def exact_product(x: Expr, y: Term) -> tuple[Expr, Expr]:
    product = x * y
    return product, fma(x, y, -product)


def series(x: Expr, coefficients: Sequence[float]) -> Expr:
    """A long one has its small terms in two chains, odd and even, which run side by side."""
    first, rest = coefficients[:-1], x.like(coefficients[-1])
    if len(coefficients) > 9:
        first, square = coefficients[:3], x * x
        rest = fma(series(square, coefficients[4::2]), x, series(square, coefficients[3::2]))
    for coefficient in reversed(first):
        rest = fma(rest, x, coefficient)
    return rest


def polynomial(x: Expr, fit: Fit) -> Expr:
    return series(x, fit[is_double(x)])


def odd_polynomial(x: Expr, fit: Fit) -> Expr:
    """x + x^3 P(x^2)"""
    square = x * x
    return fma(polynomial(square, fit) * square, x, x)
