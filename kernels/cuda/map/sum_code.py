"""The GPU engine's kernel for sums. See `tiling` for its blocks, splits and lanes."""

from minphi.kernels.compile.builder_code import I32, Expr, where
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cuda import vector_code
from minphi.kernels.cuda.instructions_code import (
    ALL_LANES,
    BUTTERFLY,
    GLOBAL,
    barrier,
    is_last_to_arrive,
    register,
    shared_array,
    shuffle,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.map.pack_code import Inside, Kernel, Packs, Swept
from minphi.kernels.cuda.map.tiling import PACK_BYTES, THREADS, WARP
from minphi.kernels.cuda.vector_code import Values


def write_sums(f: Kernel) -> None:
    sums = _Sums(f)
    wait_for_previous_kernel(f.builder)
    # Lanes that add along a row exchange their terms, so then idle ones must keep in step.
    with f.when(None if f.variant.group else sums.is_kept):
        sums.sweep()
    sums.add_across_lanes()
    with f.when(sums.splits > 1):
        sums.add_across_splits()
    with f.when(sums.is_leader):
        for k, n in enumerate(f.variant.body.sums):
            sums.packs.store(n, None, [one.plain() for one in sums.totals_of(k)])


class _Sums:
    def __init__(self, f: Kernel) -> None:
        self.f, variant, bits = f, f.variant, f.sizes.lanes
        self.kind = storage_type(variant.body.dtype)
        # A pack is several sums side by side, or several terms of one sum.
        self.across, self.span = (variant.width, 1) if variant.by_columns else (1, variant.width)
        self.totals = [
            Total.on_stack(f, self.kind) for _ in range(self.across * len(variant.body.sums))
        ]
        self.shared = shared_array(f, self.kind, self.across * THREADS)
        self.thread = thread = register(f, "tid.x", f.index)
        self.split, self.splits = register(f, "ctaid.y", f.index), register(f, "nctaid.y", f.index)
        self.lanes, kept_lanes = 1 << bits, bits.like(THREADS) >> bits
        if variant.by_columns:
            self.lane, kept_lane = (thread << bits) // THREADS, thread & (kept_lanes - 1)
        else:
            self.lane, kept_lane = thread & (self.lanes - 1), thread >> bits
        self.index = (register(f, "ctaid.x", f.index) * kept_lanes + kept_lane) * self.across
        self.is_kept = self.index < f.sizes.kept
        self.packs = Packs(f, where(self.is_kept, self.index, 0), variant.width)
        self.is_in_rows = self.is_kept  # and not in their padding
        if (valid := self.packs.kept.valid) is not None:
            self.is_in_rows &= valid > 0
        self.is_leader = self.is_in_rows & (self.lane == 0)

    def totals_of(self, k: int) -> list[Total]:
        return self.totals[k * self.across : (k + 1) * self.across]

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
                found = self.packs.sweep(indices, inside, start)
                self._add(self.packs, found, inside)
                self._add_along_rows(found, indices)
        if variant.has_tail:
            tail = f.range(whole + self.lane, f.sizes.swept, self.lanes, f.rolled())
            with f.when(self.split == 0), tail as index:
                single = Packs(f, self.index, 1)
                self._add(single, single.sweep([index], [None], index), [None])

    def _add(self, packs: Packs, found: Swept, inside: Inside) -> None:
        for k, n in enumerate(packs.body.sums):
            rows = []
            for (place, lanes), ok in zip(found, inside, strict=True):
                terms = packs.results_for(n, lanes)
                terms = terms if packs.variant.by_columns else [_add_lanes(terms, place.valid)]
                rows.append([term if ok is None else where(ok, term, 0) for term in terms])
            for total, column in zip(self.totals_of(k), zip(*rows, strict=True), strict=True):
                total.add(_add_pairwise(list(column)))

    def _add_along_rows(self, found: Swept, indices: Values) -> None:
        """A group of neighbouring threads holds a piece of a row, and the first stores its sum."""
        f, packs, group = self.f, self.packs, self.f.variant.group
        for n in packs.body.row_sums:
            moved = packs.kept.at[0] // (group * packs.width) * f.sizes.piece_stride
            is_first = self.is_kept & (self.thread & (group - 1) == 0)
            for (place, lanes), index in zip(found, indices, strict=True):
                term = _add_lanes(packs.results_for(n, lanes), packs.kept.valid)
                term = where(self.is_in_rows, term, 0)
                for level in range(group.bit_length() - 1):
                    term = term + shuffle(f, term, BUTTERFLY, 1 << level, ALL_LANES)
                with f.when(is_first & (index < f.sizes.swept)):
                    packs.store(n, place, [term], moved)

    def add_across_lanes(self) -> None:
        """Leaves each output's total with its lane 0. Its lanes are `gap` threads apart."""
        f, thread, lanes = self.f, self.thread, self.lanes
        gap, end = lanes.like(1), lanes
        if f.variant.by_columns:
            gap, end = lanes.like(THREADS) >> f.sizes.lanes, lanes.like(THREADS)
        for total in self.totals:
            total.set(total.settled())
        for level in range(WARP.bit_length() - 1):
            with f.when((gap <= 1 << level) & (end > 1 << level)):
                for total in self.totals:
                    value = total.plain()
                    total.set(value + shuffle(f, value, BUTTERFLY, 1 << level, ALL_LANES))
        with f.when((end > WARP) & (lanes > 1)):
            for k in range(len(f.variant.body.sums)):
                if k:
                    barrier(f)
                for i, total in enumerate(self.totals_of(k)):
                    self.shared.at(thread)[i * THREADS] = total.plain()
                barrier(f)
                step = where(gap > WARP, gap, WARP)
                with f.when(self.lane == 0), f.range(step, end, step, f.rolled()) as other:
                    for i, total in enumerate(self.totals_of(k)):
                        total.set(total.plain() + self.shared.at(thread + other)[i * THREADS])

    def add_across_splits(self) -> None:
        """The last block to finish adds everyone's partial sums, always in the same order."""
        f, count = self.f, len(self.totals)
        width = min(self.across, PACK_BYTES // f.variant.body.dtype.itemsize)
        partials = f.partials.pointer_to(self.kind, GLOBAL)
        partials = partials.at(self.index // self.across * self.splits * count)
        with f.when(self.is_leader):
            for i in range(0, count, width):
                values = [total.plain() for total in self.totals[i : i + width]]
                vector_code.store(partials.at(self.split * count + i), values)
        is_last = shared_array(f, I32, 1)
        barrier(f)
        with f.when(self.thread == 0):
            block, splits = register(f, "ctaid.x").value, self.splits.value
            arrived = is_last_to_arrive(f.builder, f.counters.value, block, splits)
            is_last[0] = Expr(f.builder, arrived).cast("zext", I32)
        barrier(f)
        with f.when(is_last[0] == 0):
            f.leave()
        for total in self.totals:
            total.clear()
        with (
            f.when(self.is_in_rows),
            f.range(self.lane, self.splits, self.lanes, f.rolled()) as split,
        ):
            starts = range(0, count, width)
            loading = [vector_code.load(partials.at(split * count + i), width) for i in starts]
            terms = [term for values in loading for term in values()]
            for total, term in zip(self.totals, terms, strict=True):
                total.add(term)
        self.add_across_lanes()


def _add_lanes(terms: Values, valid: Expr | None) -> Expr:
    if valid is not None:
        terms = [terms[0], *(where(valid > i, term, 0) for i, term in enumerate(terms[1:], 1))]
    return _add_pairwise(terms)


def _add_pairwise(values: Values) -> Expr:
    half = len(values) // 2
    return _add_pairwise(values[:half]) + _add_pairwise(values[half:]) if half else values[0]
