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

from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.compile.cpu_toolchain import inlined
from minphi.kernels.compile.formula_code import CompiledFormula, FormulaCompiler
from minphi.kernels.compile.scalar_code import F32, I8, I16, Value
from minphi.kernels.cpu.map import math_code
from minphi.kernels.cpu.map.gathering import LONG_FUNCTIONS
from minphi.kernels.cpu.map.launch import Step, Variant


class _HalfHardwareConverter(scalar.Converter):
    def from_float16(self, bits: Value) -> Value:
        return self.builder.fpext(self.builder.bitcast(bits, ir.HalfType()), F32)

    def to_float16(self, value: Value) -> Value:
        return self.builder.bitcast(self.builder.fptrunc(value, ir.HalfType()), I16)


def converter(builder: Any) -> scalar.Converter:
    in_hardware = has_feature("f16c") or platform.machine().lower() in ("aarch64", "arm64")
    return _HalfHardwareConverter(builder) if in_hardware else scalar.Converter(builder)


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
    steps = [
        Step.UNIT if step is Step.NONE and not (operand.by_value or operand.summed) else step
        for step, operand in zip(variant.steps, body.operands, strict=True)
    ]
    gathered = variant._replace(steps=tuple(steps))

    @intrinsic
    def evaluate(
        _: Any, cursor: Any, strides: Any, chosen: Any, start: Any, stop: Any, sums: Any
    ) -> Any:
        """Runs the formula on a range of elements, and stores the full outputs.

        Element i's term is added to `sums[i]` for column sums, and otherwise to `sums[0]`.
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            if gathered == variant:
                _emit_loop(context, builder, variant, formula, args)
                return
            with builder.if_else(cgutils.is_not_null(builder, args[2])) as branches:
                for branch, form in zip(branches, (gathered, variant), strict=True):
                    with branch:
                        _emit_loop(context, builder, form, formula, args)

        return void(cursor, cursor, int64, int64, int64, sums), emit

    @intrinsic
    def store_sum(_: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            stored = converter(builder).convert(args[1], body.dtype, body.operands[-1].dtype)
            builder.store(stored, builder.inttoptr(args[0], stored.type.as_pointer()), align=1)

        return void(int64, value_type), emit

    return evaluate, store_sum


def _emit_loop(context: Any, b: Any, variant: Variant, formula: CompiledFormula, args: Any) -> None:
    body, convert = variant.body, converter(b).convert
    addresses, byte_strides = (cgutils.unpack_tuple(b, arg) for arg in args[:2])
    start, stop, sums = args[3:]

    def pointer(n: int, i: Value) -> Value:
        kind, step = scalar.storage_type(body.operands[n].dtype), variant.steps[n]
        if step is Step.ANY:
            found = b.gep(b.inttoptr(addresses[n], I8.as_pointer()), [b.mul(i, byte_strides[n])])
            return b.bitcast(found, kind.as_pointer())
        first = b.inttoptr(addresses[n], kind.as_pointer())
        return b.gep(first, [i], inbounds=True) if step is Step.UNIT else first

    with cgutils.for_range(b, stop, start) as loop:
        values = []
        for n, operand in enumerate(body.operands):
            if operand.by_value:
                value = scalar.from_word(b, addresses[n], operand.dtype)
            elif operand.result is None:
                value = _independent(b, b.load(pointer(n, loop.index), align=1), n, variant)
            else:
                continue
            values.append(convert(value, operand.dtype, body.dtype))
        results = formula.call(context, b, values)
        for n, operand in enumerate(body.operands):
            if operand.summed:
                _add_to(
                    b,
                    b.gep(sums, [loop.index]) if variant.by_columns else sums,
                    results[operand.result or 0],
                )
            elif operand.result is not None:
                value = convert(results[operand.result], body.dtype, operand.dtype)
                _independent(b, b.store(value, pointer(n, loop.index), align=1), n, variant)
        last_block = b.block
    if body.calls_any(LONG_FUNCTIONS):
        _interleave(b.module, last_block.terminator)


def _add_to(builder: Any, total: Value, term: Value) -> None:
    """LLVM may spread the additions over SIMD lanes. Their order is fixed once compiled."""
    if isinstance(term.type, ir.IntType):
        builder.store(builder.add(builder.load(total), term), total)
    else:
        builder.store(builder.fadd(builder.load(total), term, flags=("reassoc", "nsz")), total)


def _interleave(module: Any, loop_branch: Any) -> None:
    """Several vectors at a time, or each step of a long formula would wait for the last."""
    hint = module.add_metadata(["llvm.loop.interleave.count", scalar.I32(4)])
    loop = module.add_metadata([f"loop {len(module.metadata)}"])
    loop.operands = (loop, hint)  # a loop's node begins with itself
    loop_branch.set_metadata("llvm.loop", loop)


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
