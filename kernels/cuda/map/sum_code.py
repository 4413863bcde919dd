"""The GPU engine's kernel for sums. See `tiling` for its blocks, splits and lanes."""

from operator import add

from minphi.kernels.compile.builder_code import I32, Expr, pairwise, smaller, where
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cuda import vector_code
from minphi.kernels.cuda.instructions_code import (
    GLOBAL,
    barrier,
    exchange,
    register,
    shared_array,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.map.pack_code import Inside, Kernel, Packs, Place, Results, leftovers
from minphi.kernels.cuda.map.tiling import THREADS
from minphi.kernels.cuda.map.variants import PACK_BYTES, WARP


def write_sums(f: Kernel) -> None:
    sums = _Sums(f)
    wait_for_previous_kernel(f.builder)
    # Lanes that add along a row exchange their terms, so then idle ones must keep in step.
    with f.when(None if f.variant.group else sums.is_kept):
        sums.sweep()
    sums.add_across_lanes()
    with f.when(sums.is_in_rows & (sums.lane == 0)):
        sums.store()


class _Sums:
    def __init__(self, f: Kernel) -> None:
        self.f, variant, bits = f, f.variant, f.sizes.lanes
        self.kind = storage_type(variant.body.dtype)
        # A pack is several sums side by side, or several terms of one sum.
        self.across, self.span = (variant.width, 1) if variant.by_columns else (1, variant.width)
        self.totals = {
            n: [Total.on_stack(f, self.kind) for _ in range(self.across)] for n in variant.body.sums
        }
        self.thread = thread = register(f, "tid.x", f.index)
        self.split, self.splits = register(f, "ctaid.y", f.index), register(f, "nctaid.y", f.index)
        self.lanes, kept_lanes = 1 << bits, bits.like(THREADS) >> bits
        if variant.by_columns:
            self.lane, kept_lane = (thread << bits) // THREADS, thread & (kept_lanes - 1)
        else:
            self.lane, kept_lane = thread & (self.lanes - 1), thread >> bits
        self.index = (register(f, "ctaid.x", f.index) * kept_lanes + kept_lane) * self.across
        self.is_kept = self.is_in_rows = self.index < f.sizes.kept
        self.packs = Packs(f, where(self.is_kept, self.index, 0), variant.width)
        if variant.group:  # a pack of padding reads the row's first
            column = self.packs.kept.at[0]
            self.is_in_rows = self.is_kept & (column < f.sizes.row_length)
            self.packs = Packs(f, where(self.is_in_rows, self.index, 0), variant.width)

    def sweep(self) -> None:
        f, variant, step = self.f, self.f.variant, self.lanes * self.span
        whole, own = f.sizes.swept & -self.span, self.lane * self.span
        first, stride = self.split * step * variant.unroll, self.splits * step * variant.unroll
        if not variant.group:  # each thread stops by itself
            first, own = first + own, own.like(0)
        with f.when(first < whole):
            self.packs.load_fixed()
            with f.range(first, whole, stride, f.rolled()) as start:
                indices = [start + own + step * u for u in range(variant.unroll)]
                inside: Inside = [None, *(index < whole for index in indices[1:])]
                if variant.group:
                    inside = [self.is_in_rows & (index < whole) for index in indices]
                for index in indices if variant.is_prefetching else ():
                    self.packs.prefetch(where(index + stride < whole, index + stride, start))
                found = self.packs.sweep(indices, inside, start)
                self._add(self.packs, found, inside)
                for n in variant.body.row_sums:
                    self._add_along_rows(n, found, indices[0])
        own = self.split * self.lanes + self.lane
        for single, results in leftovers(f, self.index, own, self.splits * self.lanes):
            self._add(single, [results], [None])

    def _add(self, packs: Packs, found: list[Results], inside: Inside) -> None:
        for n, totals in self.totals.items():
            rows = []
            for lanes, ok in zip(found, inside, strict=True):
                terms = packs.results_for(n, lanes)
                terms = terms if packs.variant.by_columns else [pairwise(add, terms)]
                rows.append([term if ok is None else where(ok, term, 0) for term in terms])
            for total, column in zip(totals, zip(*rows, strict=True), strict=True):
                total.add(pairwise(add, list(column)))

    def _add_along_rows(self, n: int, found: list[Results], first: Expr) -> None:
        """A group of neighbours holds a piece of a few rows, and shares out their sums."""
        f, packs, group = self.f, self.packs, self.f.variant.group
        terms = [pairwise(add, packs.results_for(n, lanes)) for lanes in found]
        terms = [where(self.is_in_rows, term, 0) for term in terms]
        for bit in (1 << level for level in range(group.bit_length() - 1)):
            if len(terms) == 1:
                terms = [terms[0] + exchange(f, terms[0], bit)]
                continue
            is_odd, pairs = self.thread & bit != 0, zip(terms[::2], terms[1::2], strict=True)
            terms = [where(is_odd, b, a) + exchange(f, where(is_odd, a, b), bit) for a, b in pairs]
        member = self.thread & (group - 1)
        row = first + self.lanes * member
        with f.when(self.is_kept & (member < len(found)) & (row < f.sizes.swept)):
            piece = Packs(f, self.index - member * packs.width, 1)
            moved = piece.kept.at[0] // (group * packs.width) * f.sizes.piece_stride
            piece.store(n, Place(f, f.swept, row, 1), terms, moved)

    def add_across_lanes(self) -> None:
        """Leaves each output's total with its lane 0. Its lanes are `gap` threads apart."""
        f, thread, lanes = self.f, self.thread, self.lanes
        gap, end = lanes.like(1), lanes
        if f.variant.by_columns:
            gap, end = lanes.like(THREADS) >> f.sizes.lanes, lanes.like(THREADS)
        every = [total for totals in self.totals.values() for total in totals]
        for total in every:
            total.set(total.settled())
        bit = f.variable(gap.cast("trunc", I32))
        with f.repeat(lambda: bit < smaller(end, WARP).cast("trunc", I32), f.rolled()):
            for total in every:
                total.set(total.plain() + exchange(f, total.plain(), bit.get()))
            bit += bit
        shared, step = (
            shared_array(f, self.kind, self.across * THREADS),
            where(gap > WARP, gap, WARP),
        )
        with f.when(end > step):
            for k, totals in enumerate(self.totals.values()):
                if k:
                    barrier(f)
                for i, total in enumerate(totals):
                    shared.at(thread)[i * THREADS] = total.plain()
                barrier(f)
                with f.when(self.lane == 0), f.range(step, end, step, f.rolled()) as other:
                    for i, total in enumerate(totals):
                        total.set(total.plain() + shared.at(thread + other)[i * THREADS])

    def store(self) -> None:
        f = self.f
        width = min(self.across, PACK_BYTES // f.variant.body.dtype.itemsize)
        for is_partial in f.branches(f.sizes.is_partial != 0):
            for n, totals in self.totals.items():
                values = [total.plain() for total in totals]
                if not is_partial:
                    self.packs.store(n, None, values)
                    continue
                partials = f.addresses[n].pointer_to(self.kind, GLOBAL)
                for i in range(0, self.across, width):
                    at = partials.at(self.split * f.sizes.kept + self.index + i)
                    vector_code.store(at, values[i : i + width])
