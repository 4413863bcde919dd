"""GPU instructions that Numba does not offer."""

from llvmlite import ir

from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.aliases import Builder, IrType, Jitted, Value
from minphi.kernels.compile.cuda_toolchain import cgutils, primitive, target_capability, types
from minphi.kernels.compile.scalar_code import F32, I16, I32, I64

ALL_LANES = 0xFFFFFFFF
_GLOBAL = 1  # the address space
_EIGHT_HALVES = ir.VectorType(I16, 8)  # which NVVM would split into two 8-byte accesses


def asm(builder: Builder, returns: IrType, text: str, constraints: str, *args: Value) -> Value:
    """Inline PTX. One that names memory among its constraints is neither moved nor dropped."""
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.asm(kind, text, constraints, args, side_effect="memory" in constraints)


def global_pointer(builder: Builder, address: Value, kind: IrType, offset: Value) -> Value:
    return builder.gep(builder.inttoptr(address, kind.as_pointer(_GLOBAL)), [offset], inbounds=True)


def unpack_dims(builder: Builder, geometry: Value, tensors: int) -> list[list[Value]]:
    """The words of `spaces.divisor_words`, one list for each dimension."""
    words = cgutils.unpack_tuple(builder, geometry)
    return [words[start : start + 3 + tensors] for start in range(0, len(words), 3 + tensors)]


def flat_offset(builder: Builder, dims: list[list[Value]], index: Value, tensor: int) -> Value:
    """Each tensor repeats the same divisions here; the optimiser keeps one copy."""
    kind = index.type
    name = "llvm.nvvm.mulhi." + ("ui" if kind == I32 else "ull")
    offset = kind(0)
    for axis, (size, multiplier, shift, *strides) in enumerate(dims):
        position = index
        if axis < len(dims) - 1:
            high = scalar.call_function(builder, name, kind, index, multiplier)
            index = builder.lshr(builder.add(high, index), shift)
            position = builder.sub(position, builder.mul(index, size))
        offset = builder.add(offset, builder.mul(position, strides[tensor]))
    return offset


def load_pack(builder: Builder, pointer: Value, width: int) -> list[Value]:
    """`width` consecutive values by one aligned access."""
    vector = ir.VectorType(pointer.type.pointee, width)
    if vector == _EIGHT_HALVES:
        text = "ld.global.v4.b32 {$0, $1, $2, $3}, [$4];"
        address, words = builder.ptrtoint(pointer, I64), ir.LiteralStructType([I32] * 4)
        loaded = asm(builder, words, text, "=r,=r,=r,=r,l,~{memory}", address)
        pack = _vector(builder, [builder.extract_value(loaded, i) for i in range(4)])
    else:
        source = builder.bitcast(pointer, vector.as_pointer(_GLOBAL))
        pack = builder.load(source, align=_size(vector))
    return _lanes(builder, builder.bitcast(pack, vector))


def store_pack(builder: Builder, pointer: Value, values: list[Value]) -> None:
    pack = _vector(builder, values)
    if pack.type == _EIGHT_HALVES:
        words = _lanes(builder, builder.bitcast(pack, ir.VectorType(I32, 4)))
        text, address = "st.global.v4.b32 [$0], {$1, $2, $3, $4};", builder.ptrtoint(pointer, I64)
        asm(builder, ir.VoidType(), text, "l,r,r,r,r,~{memory}", address, *words)
    else:
        target = builder.bitcast(pointer, pack.type.as_pointer(_GLOBAL))
        builder.store(pack, target, align=_size(pack.type))


def _size(vector: IrType) -> int:
    bits = getattr(vector.element, "width", 32 if vector.element == F32 else 64)
    return int(vector.count * bits // 8)


def _vector(builder: Builder, values: list[Value]) -> Value:
    vector = ir.VectorType(values[0].type, len(values))(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, I32(lane))
    return vector


def _lanes(builder: Builder, vector: Value) -> list[Value]:
    return [builder.extract_element(vector, I32(lane)) for lane in range(vector.type.count)]


class GpuConverter(scalar.Converter):
    def from_float16(self, bits: Value) -> Value:
        return asm(self.builder, F32, "cvt.f32.f16 $0, $1;", "=f,h", bits)

    def to_float16(self, value: Value) -> Value:
        return asm(self.builder, I16, "cvt.rn.f16.f32 $0, $1;", "=h,f", value)

    def to_bfloat16(self, value: Value) -> Value:
        if target_capability() < (8, 0):
            return super().to_bfloat16(value)
        return asm(self.builder, I16, "cvt.rn.bf16.f32 $0, $1;", "=h,f", value)


@primitive(types.void())
def wait_for_previous_kernel(builder: Builder) -> None:
    """Starts every kernel: from sm_90, a launch may overlap the end of the one before it."""
    if target_capability() >= (9, 0):
        text = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
        asm(builder, ir.VoidType(), text, "~{memory}")


@primitive(types.boolean(types.int64, types.int64, types.int64))
def is_last_to_arrive(builder: Builder, counters: Value, index: Value, expected: Value) -> Value:
    """Counts this block in; the last arrival resets the counter, and sees what the others wrote.

    Call it from one thread, between two barriers.
    """
    address = builder.add(counters, builder.mul(index, I64(4)))
    last = builder.sub(builder.trunc(expected, I32), I32(1))
    text = "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"
    ticket = asm(builder, I32, text, "=r,l,r,~{memory}", address, last)
    return builder.icmp_unsigned("==", ticket, last)


@primitive(lambda pointer, *_: pointer.dtype(pointer, types.int32, pointer.dtype))
def atomic_add(builder: Builder, pointer: Value, index: Value, value: Value) -> Value:
    return builder.atomic_rmw("add", builder.gep(pointer, [index]), value, "monotonic")


@primitive(lambda pointer, *_: types.void(pointer, types.int32, types.int64))
def atomic_or(builder: Builder, pointer: Value, index: Value, value: Value) -> None:
    """Sets bits of a 64-bit word, by halves: in shared memory, a whole word takes a retry loop."""
    halves = builder.bitcast(builder.gep(pointer, [index]), I32.as_pointer())
    for i, half in enumerate(_lanes(builder, builder.bitcast(value, ir.VectorType(I32, 2)))):
        builder.atomic_rmw("or", builder.gep(halves, [I32(i)]), half, "monotonic")


def _across_warp(operation: str) -> Jitted:
    @primitive(lambda value: value(value))
    def combine(builder: Builder, value: Value) -> Value:
        def wordwise(text: str, value: Value) -> Value:
            words = builder.bitcast(value, ir.VectorType(I32, value.type.width // 32))
            results = [asm(builder, I32, text, "=r,r,~{memory}", w) for w in _lanes(builder, words)]
            return builder.bitcast(_vector(builder, results), value.type)

        if target_capability() >= (8, 0) and (operation == "or" or value.type == I32):
            kind = "b32" if operation == "or" else "s32"
            return wordwise(f"redux.sync.{operation}.{kind} $0, $1, {ALL_LANES};", value)
        for level in range(5):
            other = wordwise(f"shfl.sync.bfly.b32 $0, $1, {1 << level}, 31, {ALL_LANES};", value)
            value = (builder.or_ if operation == "or" else builder.add)(value, other)
        return value

    return combine


warp_total, warp_or = _across_warp("add"), _across_warp("or")
add_compensated, settle = scalar.sum_functions(primitive, types, cgutils)
