"""How CPU kernels find their data.

A cursor is a tuple of one address for each operand. A by-value number rides in its address's
place, and its strides of zero leave it unchanged.
"""

from typing import Any

from llvmlite import ir
from numba import int64, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from minphi.core.dtypes import DType
from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.cpu_toolchain import inlined
from minphi.kernels.compile.scalar_code import I32, I64, Value

_FILL_BYTES = 32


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
def moved(_: Any, cursor: Any, strides: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        addresses, steps = (cgutils.unpack_tuple(builder, arg) for arg in args)
        return scalar.make_tuple(builder, list(map(builder.add, addresses, steps)))

    return cursor(cursor, cursor), emit


@intrinsic
def pointer_like(_: Any, example: Any, address: Any) -> Any:
    """`address` as a pointer to values of `example`'s type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        return builder.inttoptr(args[1], args[0].type.as_pointer())

    return types.CPointer(example)(example, int64), emit


@intrinsic
def words_from(_: Any, words: Any, at: Any) -> Any:
    return words(words, int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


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


def gather_function(dtypes: dict[int, DType], capacity: int) -> Any:
    """`dtypes` has each operand that may be gathered, and `capacity` is the longest block.

    The function copies `length` elements of block number `block` for each `chosen` operand, and
    returns a cursor in which they have the indices from `first` on. `seen` has two words for each
    operand, zero at the start, which spare it copying the same elements again.
    """

    @intrinsic
    def gather(
        _: Any, cursor: Any, strides: Any, chosen: Any, table: Any, pitch: Any, seen: Any,
        block: Any, first: Any, length: Any,
    ) -> Any:  # fmt: skip
        def emit(context: Any, b: Any, signature: Any, args: Any) -> Value:
            addresses, steps = (cgutils.unpack_tuple(b, arg) for arg in args[:2])
            chosen, table, pitch, seen, block, first, length = args[2:]
            for n, dtype in dtypes.items():
                kind = scalar.storage_type(dtype)
                dense = cgutils.alloca_once(b, kind, size=capacity + _FILL_BYTES)
                dense.align = 64
                source = b.add(addresses[n], b.mul(block, steps[n]))
                last_source, last_length = (b.gep(seen, [I64(2 * n + i)]) for i in range(2))
                is_chosen = b.trunc(b.lshr(chosen, I64(n)), cgutils.bool_t)
                is_stale = b.or_(
                    b.icmp_unsigned("!=", source, b.load(last_source)),
                    b.icmp_signed(">", length, b.load(last_length)),
                )
                with b.if_then(b.and_(is_chosen, is_stale)):
                    b.store(source, last_source)
                    b.store(length, last_length)
                    _emit_copy(
                        b, source, b.gep(table, [b.mul(pitch, I64(n))]), dense, length, dtype
                    )
                moved = b.sub(b.ptrtoint(dense, I64), b.mul(first, I64(dtype.itemsize)))
                addresses[n] = b.select(is_chosen, moved, addresses[n])
            return scalar.make_tuple(b, addresses)

        return cursor(cursor, cursor, int64, table, int64, seen, int64, int64, int64), emit

    return gather


def _emit_copy(
    b: Any, source: Value, row: Value, dense: Value, length: Value, dtype: DType
) -> None:
    """`row` is the operand's in the table. A fill may overshoot; the next one overwrites that."""
    kind, lanes, repeats = scalar.storage_type(dtype), _FILL_BYTES // dtype.itemsize, b.load(row)

    def element(i: Value) -> Value:
        address = b.add(source, b.load(b.gep(row, [b.add(i, I64(1))])))
        return b.load(b.inttoptr(address, kind.as_pointer()), align=1)

    with b.if_else(b.icmp_signed("==", repeats, I64(1))) as (copying, filling):
        with copying, cgutils.for_range(b, length) as loop:
            b.store(element(loop.index), b.gep(dense, [loop.index]))
        with filling, cgutils.for_range_slice(b, I64(0), length, repeats) as (start, _):
            first = b.insert_element(
                ir.VectorType(kind, lanes)(ir.Undefined), element(start), I32(0)
            )
            vector = b.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))
            with cgutils.for_range_slice(b, start, b.add(start, repeats), I64(lanes)) as (i, _):
                b.store(vector, b.bitcast(b.gep(dense, [i]), vector.type.as_pointer()), align=1)
