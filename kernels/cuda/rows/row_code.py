"""The GPU kernel of a row formula. See `variants` for its slots, lanes, packs and pieces.

No thread leaves early, since all must meet at each reduction. One that has no row or no pack reads
another's, and its results are dropped.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain

from minphi.kernels.compile import cuda_toolchain
from minphi.kernels.compile.builder_code import I1, I64, Expr, pairwise, smaller, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.compile.graph_code import Lowering
from minphi.kernels.compile.scalar_code import storage_type
from minphi.kernels.cuda.instructions_code import GLOBAL, register, wait_for_previous_kernel
from minphi.kernels.cuda.map.variants import WARP
from minphi.kernels.cuda.rows.pack_code import Kernel, Pack, Place, Rows
from minphi.kernels.cuda.rows.reduce_code import Arithmetic, Batch, Totals, combiner
from minphi.kernels.cuda.rows.stages import Rider, Stage, is_coarse, stages_of
from minphi.kernels.cuda.rows.variants import RowVariant
from minphi.kernels.cuda.team_code import Teams
from minphi.kernels.expr.nodes import Level, Node
from minphi.kernels.plan.row_loops import Writing, graph_of, reductions_of, result_of, roots_of


def build(variant: RowVariant) -> Source:
    f = Kernel(cuda_toolchain.new_module(), variant)
    _Block(f).run()
    f.leave()
    return Source(f, (), variant.threads, variant.resident)


class _Block:
    def __init__(self, f: Kernel) -> None:
        self.f, self.variant, self.body, sizes = f, f.variant, f.variant.body, f.sizes
        self.arithmetic = Arithmetic(f, is_coarse(self.body))
        self.lowering = Lowering(f, graph_of(self.body), self.arithmetic.dialect)
        self.teams = Teams(f, self.variant.threads, is_looping=bool(self.body.sums))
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
        self.start = f.narrow(self.piece * sizes.piece_length)
        self.partial = self.split * sizes.partial_length

    def run(self) -> None:
        f, variant, first = self.f, self.variant, self.split * self.variant.slots
        zero, span = f.constant(0, storage_type(self.body.dtype)), variant.span
        # A held row's columns stay with their threads, which keep the sums until the end.
        self.sums = {
            n: [[f.variable(zero) for _ in range(span)] for _ in range(variant.packs)]
            for n in (self.body.sums if variant.is_held else ())
        }
        wait_for_previous_kernel(f.builder)
        rounds = f.range(first, f.sizes.swept, f.sizes.splits * variant.slots, f.rolled())
        with rounds if self.body.sums else nullcontext(first) as start:
            self.is_first = start == first
            self._run_rows(start + self.slot)
        if self.sums:
            works = [stage.work for stage in stages_of(self.body, variant.is_held)]
            with f.when(f.phase == works.index(Writing.ELEMENTS) if variant.is_split else None):
                rows = Rows(f, first, self.group)
                for k, pack in enumerate(self._own_packs(rows)):
                    for n, totals in self.sums.items():
                        self._store_sums(rows, n, pack, [total.get() for total in totals[k]])

    def _own_packs(self, rows: Rows) -> list[Pack]:
        """Those that a thread holds."""
        packs = rows.packs(self.start, rows.packed, self.lane)
        return packs + rows.edges(self.lane, self.f.constant(1, I1))

    def _prefetch(self, nodes: Collection[Node]) -> None:
        """Few of the blocks that stay fit, so memory would idle while they reduce."""
        if self.variant.prefetched:
            sizes = self.f.sizes
            ahead = smaller(self.swept + sizes.splits * self.variant.slots, sizes.swept - 1)
            Rows(self.f, ahead, self.group).prefetch(self.start, self.lane, nodes)

    def _run_rows(self, swept: Expr) -> None:
        f, variant, is_split = self.f, self.variant, self.variant.is_split
        self.has_row = swept < f.sizes.swept
        self.swept = smaller(swept, f.sizes.swept - 1)
        self.number = (self.group * f.sizes.swept + self.swept) * variant.across
        self.rows = Rows(f, self.swept, self.group)
        self.shared = self.rows.shared_inputs()
        inputs = graph_of(self.body).parameters
        if not is_split:
            self._prefetch(inputs)
        if variant.is_held and not variant.reloads:
            self.held = self._own_packs(self.rows)
            self.rows.load(self.held, [inputs[n] for n in variant.streams])
        with ExitStack() as later:
            for phase, stage in enumerate(stages_of(self.body, variant.is_held)):
                roots = roots_of(self.body, stage.work)
                roots += [factor for rider in stage.riders for factor in rider.factors]
                needed = self.lowering.needs(roots, lambda node: node.level is Level.ROW)
                for shared in self.shared:
                    self.lowering([node for node in needed if node.level is Level.ROW], shared)
                with f.when(f.phase == phase if is_split else None):
                    if stage.work is Writing.ROWS:
                        self._write_rows(roots)
                    elif stage.work is Writing.ELEMENTS:
                        self._write_elements(self._sweep(phase, stage, roots, needed))
                    else:
                        self._reduce(stage, self._sweep(phase, stage, roots, needed))
                later.enter_context(f.when(f.phase > phase if is_split else None))
                if is_split and isinstance(stage.work, list):
                    self._join_pieces(stage.work, stage.riders)

    def _sweep(
        self, phase: int, stage: Stage, roots: list[Node], needed: list[Node]
    ) -> Iterator[list[Pack]]:
        """Writes the loop over a thread's packs, whose elements then have the roots' values."""
        f, rows, variant = self.f, self.rows, self.variant
        names = [node for node in needed if node.level is Level.ROW]

        def computed(packs: list[Pack]) -> list[Pack]:
            rows.load(packs, set(needed))
            for pack in packs:
                for i, element in enumerate(pack.elements):
                    element.update({node: self.shared[i % variant.across][node] for node in names})
                rows.compare_indices(pack, needed)
                for element in pack.elements:
                    self.lowering(roots, element)
            return packs

        if variant.is_split:
            self._prefetch(needed)
        if variant.is_held:
            packs = self._own_packs(rows) if variant.reloads else self.held
            is_writing = stage.work is Writing.ELEMENTS
            size = 2 if variant.reloads and is_writing else len(packs)  # the sums take registers
            yield from (computed(packs[i : i + size]) for i in range(0, len(packs), size))
            return
        first, step = self.start, variant.step
        last = smaller(first + f.narrow(f.sizes.piece_length), rows.packed)
        final = first + (last - first - 1) // step * step
        with f.range(first, last, step, f.rolled()) as start:
            # Passes turn round, to begin with what the cache still has.
            start = final - (start - first) if phase % 2 else start
            yield computed(rows.packs(start, last, self.lane))
        if edges := rows.edges(self.lane, self.piece == 0):
            yield computed(edges)

    def _batches(self, packs: list[Pack]) -> list[Batch]:
        """One for each of the thread's rows."""
        across = self.variant.across
        return [[(p.is_inside, p.elements[j::across]) for p in packs] for j in range(across)]

    def _reduce(self, stage: Stage, sweep: Iterator[list[Pack]]) -> None:
        nodes = stage.work
        assert isinstance(nodes, list)
        if self.variant.is_held:
            (batches,) = map(self._batches, sweep)
            self._share(nodes, lambda j, node: self.arithmetic.folded(node, batches[j]))
        else:
            self._reduce_streamed(nodes, stage.riders, sweep)
        if self.variant.is_split:
            with self.f.when(self.has_row & (self.lane == 0)):
                for j, shared in enumerate(self.shared):
                    for node in (*nodes, *[rider.total for rider in stage.riders]):
                        self._piece_total(j, node, self.piece).store(shared.pop(node))

    def _reduce_streamed(
        self, nodes: list[Node], riders: Sequence[Rider], sweep: Iterator[list[Pack]]
    ) -> None:
        totals = [Totals(self.arithmetic, nodes, riders) for _ in self.shared]
        for packs in sweep:
            for own, batch in zip(totals, self._batches(packs), strict=True):
                own.add(batch, self.lowering)
        self._share(nodes, lambda j, node: totals[j].of(node))
        by_total = {rider.total: rider for rider in riders}

        def under_its_maximum(j: int, node: Node) -> Expr:
            top = self.shared[j][by_total[node].top]
            # A piece that is all masked adds zero to its row.
            top = where(top == -math.inf, 0, top) if self.variant.is_split else top
            return totals[j].under(by_total[node], top)

        self._share(list(by_total), under_its_maximum)

    def _join_pieces(self, nodes: list[Node], riders: Sequence[Rider]) -> None:
        f, lanes = self.f, self.variant.lanes
        if self.variant.is_held and not self.variant.by_columns:  # few, and joined for every row
            lanes = min(lanes, WARP)
        lane, hints = (
            (self.lane % lanes).cast("zext", I64),
            f.scalar_hints(1 if self.variant.is_held else 4),
        )
        tops = {rider.total: rider.top for rider in riders}

        def join(nodes: list[Node]) -> None:
            totals = [Totals(self.arithmetic, nodes) for _ in self.shared]
            with f.range(lane, f.sizes.pieces, lanes, hints) as piece:
                for j, own in enumerate(totals):
                    for node in nodes:
                        term = self._piece_total(j, node, piece).load()
                        if top := tops.get(node):
                            gap = self._piece_total(j, top, piece).load() - self.shared[j][top]
                            term = term * self.arithmetic.exp(gap, top.dtype)
                        own.absorb(node, term)
            self._share(nodes, lambda j, node: totals[j].of(node), lanes)

        for group in filter(None, (nodes, list(tops))):
            join(group)

    def _piece_total(self, j: int, node: Node, piece: Expr) -> Expr:
        """A pointer to it. Neighbouring rows have neighbouring ones."""
        every, rows = reductions_of(self.body), self.f.sizes.rows
        first = self.f.shares + 8 * (piece * len(every) + every.index(node)) * rows
        return first.pointer_to(storage_type(node.dtype), GLOBAL).at(self.number + j)

    def _share(self, nodes: list[Node], own: Callable[[int, Node], Expr], lanes: int = 0) -> None:
        """Reduces across lanes what a thread has for each of its rows."""
        pairs = [(j, node) for j in range(self.variant.across) for node in nodes]
        values, combines = [own(*pair) for pair in pairs], [combiner(node) for _, node in pairs]
        found = self.teams.reduce(values, combines, lanes or self.variant.lanes, self.lane_gap)
        for (j, node), value in zip(pairs, found, strict=True):
            self.shared[j][node] = value

    def _write_elements(self, sweep: Iterator[list[Pack]]) -> None:
        body = self.body
        for k, pack in enumerate(chain.from_iterable(sweep)):
            with self.f.when(pack.is_inside & self.has_row if body.outputs else None):
                for n in body.outputs:
                    values = [element[result_of(body, n)] for element in pack.elements]
                    self.rows.store(n, pack.place, values)
            for n in body.sums:
                self._add_to_sums(n, k, pack, result_of(body, n))

    def _add_to_sums(self, n: int, k: int, pack: Pack, term: Node) -> None:
        span = self.variant.span
        if self.variant.is_held:
            with self.f.when(self.has_row if self.variant.slots > 1 else None):
                for i, element in enumerate(pack.elements):
                    total = self.sums[n][k][i % span]
                    total.set(self.arithmetic.plus(total.get(), term, element))
            return
        columns = [[element[term] for element in pack.elements[i::span]] for i in range(span)]
        terms = [where(self.has_row, pairwise(Expr.__add__, column), 0) for column in columns]
        self._store_sums(self.rows, n, pack, terms, adds=~self.is_first)

    def _store_sums(
        self, rows: Rows, n: int, pack: Pack, terms: list[Expr], adds: Expr | None = None
    ) -> None:
        """The block's partial sums of a pack's columns. With `adds`, it may have stored some."""
        f, combines = self.f, [Expr.__add__] * len(terms)
        found = self.teams.reduce(terms, combines, self.variant.slots, self.slot_gap)
        with f.when(pack.is_inside & (self.slot == 0)):
            if adds is not None:
                earlier = rows.read(n, pack.place, len(terms), self.partial)
                found = [where(adds, a + b, b) for a, b in zip(earlier, found, strict=True)]
            rows.store(n, pack.place, found, self.partial)

    def _write_rows(self, roots: list[Node]) -> None:
        with self.f.when(self.has_row & (self.lane == 0) & (self.piece == 0)):
            found = [self.lowering(roots, shared) for shared in self.shared]
            for n, *values in zip(self.body.row_sums, *found, strict=True):
                self.rows.store(n, Place(self.lane.like(0)), values)
