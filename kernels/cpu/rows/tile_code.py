"""The CPU kernel of a row formula: its passes over a tile. See `schedule` for tiles and pieces.

What a whole row shares is kept in arrays, with one value for each row of the tile.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from llvmlite import ir

from minphi.kernels.compile.builder_code import I32, Expr, smaller
from minphi.kernels.compile.cpu import Source
from minphi.kernels.compile.graph_code import Lowering, Values, combined, identity, loaded, stored
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cpu.linking_code import DIALECT, link_math
from minphi.kernels.cpu.map.block_code import add_in_any_order
from minphi.kernels.cpu.rows.schedule import HELD, TILE, RowVariant
from minphi.kernels.cpu.rows.task_code import Task
from minphi.kernels.expr.folding import LIBRARY
from minphi.kernels.expr.nodes import INDEX, LENGTH, Level, Node
from minphi.kernels.plan.row_loops import (
    Pass,
    Writing,
    graph_of,
    passes_of,
    reductions_of,
    roots_of,
)

_PLAIN_TERMS = 32  # that are added before they join a compensated total
_LANES = 64  # running totals along a row
_COLUMNS_AHEAD = 8
_MOST_HELD = 2  # values of each element
Arrays = dict[Node, Expr]


def build(variant: RowVariant) -> Source:
    f = Task(variant)
    tile = _Tile(f)
    with f.range(f.first_unit, f.last_unit) as unit, ExitStack() as later:
        f.start_tile(unit)
        for phase, work in enumerate(passes_of(variant.body)):
            with f.when(~f.is_split | (f.phase == phase)):
                if work is Writing.ROWS:
                    tile.write_rows()
                elif work is Writing.ELEMENTS:
                    tile.write_elements(is_first=unit == f.first_unit)
                else:
                    tile.reduce(work)
            later.enter_context(f.when(~f.is_split | (f.phase > phase)))
            if isinstance(work, list):
                tile.finish(work)
    f.leave()
    modules, definitions, _ = link_math((str(f.module),))
    return Source((*modules, *definitions))


class _Tile:
    def __init__(self, f: Task) -> None:
        self.f, self.variant, self.body = f, f.variant, f.body
        self.lowering = Lowering(f, graph_of(f.body), DIALECT)
        self.results: Arrays = {}  # of the reductions so far
        self.totals, self.errors = (self._per_row(reductions_of(f.body)) for _ in range(2))
        # Costly values of elements, which one pass leaves for the next.
        self.known: set[Node] = set()
        uses = Counter([node for work in passes_of(f.body) for node in self._needs(work)])
        costly = [n for n in uses if uses[n] > 1 and n.op in LIBRARY and n.level is Level.ELEMENT]
        costly = costly[-_MOST_HELD:] if f.variant.is_held else []
        self.held = {node: f.array(storage_type(node.dtype), HELD) for node in costly}

    def reduce(self, nodes: list[Node]) -> None:
        f, by_columns = self.f, self.variant.by_columns
        shared, partial = self._share(nodes), self._per_row(nodes)
        with f.each_row() as j:
            self._clear(nodes, j)

        def gather(totals: Arrays, slot: Expr, j: Expr, i: Expr) -> None:
            for node, term in zip(nodes, self._compute(nodes, shared, j, i), strict=True):
                place = totals[node].at(slot)
                place.store(combined(node, place.load(group=f.accesses), term), group=f.accesses)

        size = _PLAIN_TERMS * (1 if by_columns else _LANES)
        with f.range(f.start, f.stop, size) as start:
            stop = smaller(start + size, f.stop)
            if by_columns:
                with f.each_row() as j:
                    for node in nodes:
                        partial[node][j] = identity(node)
                with self._down_columns(start, stop, nodes) as i, f.simd(f.rows, 2) as j:
                    gather(partial, j, j, i)
            else:
                with f.each_row() as j:
                    lanes = {node: self._new_lanes(node) for node in nodes}
                    for first, lane in self._along_row(j, start, stop, nodes):
                        gather(lanes, lane, j, first + lane)
                    for node in nodes:
                        partial[node][j] = self._across_lanes(node, lanes[node])
            with f.each_row() as j:
                for node in nodes:
                    self._absorb(node, j, partial[node][j])
        self.known |= self.held.keys() & self._needs(nodes)
        with f.when(f.is_split), f.each_row() as j:
            for node in nodes:
                f.share_of(node, j, f.piece)[0] = self._settled(node, j)

    def finish(self, nodes: list[Node]) -> None:
        f = self.f
        with f.when(f.is_split), f.each_row() as j:
            self._clear(nodes, j)
            with f.range(0, f.plan.pieces, hints=f.scalar_hints()) as piece:
                for node in nodes:
                    self._absorb(node, j, f.share_of(node, j, piece)[0])
        self.results |= self._per_row(nodes)
        with f.each_row() as j:
            for node in nodes:
                self.results[node][j] = self._settled(node, j)

    def write_elements(self, is_first: Expr) -> None:
        f, body, work, kind = self.f, self.body, Writing.ELEMENTS, storage_type(self.body.dtype)
        shared, sums = self._share(work), {n: f.bases[n].pointer_to(kind) for n in body.sums}
        with f.when(is_first), f.range(f.start, f.stop) as i:
            for partial in sums.values():
                partial[i] = 0

        def write(j: Expr, i: Expr) -> dict[int, Expr]:
            found = self._compute(work, shared, j, i)
            results = dict(zip((*body.outputs, *body.sums), found, strict=True))
            for n in body.outputs:
                f.write(n, results[n], j, i)
            return results

        if self.variant.by_columns:
            with self._down_columns(f.start, f.stop, work) as i:
                totals = {n: f.variable(f.constant(0, kind)) for n in sums}
                with f.simd(f.rows, 2) as j:
                    results = write(j, i)
                    for n, total in totals.items():
                        total.set(add_in_any_order(total, results[n]))
                for n, total in totals.items():
                    sums[n][i] += total
            return
        with f.each_row() as j:
            for first, lane in self._along_row(j, f.start, f.stop, work):
                results = write(j, i := first + lane)
                for n, partial in sums.items():
                    earlier = partial.at(i).load(group=f.accesses)
                    partial.at(i).store(earlier + results[n], group=f.accesses)

    def write_rows(self) -> None:
        f, roots = self.f, roots_of(self.body, Writing.ROWS)
        with f.when(f.piece == 0), f.each_row() as j:
            for n, value in zip(self.body.row_sums, self._for_row(roots, j), strict=True):
                f.write(n, value, j)

    def _needs(self, work: Pass) -> list[Node]:
        """Down to what a row shares, and what an earlier pass has left."""
        roots = roots_of(self.body, work)
        return self.lowering.needs(roots, lambda n: n.level is Level.ROW or n in self.known)

    def _share(self, work: Pass) -> Arrays:
        """Computes what a pass's elements need of their rows."""
        arrays = self._per_row([node for node in self._needs(work) if node.level is Level.ROW])
        with self.f.each_row() as j:
            for array, value in zip(arrays.values(), self._for_row([*arrays], j), strict=True):
                array[j] = stored(value)
        return arrays

    def _for_row(self, roots: Sequence[Node], j: Expr) -> list[Expr]:
        values: Values = {LENGTH: self.f.length}
        for node in self.lowering.needs(roots, self.results.__contains__):
            if node in self.results:
                values[node] = self.results[node][j]
            elif node in self.f.inputs:
                values[node] = self.f.read(node, j)
        return self.lowering(roots, values)

    def _compute(self, work: Pass, shared: Arrays, j: Expr, i: Expr) -> list[Expr]:
        f, values = self.f, {INDEX: i}
        slot = i * f.rows + j if self.variant.by_columns else j * f.length + i
        for node in self._needs(work):
            if node in shared:
                values[node] = loaded(shared[node].at(j).load(group=f.accesses), node.dtype)
            elif node in self.known:
                values[node] = self.held[node].at(slot).load(group=f.accesses)
            elif node in f.inputs:
                values[node] = f.read(node, j, i)
        results = self.lowering(roots_of(self.body, work), values)
        for node, array in self.held.items():
            if node in values and node not in self.known:
                array.at(slot).store(values[node], group=f.accesses)
        return results

    def _along_row(
        self, j: Expr, start: Expr, stop: Expr, work: Pass
    ) -> Iterator[tuple[Expr, Expr]]:
        """Writes a loop for whole runs of lanes and one for the rest, giving each start and lane.

        Memory would idle between a tile's first pass and its last, so each pass fetches some
        operands of the next tile. The first pass is the shortest, so its turn comes last.
        """
        f, passes = self.f, passes_of(self.body)[: -1 if self.body.row_sums else None]
        streams = self.variant.streams if self.variant.is_held else ()
        whole = stop - (stop - start) % _LANES
        with f.range(start, whole, _LANES, f.scalar_hints()) as first:
            for n in streams[(passes.index(work) - 1) % len(passes) :: len(passes)]:
                f.prefetch(n, j + f.plan.tile, first, _LANES)
            with f.simd(first.like(_LANES), 4) as lane:
                yield first, lane
        with f.simd(stop - whole, 1) as lane:
            yield whole, lane

    @contextmanager
    def _down_columns(self, start: Expr, stop: Expr, work: Pass) -> Iterator[Expr]:
        """The processor does not foresee steps as long as a column's."""
        f = self.f
        used = [f.inputs[node] for node in self._needs(work) if node in f.inputs]
        used += self.body.outputs if work is Writing.ELEMENTS else ()
        with f.range(start, stop) as i:
            for n in filter(self.variant.streams.__contains__, used):
                f.prefetch(n, i.like(0), i + _COLUMNS_AHEAD, TILE)
            yield i

    def _new_lanes(self, node: Node) -> Expr:
        lanes = self.f.array(kind := storage_type(node.dtype), _LANES)
        vector = ir.VectorType(kind, _LANES)
        start = Expr(self.f.builder, vector([identity(node)] * _LANES))
        lanes.cast("bitcast", vector.as_pointer()).store(start, align=64)
        return lanes

    def _across_lanes(self, node: Node, lanes: Expr) -> Expr:
        b, kind = self.f.builder, storage_type(node.dtype)
        vector = lanes.cast("bitcast", ir.VectorType(kind, _LANES).as_pointer()).load(align=64)
        while half := vector.type.count // 2:
            masks = [ir.VectorType(I32, half)(list(range(k, k + half))) for k in (0, half)]
            parts = [Expr(b, b.shuffle_vector(vector.value, vector.value, mask)) for mask in masks]
            vector = combined(node, *parts)
        return Expr(b, b.extract_element(vector.value, I32(0)))

    def _clear(self, nodes: list[Node], j: Expr) -> None:
        for node in nodes:
            self.totals[node][j], self.errors[node][j] = identity(node), 0

    def _absorb(self, node: Node, j: Expr, term: Expr) -> None:
        if node.op == "row_sum":
            Total(self.totals[node].at(j), self.errors[node].at(j)).add(term)
        else:
            self.totals[node][j] = combined(node, self.totals[node][j], term)

    def _settled(self, node: Node, j: Expr) -> Expr:
        total = Total(self.totals[node].at(j), self.errors[node].at(j))
        return total.settled() if node.op == "row_sum" else total.plain()

    def _per_row(self, nodes: list[Node]) -> Arrays:
        return {node: self.f.array(storage_type(node.dtype), TILE) for node in nodes}
