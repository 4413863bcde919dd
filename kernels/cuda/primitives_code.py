"""GPU instructions that Numba does not offer, for the kernels that it compiles."""

from minphi.kernels.compile.aliases import Builder, Jitted, Value
from minphi.kernels.compile.builder_code import I32, I64, Expr
from minphi.kernels.compile.cuda_toolchain import primitive, target_capability, types
from minphi.kernels.cuda import instructions_code as instructions
from minphi.kernels.cuda.instructions_code import ALL_LANES, asm
from minphi.kernels.cuda.vector_code import recast

wait_for_previous_kernel = primitive(types.void())(instructions.wait_for_previous_kernel)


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
    for i, half in enumerate(recast([Expr(builder, value)], I32)):
        builder.atomic_rmw("or", builder.gep(halves, [I32(i)]), half.value, "monotonic")


def _across_warp(operation: str) -> Jitted:
    @primitive(lambda value: value(value))
    def combine(builder: Builder, value: Value) -> Value:
        def wordwise(text: str, value: Value) -> Value:
            words = [word.value for word in recast([Expr(builder, value)], I32)]
            results = [Expr(builder, asm(builder, I32, text, "=r,r,~{memory}", w)) for w in words]
            return recast(results, value.type)[0].value

        if target_capability() >= (8, 0) and (operation == "or" or value.type == I32):
            kind = "b32" if operation == "or" else "s32"
            return wordwise(f"redux.sync.{operation}.{kind} $0, $1, {ALL_LANES};", value)
        for level in range(5):
            other = wordwise(f"shfl.sync.bfly.b32 $0, $1, {1 << level}, 31, {ALL_LANES};", value)
            value = (builder.or_ if operation == "or" else builder.add)(value, other)
        return value

    return combine


warp_total, warp_or = _across_warp("add"), _across_warp("or")
