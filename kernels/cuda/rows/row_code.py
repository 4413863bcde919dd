"""The GPU kernel of a row formula. See `variants` for its slots, lanes, packs and pieces.

No thread leaves early, since all must meet at each reduction. One that has no row or no pack reads
another's, and its results are dropped.
"""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext

from minphi.kernels.compile import cuda_toolchain
from minphi.kernels.compile.builder_code import I1, I64, Expr, pairwise, smaller, where
from minphi.kernels.compile.cuda_toolchain import WrittenSource
from minphi.kernels.compile.graph_code import Lowering, identity
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cuda.instructions_code import GLOBAL, register, wait_for_previous_kernel
from minphi.kernels.cuda.map.loop_code import DIALECT
from minphi.kernels.cuda.rows.online_code import ExponentialSum
from minphi.kernels.cuda.rows.pack_code import Kernel, Pack, Row
from minphi.kernels.cuda.rows.team_code import Teams, combiner
from minphi.kernels.cuda.rows.variants import RowVariant
from minphi.kernels.expr.nodes import Level, Node
from minphi.kernels.plan.row_loops import (
    Writing,
    graph_of,
    maximum_under,
    passes_of,
    reductions_of,
    roots_of,
)


def build(variant: RowVariant) -> WrittenSource:
    f = Kernel(cuda_toolchain.new_module(), variant)
    wait_for_previous_kernel(f.builder)
    _Block(f).run()
    f.leave()
    return WrittenSource(f, (), variant.threads)


