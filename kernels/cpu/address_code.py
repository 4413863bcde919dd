"""How CPU kernels find their data.

A cursor is a tuple of one address for each operand. A by-value number rides in its address's
place, and its strides of zero leave it unchanged.
"""

from llvmlite import ir
from numba import int64, types, uint64

from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.aliases import Builder, Integers, Pointer, Value
from minphi.kernels.compile.cpu_toolchain import WORDS, cgutils, inlined, primitive
from minphi.kernels.compile.scalar_code import I32, I64
from minphi.kernels.cpu.words import STRIDES


@primitive(lambda cursor, *_: cursor(cursor, WORDS, int64, int64))
def advance(b: Builder, cursor: Value, words: Value, at: Value, steps: Value) -> Value:
    """The cursor moved `steps` times by the byte strides in words[at:]."""
    strides, addresses = b.gep(words, [at]), cgutils.unpack_tuple(b, cursor)
    moves = [b.mul(b.load(b.gep(strides, [I64(i)])), steps) for i in range(len(addresses))]
    return cgutils.pack_array(b, list(map(b.add, addresses, moves)))


@primitive(lambda cursor, _: cursor(cursor, cursor))
def moved(builder: Builder, cursor: Value, strides: Value) -> Value:
    addresses, steps = (cgutils.unpack_tuple(builder, one) for one in (cursor, strides))
    return cgutils.pack_array(builder, list(map(builder.add, addresses, steps)))


@primitive(lambda example, _: types.CPointer(example)(example, int64))
def pointer_like(builder: Builder, example: Value, address: Value) -> Value:
    """`address` as a pointer to values of `example`'s type."""
    return builder.inttoptr(address, example.type.as_pointer())


@primitive(lambda a, b: types.boolean(a, b))
def is_same_pointer(builder: Builder, a: Value, b: Value) -> Value:
    return builder.icmp_unsigned("==", a, b)


def emit_prefetch(b: Builder, address: Value) -> None:
    pointer = b.inttoptr(address, cgutils.voidptr_t)
    scalar.call_function(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))


prefetch = primitive(types.void(int64))(emit_prefetch)


@inlined
def divide(a: int, b: int) -> tuple[int, int]:
    """divmod without the sign corrections."""
    quotient = int64(uint64(a) // uint64(b))
    return quotient, a - quotient * b


@inlined
def locate(cursor: Integers, words: Pointer, at: int, rank: int, index: int) -> Integers:
    """The cursor moved to a flat index of the `rank` dimensions described at words[at:]."""
    for left in range(rank, 0, -1):
        position = index
        if left > 1:
            index, position = divide(index, words[at])
        cursor = advance(cursor, words, at + STRIDES, position)
        at += STRIDES + len(cursor)
    return cursor


@inlined
def remaining(words: Pointer, dim: int, index: int) -> int:
    """The steps from a flat index to the end of the innermost dimension, at words[dim:]."""
    return words[dim] - divide(index, words[dim])[1]
