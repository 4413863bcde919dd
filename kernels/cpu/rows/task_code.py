"""How a CPU row kernel reads its words, and reaches its operands in a tile of rows.

Here and in `tile_code`, j counts the tile's rows and i the elements of a row.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from minphi.kernels.compile.builder_code import I8, I32, I64, Expr, Function, smaller
from minphi.kernels.compile.cpu import ENTRY
from minphi.kernels.compile.graph_code import loaded, stored
from minphi.kernels.compile.scalar_code import from_word, storage_type
from minphi.kernels.cpu.convert_code import CpuConverter
from minphi.kernels.cpu.map.block_code import prefer_wide_vectors, simd_hints
from minphi.kernels.cpu.map.schedule import ANY, NONE
from minphi.kernels.cpu.prefetch_code import L2, prefetch_run
from minphi.kernels.cpu.rows.schedule import RowVariant, TileSchedule
from minphi.kernels.cpu.words import OPERANDS, STRIDES, word_positions
from minphi.kernels.expr.nodes import Node
from minphi.kernels.plan.row_loops import graph_of, reductions_of, result_of


class Task(Function):
    def __init__(self, variant: RowVariant) -> None:
        super().__init__(ir.Module(), ENTRY, [I64.as_pointer(), I32])
        prefer_wide_vectors(self)
        self.variant, self.body, self.accesses = variant, variant.body, self.distinct_node()
        self.inputs = {node: n for n, node in enumerate(graph_of(self.body).parameters)}
        self._convert, count = CpuConverter(self.builder), len(self.body.operands)
        words, number = self.arguments[0], self.arguments[1].cast("sext", I64)
        scratch, at, dims = word_positions(TileSchedule, count)
        self.plan = plan = TileSchedule(*[words[i] for i in at])
        self._dims, self._dim_words = words.at(dims), STRIDES + count
        self.length, *self._along = [self._dim(0)[i] for i in range(self._dim_words)]
        self._width, *self._across = [self._dim(1)[i] for i in range(self._dim_words)]

        self.piece, rest = number % plan.pieces, number // plan.pieces
        split, self._group = rest % plan.splits, rest // plan.splits
        bases = [words[OPERANDS + n] for n in range(count)]
        self.bases = self._moved(bases, 1 + plan.swept_rank, plan.kept_rank, self._group)
        for n in self.body.sums:
            self.bases[n] += split * plan.partial_length * self.body.itemsizes[n]
        self.first_unit = split * plan.units_per_task
        self.last_unit = smaller(self.first_unit + plan.units_per_task, plan.units)
        self.start = self.piece * plan.piece_length
        self.stop = smaller(self.start + plan.piece_length, self.length)
        self.is_split, self._state = plan.pieces > 1, words[scratch].pointer_to(I64)
        self.phase = self.variable(self.constant(0))
        with self.when(self.is_split):
            self.phase.set(self._state[0])

    def start_tile(self, unit: Expr) -> None:
        plan = self.plan
        outer, first = unit // plan.tiles, unit % plan.tiles * plan.tile
        moved = self._moved(self.bases, 2, plan.swept_rank - 1, outer)
        self._tile = [one + first * step for one, step in zip(moved, self._across, strict=True)]
        self.rows = smaller(plan.tile, self._width - first)
        self._first_row = (self._group * (plan.units // plan.tiles) + outer) * self._width + first

    def _dim(self, number: Expr | int) -> Expr:
        return self._dims.at(number * self._dim_words)

    def _moved(self, bases: list[Expr], first: Expr | int, rank: Expr, index: Expr) -> list[Expr]:
        """To a flat index of some dimensions."""
        left, moved = self.variable(index), list(map(self.variable, bases))
        with self.range(0, rank, hints=self.scalar_hints()) as d:
            dim = self._dim(d + first)
            for n, address in enumerate(moved):
                address += left % dim[0] * dim[STRIDES + n]
            left.set(left // dim[0])
        return [address.get() for address in moved]

    def read(self, node: Node, j: Expr, i: Expr | None = None) -> Expr:
        operand = self.body.operands[n := self.inputs[node]]
        if operand.by_value:
            value = from_word(self.bases[n], operand.dtype)
        else:
            value = self._pointer(n, j, i).load(align=1, group=self.accesses)
        return loaded(self._convert(value, operand.dtype, node.dtype), node.dtype)

    def write(self, n: int, value: Expr, j: Expr, i: Expr | None = None) -> None:
        dtypes = result_of(self.body, n).dtype, self.body.operands[n].dtype
        value = self._convert(stored(value), *dtypes)
        self._pointer(n, j, i).store(value, align=1, group=self.accesses)

    def prefetch(self, n: int, j: Expr, i: Expr, count: int) -> None:
        """Into L2, since a tile already fills L1."""
        prefetch_run(self, self._pointer(n, j, i).address(), count * self.body.itemsizes[n], L2)

    def share_of(self, node: Node, j: Expr, piece: Expr) -> Expr:
        """Where a piece leaves its share of a reduction for later phases."""
        every = reductions_of(self.body)
        slot = (self._first_row + j) * len(every) + every.index(node)
        word = self._state.at(1 + slot * self.plan.pieces + piece)
        return word.cast("bitcast", storage_type(node.dtype).as_pointer())

    def _pointer(self, n: int, j: Expr, i: Expr | None) -> Expr:
        kind = storage_type(self.body.operands[n].dtype)
        if i is None:
            return (self._tile[n] + j * self._across[n]).pointer_to(kind)
        (outer, gap), (inner, step) = (j, self._across[n]), (i, self._along[n])
        if self.variant.by_columns:
            outer, gap, inner, step = inner, step, outer, gap
        first = self._tile[n] + outer * gap
        if self.variant.strides[n] is ANY:
            return first.pointer_to(I8).at(inner * step).cast("bitcast", kind.as_pointer())
        return first.pointer_to(kind).at(0 if self.variant.strides[n] is NONE else inner)

    @contextmanager
    def each_row(self) -> Iterator[Expr]:
        """With SIMD only where the rows are its direction, since it is slow to compile."""
        hints = [] if self.variant.by_columns else self.scalar_hints()
        with self.range(0, self.rows, hints=hints) as j:
            yield j

    @contextmanager
    def simd(self, count: Expr, interleave: int) -> Iterator[Expr]:
        with self.range(0, count, hints=simd_hints(self, self.accesses, interleave)) as index:
            yield index
