"""pow, exp, log and tanh without calls or branches, so that the loops around them vectorise.

All work in float64. That leaves float32 precision to spare, and a float64 result carries a second,
low word. Either way the result is within one unit in the last place. float64 tanh is the
exception: it is the C library's.
"""

import math
import struct
from collections.abc import Callable
from fractions import Fraction

from minphi.kernels.compile.aliases import Builder, Value
from minphi.kernels.compile.builder_code import F64, I1, I64, call_function

_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10  # 32 bits; the rest
_TWO_THIRDS_LOW = float(Fraction(2, 3) - Fraction(2 / 3))
_ROUNDER = 1.5 * 2.0**52  # added to a number, it leaves the nearest integer in the low bits
(_SQRT_HALF_BITS,) = struct.unpack("q", struct.pack("d", math.sqrt(0.5)))


def _operator(method: str, *first: str, swap: bool = False) -> Callable[..., Value]:
    def apply(self: "_Real", other: Value) -> Value:
        pair = self.value, self.of(other).value
        result = getattr(self.builder, method)(*first, *(pair[::-1] if swap else pair))
        return result if first else self.of(result)

    return apply


class _Real:
    """A float64 in LLVM IR, with operators."""

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    __add__, __mul__, __truediv__ = _operator("fadd"), _operator("fmul"), _operator("fdiv")
    __sub__, __rsub__ = _operator("fsub"), _operator("fsub", swap=True)
    __lt__, __gt__ = _operator("fcmp_ordered", "<"), _operator("fcmp_ordered", ">")
    equals, differs = _operator("fcmp_ordered", "=="), _operator("fcmp_unordered", "!=")

    def of(self, other: Value) -> "_Real":
        if isinstance(other, _Real):
            return other
        return _Real(self.builder, F64(other) if isinstance(other, int | float) else other)

    def call(self, name: str, *others: Value) -> "_Real":
        values = [self.of(one).value for one in (self, *others)]
        return self.of(call_function(self.builder, name, F64, *values))

    def fma(self, factor: Value, term: Value) -> "_Real":
        return self.call("llvm.fma.f64", factor, term)

    def unless(self, condition: Value, instead: Value) -> "_Real":
        return self.of(self.builder.select(condition, self.of(instead).value, self.value))

    def with_bits(self, change: Callable[[Value], Value]) -> "_Real":
        return self.of(self.builder.bitcast(change(self.builder.bitcast(self.value, I64)), F64))

    def polynomial(self, coefficients: list[float]) -> "_Real":
        """Odd and even terms apart, which halves the chain of dependent steps."""
        square, halves = self * self, []
        for part in (coefficients[1::2], coefficients[::2]):
            halves.append(self.of(part[-1]))
            for coefficient in part[-2::-1]:
                halves[-1] = halves[-1].fma(square, coefficient)
        return halves[0].fma(self, halves[1])


def _sum(larger: _Real, smaller: _Real) -> tuple[_Real, _Real]:
    total = larger + smaller
    return total, smaller - (total - larger)


def _product(a: _Real, b: _Real | float) -> tuple[_Real, _Real]:
    product = a * b
    return product, a.fma(b, product * -1)


