"""A row kernel's parameters, and how a thread loads and stores its share of a row."""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from llvmlite import ir

from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile.builder_code import I1, I64, Expr, Function, smaller, where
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
from minphi.kernels.cuda.map.variants import PACK_BYTES, SAME, SCATTERED, SECTOR_BYTES, VECTOR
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


class Place(NamedTuple):
    """A column, in two terms, so that packs share the work of their addresses."""

    base: Expr
    further: int = 0

    @property
    def column(self) -> Expr:
        return self.base + self.further


class Pack(NamedTuple):
    place: Place  # of its first element. One that is not inside reads another place in the row
    is_inside: Expr
    elements: list[Values]  # what is known so far of each


class Rows:
    """A thread's rows at a swept and a kept index. It has several only if it goes by columns."""

    def __init__(self, f: Kernel, swept: Expr, kept: Expr) -> None:
        self.f, self.variant, self.body = f, f.variant, f.variant.body
        self._convert, self._inputs = GpuConverter(f.builder), graph_of(self.body).parameters
        at = positions(f.swept, swept * self.variant.across) + positions(f.kept, kept)
        dims, zero = f.swept + f.kept, kept.like(0)
        self._offsets = [offset_of(dims, at, n, zero) for n in range(len(f.addresses))]
        self.length, width = f.narrow(f.sizes.length), self.variant.width
        self.head, self.packed = self.length.like(0), self.length
        if self.variant.aligned_to is not None:  # its packs start at its first aligned element
            self.head = f.narrow(-self._offsets[self.variant.aligned_to]) & width - 1
            self.packed = self.length - self.head & -width

    def shared_inputs(self) -> list[Values]:
        rows = [{LENGTH: self.f.sizes.length} for _ in range(self.variant.across)]
        for n, node in enumerate(self._inputs):
            if node.level is Level.ROW:
                found = self._converted(n, self._load(n, Place(self.length.like(0)), len(rows)))
                for values, value in zip(rows, found, strict=True):
                    values[node] = value
        return rows

    def packs(self, start: Expr, stop: Expr, lane: Expr) -> list[Pack]:
        """A thread's, from `start` on. That and `stop` count from the head's end."""
        variant, packs, own = self.variant, [], start + lane * self.variant.span
        for k in range(variant.packs):
            further = k * variant.lanes * variant.span
            place, is_inside = Place(self.head + own, further), self.f.constant(1, I1)
            if k >= variant.whole_packs:
                is_inside = own + further < stop
                place = Place(where(is_inside, place.column, self.head))
            packs.append(self._pack(place, is_inside, variant.width))
        return packs

    def edges(self, lane: Expr, is_wanted: Expr) -> list[Pack]:
        """The elements that are in no pack, one to a thread."""
        if self.variant.aligned_to is None:
            return []
        column = where(lane < self.head, lane, self.packed + lane)
        is_inside = is_wanted & (column < self.length)
        return [self._pack(Place(where(is_inside, column, self.head)), is_inside, 1)]

    def _pack(self, place: Place, is_inside: Expr, width: int) -> Pack:
        columns = [place.column + i % self.variant.span for i in range(width)]
        return Pack(place, is_inside, [{INDEX: column.cast("zext", I64)} for column in columns])

    def compare_indices(self, pack: Pack, nodes: Collection[Node]) -> None:
        """Gives the elements each `row.index() == label`, without 64 bits for each of them."""
        for node in (node for node in nodes if node.op == "eq" and INDEX in node.args):
            label = node.args[node.args[0] is INDEX]
            for i, element in enumerate(pack.elements if label.level is Level.ROW else ()):
                is_in_row = (element[label] >= 0) & (element[label] < self.f.sizes.length)
                gap = where(is_in_row, self.f.narrow(element[label]), -1) - pack.place.column
                element[node] = gap == i % self.variant.span

    def load(self, packs: list[Pack], nodes: Collection[Node]) -> None:
        """Those of the inputs that the packs lack. All the loads are in flight together."""
        loading = [
            (pack, n, self._load(n, pack.place, len(pack.elements)))
            for pack in packs
            for n, node in enumerate(self._inputs)
            if node in nodes and node.level is Level.ELEMENT and node not in pack.elements[0]
        ]
        for pack, n, values in loading:
            for element, value in zip(pack.elements, self._converted(n, values), strict=True):
                element[self._inputs[n]] = value

    def prefetch(self, start: Expr, lane: Expr, nodes: Collection[Node]) -> None:
        """What the lanes' packs would cover from `start` on, a sector at a time."""
        variant = self.variant
        for n in (n for n in variant.prefetched if self._inputs[n] in nodes):
            sector = SECTOR_BYTES // self.body.itemsizes[n]
            for further in range(0, variant.step, reach := variant.lanes * sector):
                place = Place(start + lane * sector, further)
                if further + reach > variant.whole_packs * variant.lanes * variant.span:
                    place = Place(smaller(place.column, self.length - 1))
                prefetch(self._parts(n, place, 1, 0)[0][0])

    def store(self, n: int, place: Place, values: list[Expr], moved: Expr | int = 0) -> None:
        dtypes = result_of(self.body, n).dtype, self.body.operands[n].dtype
        values = [self._convert(stored(value), *dtypes) for value in values]
        for pointer, part in self._parts(n, place, len(values), moved):
            if len(values[part]) > 1:
                vector_code.store(pointer, values[part])
            else:
                pointer[0] = values[part][0]

    def read(self, n: int, place: Place, width: int, moved: Expr) -> list[Expr]:
        """What `store` has put there."""
        return self._load(n, place, width, moved)()

    def _load(self, n: int, place: Place, width: int, moved: Expr | int = 0) -> Loading:
        operand = self.body.operands[n]
        if operand.by_value:
            return lambda: [from_word(self.f.addresses[n], operand.dtype)] * width
        loading = [
            vector_code.load(pointer, size)
            if (size := part.stop - part.start) > 1
            else _single(pointer)
            for pointer, part in self._parts(n, place, width, moved)
        ]
        return lambda: [value for values in loading for value in values()]

    def _parts(
        self, n: int, place: Place, width: int, moved: Expr | int
    ) -> list[tuple[Expr, slice]]:
        """The accesses that make up a pack, each with the elements that it covers."""
        access, kind = self.variant.access[n], storage_type(self.body.operands[n].dtype)
        first = self.f.addresses[n].pointer_to(kind, GLOBAL).at(self._offsets[n] + moved)
        step = self.f.swept[0][3 + n] if self.variant.by_columns else self.f.steps[n]
        if self.variant.by_columns or access is SCATTERED:
            first = first.at(place.column * self.f.steps[n])
        elif access is not SAME:
            first = first.at(place.base).at(place.further)
        if access in (SCATTERED, SAME):
            return [
                (first.at(step * (i * (access is SCATTERED))), slice(i, i + 1))
                for i in range(width)
            ]
        size = min(width, PACK_BYTES // self.body.itemsizes[n]) if access is VECTOR else 1
        return [(first.at(i), slice(i, i + size)) for i in range(0, width, size)]

    def _converted(self, n: int, values: Loading) -> list[Expr]:
        dtypes = self.body.operands[n].dtype, self._inputs[n].dtype
        return [loaded(self._convert(value, *dtypes), dtypes[1]) for value in values()]


def _single(pointer: Expr) -> Loading:
    value = pointer[0]
    return lambda: [value]
