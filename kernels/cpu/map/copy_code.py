"""Copies awkward inputs into dense memory on the stack, for the CPU's driver."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from minphi.kernels.compile.aliases import IrType
from minphi.kernels.compile.builder_code import I32, Expr, Function, smaller
from minphi.kernels.compile.scalar_code import splat
from minphi.kernels.cpu.map.schedule import SQUARE
from minphi.kernels.cpu.prefetch_code import prefetch

FILL_BYTES = 32  # by which a fill may overshoot


def gather(f: Function, source: Expr, row: Expr, target: Expr, length: Expr, size: Expr) -> None:
    """`row` is the input's in the gathering's table, and `size` that of an element."""
    repeats, offsets = row[0], row.at(1)
    for kind in _each_size(f, size):
        dense, lanes = target.pointer_to(kind), 8 * FILL_BYTES // kind.width
        for is_copy in f.branches(repeats == 1):
            with f.range(0, length, 1 if is_copy else repeats, f.scalar_hints(4)) as start:
                value = (source + offsets[start]).pointer_to(kind).load(align=1)
                if is_copy:
                    dense[start] = value
                    continue
                vector = Expr(f.builder, splat(f.builder, value.value, lanes))
                with f.range(start, start + repeats, lanes, f.scalar_hints()) as i:
                    dense.at(i).cast("bitcast", vector.type.as_pointer()).store(vector, align=1)


def transpose(
    f: Function, source: Expr, across: Expr, target: Expr, down: Expr,
    height: Expr, width: Expr, size: Expr,
) -> None:  # fmt: skip
    """Copies a tile of dense columns, `across` bytes apart, to rows `down` bytes apart."""
    for kind in _each_size(f, size):
        with _squares(f, width) as column, _squares(f, height) as row:
            lines = _lines(source, across, column, row, kind)
            vectors = _transposed([line.load(align=1) for line in lines])
            for line in lines:  # the runs are too short for the hardware's prefetcher
                prefetch(f, line.address() + across * (2 * SQUARE))
            for line in _lines(target, down, row, column, kind):
                line.store(vectors.pop(0), align=1)


def _each_size(f: Function, size: Expr) -> Iterator[IrType]:
    for itemsize in (4, 2, 8, 1):
        with f.when(size == itemsize):
            yield ir.IntType(8 * itemsize)


@contextmanager
def _squares(f: Function, size: Expr) -> Iterator[Expr]:
    """Loops over where the squares start. The last overlaps its neighbour, not the tile's edge."""
    with f.range(0, size, SQUARE) as start:
        yield smaller(start, size - SQUARE)


def _lines(base: Expr, pitch: Expr, line: Expr, at: Expr, kind: IrType) -> list[Expr]:
    """Pointers to a square's vectors: element `at` of lines that are `pitch` bytes apart."""
    first = base + line * pitch + at * (kind.width // 8)
    return [(first + pitch * i).pointer_to(ir.VectorType(kind, SQUARE)) for i in range(SQUARE)]


def _transposed(rows: list[Expr]) -> list[Expr]:
    """Interleaves the first half of the vectors with the second, log2(n) times over."""
    b, vectors = rows[0].builder, [row.value for row in rows]
    half, order = SQUARE // 2, [i // 2 + i % 2 * SQUARE for i in range(2 * SQUARE)]
    masks = [ir.VectorType(I32, SQUARE)(part) for part in (order[:SQUARE], order[SQUARE:])]
    for _ in range(half.bit_length()):
        vectors = [b.shuffle_vector(*vectors[i::half], mask) for i in range(half) for mask in masks]
    return [Expr(b, vector) for vector in vectors]
