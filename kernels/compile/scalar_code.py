"""LLVM IR for single values: dtypes, conversions and compensated sums, on either backend.

Numba has no half types on the CPU, so on both backends they are held as 16-bit integers.
"""

import math

import numpy as np
from llvmlite import ir

from minphi.core.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, DType
from minphi.kernels.compile.aliases import Builder, IrType, Value
from minphi.kernels.compile.builder_code import F32, F64, I8, I16, I32, I64, Expr, Function, where


def storage_type(dtype: DType) -> IrType:
    return {FLOAT32: F32, FLOAT64: F64}.get(dtype) or ir.IntType(8 * dtype.itemsize)


def splat(builder: Builder, value: Value, lanes: int) -> Value:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def from_word(word: Expr, dtype: DType) -> Expr:
    """A number that was passed by value in a 64-bit integer's place."""
    return word.cast("bitcast", storage_type(dtype))


class Converter:
    """Converts between dtypes with integer arithmetic. Backends override what hardware can do."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __call__(self, value: Expr, source: DType, target: DType) -> Expr:
        return Expr(self.builder, self.convert(value.value, source, target))

    def convert(self, value: Value, source: DType, target: DType) -> Value:
        b = self.builder
        if source == target:
            return value
        if source in HALVES:
            wide = self.from_bfloat16(value) if source == BFLOAT16 else self.from_float16(value)
            return self.convert(wide, FLOAT32, target)
        if source == BOOL or target == BOOL:
            compare = b.fcmp_unordered if source in FLOATS else b.icmp_unsigned
            flag = b.zext(compare("!=", value, value.type(0)), I8)
            return flag if target == BOOL else self.convert(flag, np.dtype(np.uint8), target)
        if target in HALVES:
            if source == FLOAT64:
                value, source = self._round_to_odd(value), FLOAT32
            single = self.convert(value, source, FLOAT32)
            return self.to_bfloat16(single) if target == BFLOAT16 else self.to_float16(single)

        kind, grows = storage_type(target), target.itemsize > source.itemsize
        if source in FLOATS:
            if target in FLOATS:
                return (b.fpext if grows else b.fptrunc)(value, kind)
            return self._saturate(value, target)
        if target in FLOATS:
            return (b.sitofp if source.kind == "i" else b.uitofp)(value, kind)
        return ((b.sext if source.kind == "i" else b.zext) if grows else b.trunc)(value, kind)

    def from_bfloat16(self, bits: Value) -> Value:
        b = self.builder
        return b.bitcast(b.shl(b.zext(bits, I32), I32(16)), F32)

    def to_bfloat16(self, value: Value) -> Value:
        b = self.builder
        rounded = self._shift_to_even(b.bitcast(value, I32), 16)
        return b.select(b.fcmp_unordered("uno", value, value), I16(0x7FC0), b.trunc(rounded, I16))

    def from_float16(self, bits: Value) -> Value:
        b = self.builder
        word = b.zext(bits, I32)
        magnitude = b.and_(word, I32(0x7FFF))
        is_special = b.icmp_unsigned(">=", magnitude, I32(0x7C00))
        bias = b.select(is_special, I32(224 << 23), I32(112 << 23))
        normal = b.add(b.shl(magnitude, I32(13)), bias)
        subnormal = b.bitcast(b.fmul(b.sitofp(magnitude, F32), F32(2.0**-24)), I32)
        unsigned = b.select(b.icmp_unsigned("<", magnitude, I32(0x400)), subnormal, normal)
        return b.bitcast(b.or_(unsigned, b.shl(b.xor(word, magnitude), I32(16))), F32)

    def to_float16(self, value: Value) -> Value:
        b = self.builder
        word = b.bitcast(value, I32)
        magnitude = b.and_(word, I32(0x7FFFFFFF))
        result = self._shift_to_even(b.sub(magnitude, I32(112 << 23)), 13)
        # Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the adder rounds.
        above_half = b.bitcast(b.fadd(b.bitcast(magnitude, F32), F32(0.5)), I32)
        for test, limit, instead in (
            ("<", 113 << 23, b.sub(above_half, I32(126 << 23))),
            (">=", 143 << 23, I32(0x7C00)),
            (">", 255 << 23, I32(0x7E00)),
        ):
            result = b.select(b.icmp_unsigned(test, magnitude, I32(limit)), instead, result)
        return b.trunc(b.or_(result, b.lshr(b.xor(word, magnitude), I32(16))), I16)

    def _shift_to_even(self, word: Value, bits: int) -> Value:
        b = self.builder
        is_odd = b.and_(b.lshr(word, I32(bits)), I32(1))
        return b.lshr(b.add(b.add(word, I32((1 << bits - 1) - 1)), is_odd), I32(bits))

    def _round_to_odd(self, value: Value) -> Value:
        """A float32 from which rounding to a half type gives what rounding the float64 would."""
        b = self.builder
        single = b.fptrunc(value, F32)
        back = b.fpext(single, F64)
        grew = b.icmp_unsigned(">", b.bitcast(back, I64), b.bitcast(value, I64))
        truncated = b.sub(b.bitcast(single, I32), b.zext(grew, I32))
        odd = b.bitcast(b.or_(truncated, I32(1)), F32)
        return b.select(b.fcmp_ordered("!=", back, value), odd, single)

    def _saturate(self, value: Value, target: DType) -> Value:
        b, limits, kind = self.builder, np.iinfo(target), storage_type(target)
        result = (b.fptosi if target.kind == "i" else b.fptoui)(value, kind)
        above = value.type(math.ldexp(1, int(limits.max).bit_length()))
        result = b.select(b.fcmp_ordered(">=", value, above), kind(int(limits.max)), result)
        below = b.fcmp_ordered("<=", value, value.type(float(limits.min)))
        result = b.select(below, kind(int(limits.min)), result)
        return b.select(b.fcmp_unordered("uno", value, value), kind(0), result)


class Total:
    """A compensated sum, kept behind two pointers."""

    def __init__(self, total: Expr, error: Expr) -> None:
        self._total, self._error = total, error

    @staticmethod
    def on_stack(f: Function, kind: IrType) -> "Total":
        total = Total(f.array(kind, 1), f.array(kind, 1))
        total.clear()
        return total

    def clear(self) -> None:
        self._total[0] = self._error[0] = 0

    def plain(self) -> Expr:
        """This and `set` pass the error by."""
        return self._total[0]

    def set(self, value: Expr) -> None:
        self._total[0] = value

    def add(self, term: Expr) -> None:
        """Knuth's two-sum: the error gains what rounding took from the new total."""
        old = self._total[0]
        self._total[0] = new = old + term
        if term.is_float:
            from_term = new - old
            self._error[0] += (old - (new - from_term)) + (term - from_term)

    def absorb(self, other: "Total") -> None:
        self.add(other._total[0])
        self._error[0] += other._error[0]

    def scale(self, factor: Expr) -> None:
        self._total[0] *= factor
        self._error[0] *= factor

    def settled(self) -> Expr:
        """Once the total is infinite, the error is NaN."""
        total, error = self._total[0], self._error[0]
        return where(error != error, total, total + error)
