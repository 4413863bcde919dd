"""GPU instructions, as LLVM IR for NVVM."""

from collections.abc import Sequence

from llvmlite import ir

from minphi.kernels.compile.aliases import Builder, IrType, Value
from minphi.kernels.compile.builder_code import (
    F32,
    I1,
    I16,
    I32,
    I64,
    VOID,
    Expr,
    Function,
    call_function,
)
from minphi.kernels.compile.cuda_toolchain import target_capability
from minphi.kernels.compile.scalar_code import Converter

ALL_LANES = 0xFFFFFFFF
GLOBAL, _SHARED = 1, 3  # address spaces
_BUTTERFLY = 3  # a shuffle's mode


def asm(builder: Builder, returns: IrType, text: str, constraints: str, *args: Value) -> Value:
    """Inline PTX. One that names memory among its constraints is neither moved nor dropped."""
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.asm(kind, text, constraints, args, side_effect="memory" in constraints)


class GpuConverter(Converter):
    def from_float16(self, bits: Value) -> Value:
        return asm(self.builder, F32, "cvt.f32.f16 $0, $1;", "=f,h", bits)

    def to_float16(self, value: Value) -> Value:
        return asm(self.builder, I16, "cvt.rn.f16.f32 $0, $1;", "=h,f", value)

    def to_bfloat16(self, value: Value) -> Value:
        if target_capability() < (8, 0):
            return super().to_bfloat16(value)
        return asm(self.builder, I16, "cvt.rn.bf16.f32 $0, $1;", "=h,f", value)


def wait_for_previous_kernel(builder: Builder) -> None:
    """Starts every kernel: from sm_90, a launch may overlap the end of the one before it."""
    if target_capability() >= (9, 0):
        asm(builder, VOID, "griddepcontrol.wait; griddepcontrol.launch_dependents;", "~{memory}")


def register(f: Function, name: str, kind: IrType = I32) -> Expr:
    """A special one, such as `tid.x`."""
    return f.call(f"llvm.nvvm.read.ptx.sreg.{name}", I32).cast("zext", kind)


def parameter_at(f: Function, offset: Expr, kind: IrType, position: int = 0) -> Expr:
    """An integer within one of the kernel's parameters, which LLVM would copy whole to index."""
    text = (
        f"{{ .reg .u64 at; mov.u64 at, {f.definition.name}_param_{position}; add.u64 at, at, $1; "
    )
    text += f"ld.param.u{kind.width} $0, [at]; }}"
    constraints = "=l,l" if kind == I64 else "=r,l"
    return Expr(f.builder, asm(f.builder, kind, text, constraints, offset.cast("zext", I64).value))


def prefetch(pointer: Expr) -> None:
    """Into L2, which takes no register."""
    asm(pointer.builder, VOID, "prefetch.global.L2 [$0];", "l,~{memory}", pointer.address().value)


def barrier(f: Function) -> None:
    f.call("llvm.nvvm.barrier0", VOID)


def shared_array(f: Function, kind: IrType, length: int) -> Expr:
    name = f.module.get_unique_name("shared")
    memory = ir.GlobalVariable(f.module, ir.ArrayType(kind, length), name, _SHARED)
    memory.linkage, memory.align = "internal", 16
    memory.initializer = memory.value_type(ir.Undefined)
    return Expr(f.builder, memory).cast("bitcast", kind.as_pointer(_SHARED))


def exchange(f: Function, value: Expr, bit: Expr | int) -> Expr:
    """The value of the lane whose number differs in this bit. The whole warp must take part."""
    whole = value.cast("bitcast", ir.IntType(8 * size_of(value.type)))
    if (bits := whole.type.width // 2) >= 32:
        halves = [half.cast("trunc", ir.IntType(bits)) for half in (whole, whole >> bits)]
        low, high = (exchange(f, half, bit).cast("zext", whole.type) for half in halves)
        return (low | high << bits).cast("bitcast", value.type)
    word = whole.cast("zext", I32)
    arguments = word.like(ALL_LANES), word.like(_BUTTERFLY), word, word.like(bit), word.like(31)
    found = f.call("llvm.nvvm.shfl.sync.i32", ir.LiteralStructType([I32, I1]), *arguments).field(0)
    return found.cast("trunc", whole.type).cast("bitcast", value.type)


def size_of(kind: IrType) -> int:
    return int(getattr(kind, "width", 32 if kind == F32 else 64) // 8)


def positions(dims: Sequence[Sequence[Expr]], index: Expr) -> list[Expr]:
    """A flat index along each dimension. `dims` has the words of `spaces.divisor_words`."""
    b, found = index.builder, []
    name = "llvm.nvvm.mulhi." + ("ui" if index.type == I32 else "ull")
    for size, multiplier, shift, *_ in dims[:-1]:
        high = Expr(b, call_function(b, name, index.type, index.value, multiplier.value))
        outer = (high + index) >> shift
        found.append(index - outer * size)
        index = outer
    return [*found, index][: len(dims)]


def offset_of(dims: Sequence[Sequence[Expr]], at: Sequence[Expr], tensor: int, first: Expr) -> Expr:
    """`first` plus a tensor's offset at those positions."""
    for dim, position in zip(dims, at, strict=True):
        first = first + position * dim[3 + tensor]
    return first
