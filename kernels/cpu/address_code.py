"""How the selection kernels find their data. A cursor is a tuple of their operands' addresses."""

from numba import int64, types, uint64

from minphi.kernels.compile.aliases import Builder, Integers, Pointer, Value
from minphi.kernels.compile.builder_code import I32, I64, VOID, call_function
from minphi.kernels.compile.cpu_toolchain import WORDS, cgutils, inlined, primitive
from minphi.kernels.cpu.words import STRIDES


@primitive(lambda cursor, *_: cursor(cursor, WORDS, int64, int64))
def advance(b: Builder, cursor: Value, words: Value, at: Value, steps: Value) -> Value:
    """The cursor moved `steps` times by the byte strides in words[at:]."""
    strides, addresses = b.gep(words, [at]), cgutils.unpack_tuple(b, cursor)
    moves = [b.mul(b.load(b.gep(strides, [I64(i)])), steps) for i in range(len(addresses))]
    return cgutils.pack_array(b, list(map(b.add, addresses, moves)))


@primitive(lambda example, _: types.CPointer(example)(example, int64))
def pointer_like(builder: Builder, example: Value, address: Value) -> Value:
    """`address` as a pointer to values of `example`'s type."""
    return builder.inttoptr(address, example.type.as_pointer())


@primitive(lambda a, b: types.boolean(a, b))
def is_same_pointer(builder: Builder, a: Value, b: Value) -> Value:
    return builder.icmp_unsigned("==", a, b)


@primitive(types.void(int64))
def prefetch(b: Builder, address: Value) -> None:
    pointer = b.inttoptr(address, cgutils.voidptr_t)
    call_function(b, "llvm.prefetch.p0", VOID, pointer, I32(0), I32(3), I32(1))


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