class _Block:
    def __init__(self, f: Kernel) -> None:
        self.f, self.variant, self.body, sizes = f, f.variant, f.variant.body, f.sizes
        self.lowering, self.teams = (
            Lowering(f, graph_of(self.body), DIALECT),
            Teams(f, f.variant.threads),
        )
        thread, block = register(f, "tid.x", f.index), register(f, "ctaid.x", I64)
        lanes, slots = self.variant.lanes, self.variant.slots
        # How many threads lie between a row's lanes, and between a lane's rows.
        self.lane_gap, self.slot_gap = (slots, 1) if self.variant.by_columns else (1, lanes)
        self.lane = thread // self.lane_gap % lanes
        self.slot = (thread // self.slot_gap % slots).cast("zext", I64)
        self.split, self.group = block, block.like(0)
        if f.kept:
            self.split, self.group = block % sizes.splits, block // sizes.splits
        self.piece = register(f, "ctaid.y", I64) if self.variant.is_split else block.like(0)
        self.partial = self.split * sizes.partial_length

    def run(self) -> None:
        f, variant, first = self.f, self.variant, self.split * self.variant.slots
        zero, items = (
            f.constant(0, storage_type(self.body.dtype)),
            range(variant.packs * variant.width),
        )
        # A held row's columns stay with their threads, which keep the sums until the end.
        self.sums = {
            n: [f.variable(zero) for _ in items] for n in self.body.sums if variant.is_held
        }
        rows = f.range(first, f.sizes.swept, f.sizes.splits * variant.slots, f.rolled())
        with rows if self.body.sums else nullcontext(first) as start:
            self.is_first = start == first
            self._run_row(start + self.slot)
        if self.sums:
            row = Row(f, first, self.group)
            for k, pack in enumerate(row.packs(row.head, row.packed, self.lane)):
                for n, totals in self.sums.items():
                    own = totals[k * variant.width :][: variant.width]
                    self._store_sums(row, n, pack, [total.get() for total in own])

    def _run_row(self, swept: Expr) -> None:
        f, is_split = self.f, self.variant.is_split
        self.has_row = swept < f.sizes.swept
        swept = smaller(swept, f.sizes.swept - 1)
        self.number, self.row = self.group * f.sizes.swept + swept, Row(f, swept, self.group)
        self.shared, row = self.row.shared_inputs(), self.row
        if self.variant.is_held:
            self.held = row.packs(row.head.like(0), row.packed, self.lane)
            self.held += row.edges(self.lane, f.constant(1, I1))
            if self.variant.prefetched:  # few blocks fit, so memory would idle while they reduce
                ahead = swept + f.sizes.splits * self.variant.slots
                Row(f, smaller(ahead, f.sizes.swept - 1), self.group).prefetch(self.held)
            row.load(
                self.held, set(self.lowering.needs(graph_of(self.body).results, lambda _: False))
            )
        with ExitStack() as later:
            for phase, work in enumerate(passes_of(self.body)):
                if isinstance(work, list) and work[0] in self.shared:  # see `_riders`
                    continue
                roots = roots_of(self.body, work)
                needed = self.lowering.needs(roots, lambda node: node.level is Level.ROW)
                self.lowering([node for node in needed if node.level is Level.ROW], self.shared)
                with f.when(f.phase == phase if is_split else None):
                    if work is Writing.ROWS:
                        self._write_row(roots)
                    elif work is Writing.ELEMENTS:
                        self._write_elements(roots, needed)
                    else:
                        self._reduce(work, needed)
                later.enter_context(f.when(f.phase > phase if is_split else None))
                if is_split and isinstance(work, list):
                    self._join_pieces(work)

    def _sweep(
        self, roots: list[Node], needed: list[Node]
    ) -> Iterator[list[tuple[Pack, list[list[Expr]]]]]:
        """Writes the loop over a thread's packs, and gives each with its values of each root."""
        f, row, variant = self.f, self.row, self.variant
        shared = {node: self.shared[node] for node in needed if node.level is Level.ROW}

        def computed(packs: list[Pack]) -> list[tuple[Pack, list[list[Expr]]]]:
            row.load(packs, set(needed))
            found = []
            for pack in packs:
                for element in pack.elements:
                    element.update(shared)
                results = [self.lowering(roots, element) for element in pack.elements]
                found.append((pack, list(map(list, zip(*results, strict=True)))))
            return found

        if variant.is_held:
            yield computed(self.held)
            return
        first = f.narrow(self.piece * f.sizes.piece_length)
        last = smaller(first + f.narrow(f.sizes.piece_length), row.packed)
        with f.range(
            first, last, variant.lanes * variant.packs * variant.width, f.rolled()
        ) as start:
            yield computed(row.packs(start, last, self.lane))
        if edges := row.edges(self.lane, self.piece == 0):
            yield computed(edges)

    def _reduce(self, nodes: list[Node], needed: list[Node]) -> None:
        totals, roots = list(map(self._new_total, nodes)), roots_of(self.body, nodes)
        riders = self._riders(nodes)
        sums = {k: ExponentialSum(self.f, node.dtype) for k, node in riders.items()}
        for packs in self._sweep(roots, needed):
            for k, (node, total) in enumerate(zip(nodes, totals, strict=True)):
                combine = combiner(node)
                terms = [
                    where(p.is_inside, pairwise(combine, of[k]), identity(node)) for p, of in packs
                ]
                self._absorb(node, total, pairwise(combine, terms))
                if k in sums:
                    sums[k].add([(p.is_inside, of[k]) for p, of in packs], total.plain())
        found = self._across_lanes(nodes, totals)
        if sums:
            own, adds = [one.under(found[k]) for k, one in sums.items()], [Expr.__add__] * len(sums)
            joined = self.teams.reduce(own, adds, self.variant.lanes, self.lane_gap)
            self.shared.update(zip(riders.values(), joined, strict=True))
        if not self.variant.is_split:
            self.shared.update(zip(nodes, found, strict=True))
            return
        with self.f.when(self.has_row & (self.lane == 0)):
            for node, value in zip(nodes, found, strict=True):
                self._shares(node)[self.piece * (8 // node.dtype.itemsize)] = value

    def _riders(self, nodes: list[Node]) -> dict[int, Node]:
        """The next pass's sums, by their maxima's places, if this pass can take all of them."""
        passes = passes_of(self.body)
        following = passes[passes.index(nodes) + 1]
        if self.variant.is_held or self.variant.is_split or not isinstance(following, list):
            return {}
        tops = list(map(maximum_under, following))
        if not all(top in nodes for top in tops):
            return {}
        return {k: following[tops.index(node)] for k, node in enumerate(nodes) if node in tops}

    def _join_pieces(self, nodes: list[Node]) -> None:
        f, totals = self.f, list(map(self._new_total, nodes))
        with f.range(
            self.lane.cast("zext", I64), f.sizes.pieces, self.variant.lanes, f.rolled()
        ) as piece:
            for node, total in zip(nodes, totals, strict=True):
                self._absorb(node, total, self._shares(node)[piece * (8 // node.dtype.itemsize)])
        self.shared.update(zip(nodes, self._across_lanes(nodes, totals), strict=True))

    def _shares(self, node: Node) -> Expr:
        """Where the pieces' shares of a reduction are, a word apart."""
        every = reductions_of(self.body)
        first = (self.number * len(every) + every.index(node)) * self.f.sizes.pieces
        return (self.f.shares + 8 * first).pointer_to(storage_type(node.dtype), GLOBAL)

    def _new_total(self, node: Node) -> Total:
        total = Total.on_stack(self.f, kind := storage_type(node.dtype))
        total.set(self.f.constant(identity(node), kind))
        return total

    def _absorb(self, node: Node, total: Total, term: Expr) -> None:
        if self.variant.is_held:  # it is the only term
            total.set(term)
        elif node.op == "row_sum":
            total.add(term)
        else:
            total.set(combiner(node)(total.plain(), term))

    def _across_lanes(self, nodes: list[Node], totals: list[Total]) -> list[Expr]:
        is_plain = [self.variant.is_held or node.op != "row_sum" for node in nodes]
        own = [
            t.plain() if plain else t.settled() for t, plain in zip(totals, is_plain, strict=True)
        ]
        return self.teams.reduce(own, list(map(combiner, nodes)), self.variant.lanes, self.lane_gap)

    def _write_elements(self, roots: list[Node], needed: list[Node]) -> None:
        body, width = self.body, self.variant.width
        for packs in self._sweep(roots, needed):
            for k, (pack, found) in enumerate(packs):
                results = dict(zip((*body.outputs, *body.sums), found, strict=True))
                with self.f.when(pack.is_inside & self.has_row if body.outputs else None):
                    for n in body.outputs:
                        self.row.store(n, pack.column, results[n])
                for n in body.sums:
                    if not self.variant.is_held:
                        terms = [where(self.has_row, term, 0) for term in results[n]]
                        self._store_sums(self.row, n, pack, terms, adds=~self.is_first)
                        continue
                    with self.f.when(self.has_row if self.variant.slots > 1 else None):
                        for total, term in zip(self.sums[n][k * width :], results[n], strict=False):
                            total.set(total + term)

    def _store_sums(
        self, row: Row, n: int, pack: Pack, terms: list[Expr], adds: Expr | None = None
    ) -> None:
        """The block's partial sums of a pack's columns. With `adds`, it may have stored some."""
        f, combines = self.f, [Expr.__add__] * len(terms)
        found = self.teams.reduce(terms, combines, self.variant.slots, self.slot_gap)
        with f.when(pack.is_inside & (self.slot == 0)):
            if adds is not None:
                earlier = row.read(n, pack.column, len(terms), self.partial)
                found = [where(adds, a + b, b) for a, b in zip(earlier, found, strict=True)]
            row.store(n, pack.column, found, self.partial)

    def _write_row(self, roots: list[Node]) -> None:
        with self.f.when(self.has_row & (self.lane == 0) & (self.piece == 0)):
            for n, value in zip(self.body.row_sums, self.lowering(roots, self.shared), strict=True):
                self.row.store(n, self.lane, [value])
