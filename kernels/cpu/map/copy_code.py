"""Intrinsics that copy strided inputs into dense memory on the stack, for the CPU loops."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir
from numba import int64, types

from minphi.core.dtypes import DType
from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.aliases import Builder, Jitted, Value
from minphi.kernels.compile.cpu_toolchain import WORDS, cgutils, on_stack, primitive
from minphi.kernels.compile.scalar_code import I32, I64
from minphi.kernels.cpu.address_code import emit_prefetch
from minphi.kernels.cpu.map.schedule import SQUARE, TILE_PITCH, TILE_ROWS

_FILL_BYTES = 32


def gather_function(dtypes: dict[int, DType], capacity: int) -> Jitted:
    """`dtypes` has each operand that may be gathered, and `capacity` is the longest block.

    The function copies `length` elements of block number `block` for each `chosen` operand, and
    returns a cursor in which they have the indices from `first` on. It does not copy elements that
    are still there from its last call in the same task.
    """

    @primitive(lambda cursor, *_: cursor(cursor, cursor, int64, WORDS, *[int64] * 5))
    def gather(
        b: Builder, cursor: Value, strides: Value, chosen: Value, words: Value, table: Value,
        pitch: Value, block: Value, first: Value, length: Value,
    ) -> Value:  # fmt: skip
        addresses, steps = (cgutils.unpack_tuple(b, arg) for arg in (cursor, strides))
        for n, dtype in dtypes.items():
            dense = on_stack(b, scalar.storage_type(dtype), capacity + _FILL_BYTES)
            source = b.add(addresses[n], b.mul(block, steps[n]))
            with b.goto_entry_block():
                last_source, last_length = (cgutils.alloca_once_value(b, I64(0)) for _ in range(2))
            is_chosen = b.trunc(b.lshr(chosen, I64(n)), cgutils.bool_t)
            is_stale = b.or_(
                b.icmp_unsigned("!=", source, b.load(last_source)),
                b.icmp_signed(">", length, b.load(last_length)),
            )
            with b.if_then(b.and_(is_chosen, is_stale)):
                b.store(source, last_source)
                b.store(length, last_length)
                row = b.gep(words, [b.add(table, b.mul(pitch, I64(n)))])
                _emit_copy(b, source, row, dense, length, dtype)
            moved = b.sub(b.ptrtoint(dense, I64), b.mul(first, I64(dtype.itemsize)))
            addresses[n] = b.select(is_chosen, moved, addresses[n])
        return cgutils.pack_array(b, addresses)

    return gather


def _emit_copy(
    b: Builder, source: Value, row: Value, dense: Value, length: Value, dtype: DType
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
            vector = scalar.splat(b, element(start), lanes)
            with cgutils.for_range_slice(b, start, b.add(start, repeats), I64(lanes)) as (i, _):
                b.store(vector, b.bitcast(b.gep(dense, [i]), vector.type.as_pointer()), align=1)


def transpose_function(dtypes: dict[int, DType]) -> Jitted:
    """The function copies a tile of each of these operands, so that its rows are dense.

    It returns the cursor and the strides from row to row, with the copies in those operands' place.
    """

    @primitive(lambda cursor, *_: types.UniTuple(cursor, 2)(*[cursor] * 3, *[int64] * 3))
    def transpose(
        b: Builder, cursor: Value, across: Value, down: Value,
        height: Value, width: Value, pitch: Value,
    ) -> Value:  # fmt: skip
        addresses, across, down = (cgutils.unpack_tuple(b, arg) for arg in (cursor, across, down))
        for n, dtype in dtypes.items():
            tile = on_stack(b, scalar.storage_type(dtype), (TILE_ROWS + SQUARE) * TILE_PITCH)
            source, addresses[n] = addresses[n], b.ptrtoint(tile, I64)
            down[n], ahead = b.mul(pitch, I64(dtype.itemsize)), b.mul(across[n], I64(2 * SQUARE))
            with _squares(b, width) as column, _squares(b, height) as row:
                lines = _lines(b, source, across[n], column, row, dtype)
                vectors = _transposed(b, [b.load(line, align=1) for line in lines])
                for line in lines:  # the runs are too short for the hardware's prefetcher
                    emit_prefetch(b, b.add(b.ptrtoint(line, I64), ahead))
                for line in _lines(b, addresses[n], down[n], row, column, dtype):
                    b.store(vectors.pop(0), line, align=1)
        return cgutils.pack_array(b, [cgutils.pack_array(b, one) for one in (addresses, down)])

    return transpose


@contextmanager
def _squares(b: Builder, size: Value) -> Iterator[Value]:
    """Loops over where the squares start. The last overlaps its neighbour, not the tile's edge."""
    last = b.sub(size, I64(SQUARE))
    with cgutils.for_range_slice(b, I64(0), size, I64(SQUARE)) as (start, _):
        yield b.select(b.icmp_signed("<", start, last), start, last)


def _lines(
    b: Builder, base: Value, pitch: Value, line: Value, at: Value, dtype: DType
) -> list[Value]:
    """Pointers to a square's vectors: element `at` of lines that are `pitch` bytes apart."""
    kind = ir.VectorType(scalar.storage_type(dtype), SQUARE).as_pointer()
    first = b.add(base, b.add(b.mul(line, pitch), b.mul(at, I64(dtype.itemsize))))
    return [b.inttoptr(b.add(first, b.mul(pitch, I64(i))), kind) for i in range(SQUARE)]


def _transposed(b: Builder, vectors: list[Value]) -> list[Value]:
    """Interleaves the first half of the vectors with the second, log2(n) times over."""
    half, order = SQUARE // 2, [i // 2 + i % 2 * SQUARE for i in range(2 * SQUARE)]
    masks = [ir.VectorType(I32, SQUARE)(part) for part in (order[:SQUARE], order[SQUARE:])]
    for _ in range(half.bit_length()):
        vectors = [b.shuffle_vector(*vectors[i::half], mask) for i in range(half) for mask in masks]
    return vectors
