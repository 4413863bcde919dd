"""How CPU kernels find their data.

A cursor is a tuple of one address for each operand. A by-value number rides in its address's
place, and its strides of zero leave it unchanged.
"""

from typing import Any

from numba import int64, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from minphi.kernels.cpu.jit import inlined
from minphi.kernels.funcs import scalar_code as scalar
from minphi.kernels.funcs.scalar_code import I64, Value


@intrinsic
def advance(_: Any, cursor: Any, words: Any, at: Any, steps: Any) -> Any:
    """The cursor moved `steps` times by the byte strides in words[at:]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        strides = builder.gep(args[1], [args[2]])
        moved = [
            builder.add(address, builder.mul(builder.load(builder.gep(strides, [I64(i)])), args[3]))
            for i, address in enumerate(cgutils.unpack_tuple(builder, args[0]))
        ]
        return scalar.make_tuple(builder, moved)

    return cursor(cursor, words, int64, int64), emit


@intrinsic
def pointer_like(_: Any, example: Any, address: Any) -> Any:
    """`address` as a pointer to values of `example`'s type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return builder.inttoptr(args[1], args[0].type.as_pointer())

    return types.CPointer(example)(example, int64), emit


@intrinsic
def is_same_pointer(_: Any, a: Any, b: Any) -> Any:
    return types.boolean(a, b), lambda context, builder, _, args: builder.icmp_unsigned("==", *args)


@intrinsic(prefer_literal=True)
def stack_array(_: Any, example: Any, length: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        pointer = cgutils.alloca_once(builder, args[0].type, size=length.literal_value)
        pointer.align = 64
        return pointer

    return types.CPointer(example)(example, length), emit


@inlined
def divide(a: int, b: int) -> tuple[int, int]:
    """divmod without the sign corrections."""
    quotient = int64(uint64(a) // uint64(b))
    return quotient, a - quotient * b


@inlined
def locate(cursor: Any, words: Any, at: int, rank: int, index: int) -> Any:
    """The cursor moved to a flat index of the `rank` dimensions described at words[at:]."""
    for remaining in range(rank, 0, -1):
        position = index
        if remaining > 1:
            index, position = divide(index, words[at])
        cursor = advance(cursor, words, at + 1, position)
        at += len(cursor) + 1
    return cursor
