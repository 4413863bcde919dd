"""Conversions between dtypes on the CPU, and the kernel that stores finished sums."""

import platform

from llvmlite import ir

from minphi.core.dtypes import DType
from minphi.kernels.compile.aliases import Value
from minphi.kernels.compile.builder_code import F32, I16, I64, Function
from minphi.kernels.compile.cpu import ENTRY, Source, has_feature
from minphi.kernels.compile.scalar_code import Converter, storage_type


class _HalfHardwareConverter(Converter):
    def from_float16(self, bits: Value) -> Value:
        return self.builder.fpext(self.builder.bitcast(bits, ir.HalfType()), F32)

    def to_float16(self, value: Value) -> Value:
        return self.builder.bitcast(self.builder.fptrunc(value, ir.HalfType()), I16)


_HAS_HALVES = has_feature("f16c") or platform.machine().lower() in ("aarch64", "arm64")
CpuConverter = _HalfHardwareConverter if _HAS_HALVES else Converter


def build_store(dtypes: tuple[DType, DType]) -> Source:
    """A function of some values, their count, and the address and byte stride of a copy."""
    given, stored = map(storage_type, dtypes)
    f = Function(ir.Module(), ENTRY, [given.as_pointer(), I64, I64, I64])
    (values, count, address, stride), convert = f.arguments, CpuConverter(f.builder)
    for is_dense in f.branches(stride == dtypes[1].itemsize):
        with f.range(0, count) as i:
            first = address if is_dense else address + i * stride
            place = first.pointer_to(stored).at(i if is_dense else 0)
            place.store(convert(values[i], *dtypes), align=1)
    f.leave()
    return Source((str(f.module),))
