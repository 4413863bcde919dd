"""A row kernel's parameters, and how a thread loads and stores its share of a row."""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from llvmlite import ir

from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile.builder_code import I64, Expr, Function, where
from minphi.kernels.compile.graph_code import Values, loaded, stored
from minphi.kernels.compile.scalar_code import from_word, storage_type
from minphi.kernels.cuda import vector_code
from minphi.kernels.cuda.instructions_code import (
    GLOBAL,
    GpuConverter,
    offset_of,
    positions,
    prefetch,
)
from minphi.kernels.cuda.map.variants import PACK_BYTES, SAME, SCATTERED, VECTOR
from minphi.kernels.cuda.rows.variants import RowVariant, Sizes
from minphi.kernels.cuda.vector_code import Loading
from minphi.kernels.expr.nodes import INDEX, LENGTH, Level, Node
from minphi.kernels.plan.row_loops import graph_of, result_of


class Kernel(Function):
    """`launch` packs the parameters in this order."""

    def __init__(self, module: ir.Module, variant: RowVariant) -> None:
        self.variant, self.index = variant, ir.IntType(variant.index_bits)
        count = len(variant.access)
        words = 2 * count + 2 + len(Sizes._fields) + sum(variant.ranks) * (3 + count)
        super().__init__(module, ENTRY, [I64] * words)
        given = iter(self.arguments)
        *self.addresses, self.shares, self.phase = islice(given, count + 2)
        self.sizes = Sizes(*islice(given, len(Sizes._fields)))
        self.steps = list(map(self.narrow, islice(given, count)))
        self.swept, self.kept = (
            [list(islice(given, 3 + count)) for _ in range(rank)] for rank in variant.ranks
        )

    def narrow(self, number: Expr) -> Expr:
        return number.cast("trunc", self.index)


class Pack(NamedTuple):
    column: Expr  # of its first element. One that is not inside reads another place in the row
    is_inside: Expr
    elements: list[Values]  # what is known so far of each


class Row:
    """The row at a swept and a kept index."""

    def __init__(self, f: Kernel, swept: Expr, kept: Expr) -> None:
        self.f, self.variant, self.body = f, f.variant, f.variant.body
        self._convert, self._inputs = GpuConverter(f.builder), graph_of(self.body).parameters
        dims, at = f.swept + f.kept, positions(f.swept, swept) + positions(f.kept, kept)
        self._offsets = [offset_of(dims, at, n, kept.like(0)) for n in range(len(f.addresses))]
        self.length, width = f.narrow(f.sizes.length), self.variant.width
        self.head, self.packed = self.length.like(0), self.length
        if self.variant.aligned_to is not None:  # its packs start at its first aligned element
            self.head = f.narrow(-self._offsets[self.variant.aligned_to]) & width - 1
            self.packed = self.length - self.head & -width

    def shared_inputs(self) -> Values:
        values, zero = {LENGTH: self.f.sizes.length}, self.length.like(0)
        for n, node in enumerate(self._inputs):
            if node.level is Level.ROW:
                (values[node],) = self._converted(n, self._load(n, zero, 1))
        return values

    def packs(self, start: Expr, stop: Expr, lane: Expr) -> list[Pack]:
        """A thread's, from `start` on. That and `stop` count from the head's end."""
        width, lanes = self.variant.width, self.variant.lanes
        places = [start + (lane + k * lanes) * width for k in range(self.variant.packs)]
        return [self._pack(self.head + at, at < stop, self.head, width) for at in places]

    def edges(self, lane: Expr, is_wanted: Expr) -> list[Pack]:
        """The elements that are in no pack, one to a thread."""
        if self.variant.aligned_to is None:
            return []
        column = where(lane < self.head, lane, self.packed + lane)
        return [self._pack(column, is_wanted & (column < self.length), self.head, 1)]

    def _pack(self, column: Expr, is_inside: Expr, spare: Expr, width: int) -> Pack:
        column = where(is_inside, column, spare)
        elements = [{INDEX: (column + i).cast("zext", I64)} for i in range(width)]
        return Pack(column, is_inside, elements)

    def load(self, packs: list[Pack], nodes: Collection[Node]) -> None:
        """Those of the inputs that the packs lack. All the loads are in flight together."""
        loading = [
            (pack, n, self._load(n, pack.column, len(pack.elements)))
            for pack in packs
            for n, node in enumerate(self._inputs)
            if node in nodes and node.level is Level.ELEMENT and node not in pack.elements[0]
        ]
        for pack, n, values in loading:
            for element, value in zip(pack.elements, self._converted(n, values), strict=True):
                element[self._inputs[n]] = value

    def prefetch(self, packs: list[Pack]) -> None:
        for n in self.variant.prefetched:
            for pack in packs:
                prefetch(self._parts(n, pack.column, 1, 0)[0][0])

    def store(self, n: int, column: Expr, values: list[Expr], moved: Expr | int = 0) -> None:
        dtypes = result_of(self.body, n).dtype, self.body.operands[n].dtype
        values = [self._convert(stored(value), *dtypes) for value in values]
        for pointer, part in self._parts(n, column, len(values), moved):
            if len(values[part]) > 1:
                vector_code.store(pointer, values[part])
            else:
                pointer[0] = values[part][0]

    def read(self, n: int, column: Expr, width: int, moved: Expr) -> list[Expr]:
        """What `store` has put there."""
        return self._load(n, column, width, moved)()

    def _load(self, n: int, column: Expr, width: int, moved: Expr | int = 0) -> Loading:
        operand = self.body.operands[n]
        if operand.by_value:
            return lambda: [from_word(self.f.addresses[n], operand.dtype)]
        loading = [
            vector_code.load(pointer, size)
            if (size := part.stop - part.start) > 1
            else _single(pointer)
            for pointer, part in self._parts(n, column, width, moved)
        ]
        return lambda: [value for values in loading for value in values()]

    def _parts(
        self, n: int, column: Expr, width: int, moved: Expr | int
    ) -> list[tuple[Expr, slice]]:
        """The accesses that make up a pack, each with the elements that it covers."""
        access, kind = self.variant.access[n], storage_type(self.body.operands[n].dtype)
        first = self.f.addresses[n].pointer_to(kind, GLOBAL).at(self._offsets[n] + moved)
        if access is SCATTERED:
            return [
                (first.at((column + i) * self.f.steps[n]), slice(i, i + 1)) for i in range(width)
            ]
        if access is SAME:
            return [(first, slice(i, i + 1)) for i in range(width)]
        size = min(width, PACK_BYTES // self.body.itemsizes[n]) if access is VECTOR else 1
        return [(first.at(column).at(i), slice(i, i + size)) for i in range(0, width, size)]

    def _converted(self, n: int, values: Loading) -> list[Expr]:
        dtypes = self.body.operands[n].dtype, self._inputs[n].dtype
        return [loaded(self._convert(value, *dtypes), dtypes[1]) for value in values()]


def _single(pointer: Expr) -> Loading:
    value = pointer[0]
    return lambda: [value]
