"""Intrinsics with which the CPU loops evaluate a formula of any number of operands."""

import math
import platform
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils, rewrites
from numba.core import ir as numba_ir
from numba.extending import intrinsic

from minphi.kernels.cpu import math_code
from minphi.kernels.cpu.elementwise import Step, Variant
from minphi.kernels.cpu.jit import inlined
from minphi.kernels.cpu.native import has_feature
from minphi.kernels.funcs import scalar_code as scalar
from minphi.kernels.funcs.formula_code import FormulaCompiler
from minphi.kernels.funcs.scalar_code import F32, I8, I16, Value


class _HalfHardwareConverter(scalar.Converter):
    def from_float16(self, bits: Value) -> Value:
        return self.builder.fpext(self.builder.bitcast(bits, ir.HalfType()), F32)

    def to_float16(self, value: Value) -> Value:
        return self.builder.bitcast(self.builder.fptrunc(value, ir.HalfType()), I16)


def converter(builder: Any) -> scalar.Converter:
    in_hardware = has_feature("f16c") or platform.machine().lower() in ("aarch64", "arm64")
    return _HalfHardwareConverter(builder) if in_hardware else scalar.Converter(builder)


@intrinsic
def add_in_any_order(_: Any, total: Any, term: Any) -> Any:
    """An addition that LLVM may spread over SIMD lanes. The order is fixed once compiled."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        if isinstance(total, types.Integer):
            return builder.add(*args)
        return builder.fadd(*args, flags=("reassoc", "nsz"))

    return total(total, total), emit


add_compensated, settle = scalar.compensated_sum_functions(intrinsic, types)


def _compile_call(dispatcher: Any, arguments: tuple[Any, ...]) -> Any:
    dispatcher.compile(arguments)
    return dispatcher.overloads[arguments]


# `math` rounds to an integer, which cannot be NaN or huge. The GPU's result is a float.
_ROUNDING = {math.floor: np.floor, math.ceil: np.ceil, math.trunc: np.trunc}
_SUBSTITUTES = _ROUNDING | (math_code.substitutes() if has_feature("fma") else {})
_formulas = FormulaCompiler(inlined, _compile_call, intrinsic, numba_ir, rewrites, _SUBSTITUTES)


def element_functions(variant: Variant) -> tuple[Any, Any]:
    """`evaluate` and `store_sum` for one variant."""
    body, dtype = variant.body, scalar.arithmetic_dtype(variant.body.dtype)
    value_type = numba.from_dtype(dtype)
    formula = _formulas.compile(body.formula, dtype, body.results)

    @intrinsic
    def evaluate(_: Any, cursor: Any, strides: Any, i: Any) -> Any:
        """Runs the formula on element i, stores the full outputs, and returns the term to sum."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            addresses, byte_strides = (cgutils.unpack_tuple(builder, arg) for arg in args[:2])
            convert = converter(builder).convert

            def pointer(n: int) -> Value:
                kind, step = scalar.storage_type(body.operands[n].dtype), variant.steps[n]
                if step is Step.ANY:
                    start = builder.inttoptr(addresses[n], I8.as_pointer())
                    found = builder.gep(start, [builder.mul(args[2], byte_strides[n])])
                    return builder.bitcast(found, kind.as_pointer())
                start = builder.inttoptr(addresses[n], kind.as_pointer())
                return builder.gep(start, [args[2]], inbounds=True) if step is Step.UNIT else start

            values = []
            for n, operand in enumerate(body.operands):
                if operand.by_value:
                    value = scalar.from_word(builder, addresses[n], operand.dtype)
                elif operand.result is None:
                    value = _independent(builder, builder.load(pointer(n), align=1), n, variant)
                else:
                    continue
                values.append(convert(value, operand.dtype, body.dtype))
            results = formula.call(context, builder, values)
            for n, operand in enumerate(body.operands):
                if operand.result is not None and not operand.summed:
                    value = convert(results[operand.result], body.dtype, operand.dtype)
                    _independent(builder, builder.store(value, pointer(n), align=1), n, variant)
            return results[body.operands[-1].result or 0]

        return value_type(cursor, cursor, int64), emit

    @intrinsic
    def store_sum(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            stored = converter(builder).convert(args[1], body.dtype, body.operands[-1].dtype)
            builder.store(stored, builder.inttoptr(args[0], stored.type.as_pointer()), align=1)

        return void(int64, value_type), emit

    return evaluate, store_sum


def _independent(builder: Any, access: Value, operand: int, variant: Variant) -> Value:
    """Tells LLVM that operands do not overlap, or it would run an in-place op without SIMD.

    An in-place store stays after the load that it overwrites, because it depends on its value.
    """
    metadata = builder.module.add_metadata
    domain = metadata(["operands"])
    scopes = [metadata([f"operand {n}", domain]) for n in range(len(variant.steps))]
    access.set_metadata("alias.scope", metadata([scopes.pop(operand)]))
    access.set_metadata("noalias", metadata(scopes))
    return access
