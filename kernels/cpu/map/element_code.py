"""Intrinsics with which the CPU loops evaluate a formula of any number of operands."""

import math
import platform

import numba
import numpy as np
from llvmlite import ir
from numba import int64, types, void

from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.aliases import Builder, Jitted, Value
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.compile.cpu_toolchain import cgutils, formula_compiler, primitive
from minphi.kernels.compile.formula_code import CompiledFormula
from minphi.kernels.compile.scalar_code import F32, I8, I16
from minphi.kernels.cpu.map import math_code
from minphi.kernels.cpu.map.gathering import LONG_FUNCTIONS
from minphi.kernels.cpu.map.schedule import ANY, NONE, UNIT, CpuVariant


class _HalfHardwareConverter(scalar.Converter):
    def from_float16(self, bits: Value) -> Value:
        return self.builder.fpext(self.builder.bitcast(bits, ir.HalfType()), F32)

    def to_float16(self, value: Value) -> Value:
        return self.builder.bitcast(self.builder.fptrunc(value, ir.HalfType()), I16)


_HAS_HALVES = has_feature("f16c") or platform.machine().lower() in ("aarch64", "arm64")
CpuConverter = _HalfHardwareConverter if _HAS_HALVES else scalar.Converter
add_compensated, settle = scalar.sum_functions(primitive, types, cgutils)
# `math` rounds to an integer, which cannot be NaN or huge. The GPU's result is a float.
_ROUNDING: dict[object, Jitted] = {math.floor: np.floor, math.ceil: np.ceil, math.trunc: np.trunc}
_SIMD = math_code.SUBSTITUTES if has_feature("fma") else {}
_compile = formula_compiler(_ROUNDING | {math.fmod: np.fmod} | _SIMD)


def element_functions(variant: CpuVariant) -> tuple[Jitted, Jitted]:
    """`evaluate` and `store_sum` for one variant."""
    body, formula = variant.body, _compile(variant.body)
    steps = [
        UNIT if step is NONE and not (operand.by_value or operand.summed) else step
        for step, operand in zip(variant.strides, body.operands, strict=True)
    ]
    gathered = variant._replace(strides=tuple(steps))

    @primitive(lambda cursor, *rest: void(cursor, cursor, *[int64] * 3, rest[-1]))
    def evaluate(
        b: Builder, at: Value, strides: Value, chosen: Value, start: Value, stop: Value, sums: Value
    ) -> None:
        """Runs the formula on a range of elements, and stores the full outputs.

        Element i's term is added to `sums[i]` for column sums, and otherwise to `sums[0]`.
        """
        args = [at, strides, start, stop, sums]
        if gathered == variant:
            return _emit_loop(b, variant, formula, args)
        with b.if_else(cgutils.is_not_null(b, chosen)) as branches:
            for branch, form in zip(branches, (gathered, variant), strict=True):
                with branch:
                    _emit_loop(b, form, formula, args)

    @primitive(void(int64, numba.from_dtype(scalar.arithmetic_dtype(body.dtype))))
    def store_sum(builder: Builder, address: Value, value: Value) -> None:
        stored = CpuConverter(builder).convert(value, body.dtype, body.operands[-1].dtype)
        builder.store(stored, builder.inttoptr(address, stored.type.as_pointer()), align=1)

    return evaluate, store_sum


def _emit_loop(b: Builder, variant: CpuVariant, call: CompiledFormula, args: list[Value]) -> None:
    body, convert = variant.body, CpuConverter(b).convert
    addresses, byte_strides = (cgutils.unpack_tuple(b, arg) for arg in args[:2])
    start, stop, sums = args[2:]

    def pointer(n: int, i: Value) -> Value:
        kind, step = scalar.storage_type(body.operands[n].dtype), variant.strides[n]
        if step is ANY:
            found = b.gep(b.inttoptr(addresses[n], I8.as_pointer()), [b.mul(i, byte_strides[n])])
            return b.bitcast(found, kind.as_pointer())
        first = b.inttoptr(addresses[n], kind.as_pointer())
        return first if step is NONE else b.gep(first, [i], inbounds=True)

    with cgutils.for_range(b, stop, start) as loop:
        values = []
        for n, operand in enumerate(body.operands[: body.inputs]):
            if operand.by_value:
                value = scalar.from_word(b, addresses[n], operand.dtype)
            else:
                value = _independent(b, b.load(pointer(n, loop.index), align=1), n, variant)
            values.append(convert(value, operand.dtype, body.dtype))
        results = call(b, values)
        for n, operand in enumerate(body.operands):
            if operand.summed:
                total = b.gep(sums, [loop.index]) if variant.by_columns else sums
                _add_to(b, total, results[operand.result or 0])
            elif operand.result is not None:
                value = convert(results[operand.result], body.dtype, operand.dtype)
                _independent(b, b.store(value, pointer(n, loop.index), align=1), n, variant)
        last_block = b.block
    if not LONG_FUNCTIONS.isdisjoint(body.calls):
        _interleave(b.module, last_block.terminator)


def _add_to(builder: Builder, total: Value, term: Value) -> None:
    """LLVM may spread the additions over SIMD lanes. Their order is fixed once compiled."""
    if isinstance(term.type, ir.IntType):
        builder.store(builder.add(builder.load(total), term), total)
    else:
        builder.store(builder.fadd(builder.load(total), term, flags=("reassoc", "nsz")), total)


def _interleave(module: ir.Module, loop_branch: Value) -> None:
    """Several vectors at a time, or each step of a long formula would wait for the last."""
    hint = module.add_metadata(["llvm.loop.interleave.count", scalar.I32(4)])
    loop = module.add_metadata([f"loop {len(module.metadata)}"])
    loop.operands = (loop, hint)  # a loop's node begins with itself
    loop_branch.set_metadata("llvm.loop", loop)


def _independent(builder: Builder, access: Value, operand: int, variant: CpuVariant) -> Value:
    """Tells LLVM that operands do not overlap, or it would run an in-place op without SIMD.

    An in-place store stays after the load that it overwrites, because it depends on its value.
    """
    metadata = builder.module.add_metadata
    domain = metadata(["operands"])
    scopes = [metadata([f"operand {n}", domain]) for n in range(len(variant.strides))]
    access.set_metadata("alias.scope", metadata([scopes.pop(operand)]))
    access.set_metadata("noalias", metadata(scopes))
    return access