def _log_words(x: _Real, is_double: bool) -> tuple[_Real, _Real]:
    """For x = m 2^k with m near 1, log x = k log 2 + 2 atanh(s), where s = (m - 1) / (m + 1)."""
    b, is_tiny = x.builder, x < 2.0**-1000 if is_double else I1(0)
    scaled = x.unless(is_tiny, x * 2.0**64)
    moved = scaled.with_bits(lambda bits: b.add(bits, I64((1023 << 52) - _SQRT_HALF_BITS)))
    biased = moved.with_bits(lambda bits: b.or_(b.lshr(bits, I64(52)), I64(1075 << 52)))
    k = biased - x.of(2.0**52 + 1023).unless(is_tiny, 2.0**52 + 1023 + 64)
    f = moved.with_bits(lambda bits: b.add(b.and_(bits, I64(2**52 - 1)), I64(_SQRT_HALF_BITS))) - 1
    if is_double:
        divisor, divisor_low = _sum(x.of(2), f)
        inverse = x.of(1) / divisor
        s = f * inverse
        s_low = ((s * -1).fma(divisor, f) - s * divisor_low) * inverse
        square, square_low = _product(s, s)
        cube, cube_low = _product(square, s)
        term, term_low = _product(cube, 2 / 3)
        term_low += cube.fma(_TWO_THIRDS_LOW, square_low.fma(s, cube_low) * (2 / 3))
        rest = (cube * square) * square.polynomial([2 / n for n in range(5, 27, 2)])
        high, first_low = _sum(s * 2, term)
        high, second_low = _sum(k * _LN2_HIGH, high)
        low = k.fma(_LN2_LOW, first_low + second_low) + (s_low * 2) * square.fma(square + 1, 1)
        high, low = _sum(high, (low + term_low) + rest)
    else:
        s = f / (f + 2)
        series = (s * s).polynomial([2 / n for n in range(1, 15, 2)])
        high, low = s.fma(series, k * math.log(2)), x.of(0)
    return high.unless(x.equals(0), -math.inf).unless(b.not_(x < math.inf), x), low


def _exp(x: _Real, is_double: bool, low: Value = 0) -> _Real:
    """e^x = 2^n e^r, where n is an integer and r is small."""
    b, limit = x.builder, 750 if is_double else 120
    low = x.of(low).unless(b.not_(x.call("llvm.fabs.f64") < limit), 0)
    x = x.unless(x > limit, limit).unless(x < -limit, -limit)
    n = x.fma(1 / math.log(2), _ROUNDER) - _ROUNDER

    def power_of_two(n: _Real) -> _Real:
        return (n + (_ROUNDER + 1023)).with_bits(lambda bits: b.shl(bits, I64(52)))

    if not is_double:
        r = n.fma(-math.log(2), x)
        return r.polynomial([1 / math.factorial(i) for i in range(10)]) * power_of_two(n)
    r, r_low = _sum(n.fma(-_LN2_HIGH, x), n.fma(-_LN2_LOW, low))
    high, high_low = _sum(x.of(1), r)
    rest = r.polynomial([1 / math.factorial(i) for i in range(2, 15)])
    half = n.fma(0.5, _ROUNDER) - _ROUNDER  # 2^n itself may be out of range
    result = high + (r * r).fma(rest, r_low.fma(high, high_low))
    return result * power_of_two(half) * power_of_two(n - half)


def _log(x: _Real, is_double: bool) -> _Real:
    return _log_words(x.call("llvm.fabs.f64"), is_double)[0].unless(x < 0, math.nan)


def _pow(x: _Real, y: _Real, is_double: bool) -> _Real:
    b, size = x.builder, x.call("llvm.fabs.f64")
    high, low = _log_words(size, is_double)
    exponent, exponent_low = _product(y, high)
    result = _exp(exponent, is_double, y.fma(low, exponent_low))
    is_whole, half = y.equals(y.call("llvm.trunc.f64")), y * 0.5
    is_odd = b.and_(is_whole, half.differs(half.call("llvm.trunc.f64")))
    result = result.unless(is_odd, result.call("llvm.copysign.f64", x))
    result = result.unless(b.and_(b.and_(x < 0, x > -math.inf), b.not_(is_whole)), math.nan)
    stays_one = b.and_(size.equals(1), y.call("llvm.fabs.f64").equals(math.inf))
    return result.unless(b.or_(b.or_(y.equals(0), x.equals(1)), stays_one), 1)


def _tanh(x: _Real, is_double: bool) -> _Real:
    if is_double:
        return x.call("tanh")
    e = _exp(x * 2, is_double)
    return ((e - 1) / (e + 1)).unless(x.call("llvm.fabs.f64") < 1e-4, x)
