"""Selection in a long row that threads share.

A sample brackets the ranks, the row's pieces sift out the keys inside the bracket, and one thread
selects among those. Counting a selected key in each piece then leads to its index.
"""

from minphi.kernels.compile.builder_code import F64, I8, I64, Expr, larger, smaller, where
from minphi.kernels.compile.cpu import Source
from minphi.kernels.cpu.select import schedule
from minphi.kernels.cpu.select.quickselect_code import (
    KEY,
    RANK,
    SKIP,
    Search,
    sample_position,
    slots,
    solve,
)
from minphi.kernels.cpu.select.schedule import (
    HIGH,
    INSIDE,
    LOW,
    MISSED,
    NANS,
    PIECE,
    RANKS,
    SLOT_WORDS,
    TALLY_WORDS,
)
from minphi.kernels.cpu.select.task_code import Task
from minphi.kernels.select.jobs import QUANTILE, TOP, Variant

_SLOT_BYTES = 8 * SLOT_WORDS


def build(variant: Variant) -> Source:
    f = _SharedRow(variant)
    phases = {schedule.BRACKET: f.bracket, schedule.SIFT: f.sift, schedule.SELECT: f.select}
    phases[schedule.FINISH] = f.finish
    if variant.kind is not QUANTILE:
        phases[schedule.COUNT] = f.count
    if variant.kind is TOP:
        phases[schedule.COLLECT] = f.collect_piece
    for phase, write in phases.items():
        with f.when(f.state[schedule.PHASE] == phase):
            write()
    return f.source()


class _SharedRow(Task):
    def __init__(self, variant: Variant) -> None:
        super().__init__(variant)
        layout, scratch = self.layout, self.scratch
        self.state, self._slots, self._tallies, self._pairs = (
            (scratch + offset).pointer_to(I64)
            for offset in (0, layout.slots, layout.tallies, layout.pairs)
        )
        self._keys = (scratch + layout.keys).pointer_to(self.scans.key)
        self._row = self.locate(self.state[schedule.ROW])[0]

    def _piece(self, number: Expr) -> tuple[Expr, Expr]:
        """Its elements, and how many."""
        step, count = self.sizes.step, smaller(self.sizes.length - number * PIECE, PIECE)
        start = self._row.x + number * step * (PIECE * self.itemsize)
        # A copy lies at the end of the piece's room for keys, which never catch up with it.
        copy = self._keys.at(number * PIECE + count).address() - count * self.itemsize
        with self.when(step != 1):
            self.gather(start, count, self.constant(1), self.elements(copy))
        return self.elements(where(step != 1, copy, start)), count

    def _tally(self, piece: Expr) -> Expr:
        return self._tallies.at(piece * self.layout.tally_words)

    def _solve(self, count: Expr, passed: Expr, first: Expr, end: Expr) -> None:
        free = self._keys.at(count + (self.scans.lanes + 3)).address()
        search = Search(self._keys.address(), free, count, passed, first, end)
        with self.when(first < end):
            solve(self, self.variant, search, None)

    def bracket(self) -> None:
        """Its ends are four standard deviations from where the ranks should be in the sample."""
        scans, sizes, length = self.scans, self.sizes, self.sizes.length.cast("sitofp", F64)
        count = (2 * self.call("llvm.sqrt.f64", F64, length)).cast("fptosi", I64)
        stretch, nans = sizes.length // count, scans.counter()
        with self.range(0, count, hints=self.scalar_hints()) as i:
            position = sample_position(i, stretch, self._row.x) * sizes.step
            self._keys[i] = key = scans.key_of(self.elements(self._row.x)[position])
            if (is_nan := self.is_nan(key)) is not None:
                nans += is_nan.cast("zext", I64)
        shares = [sizes.rank.cast("sitofp", F64) / length] * 2
        if self.variant.has_quantiles:
            shares = [self.sorted_quantile(j) for j in (self.constant(0), sizes.quantiles - 1)]
        valid = (count - where(sizes.skips_nan != 0, nans, 0)).cast("sitofp", F64)
        margin = 2 * self.call("llvm.sqrt.f64", F64, count.cast("sitofp", F64))
        places = [
            (shares[i] * valid + side * margin).cast("fptosi", I64)
            for i, side in enumerate((-1, 1))
        ]
        for n, place in enumerate(places):
            self._slots[n * SLOT_WORDS + RANK] = smaller(larger(place, 0), count - 1)
        first = self._slots.address()
        self._solve(count, self.constant(0), first, first + 2 * _SLOT_BYTES)
        self.state[LOW] = where(places[0] <= 0, scans.least, self._slots[KEY])
        self.state[HIGH] = where(places[1] >= count, scans.most, self._slots[SLOT_WORDS + KEY])
        self.state[MISSED] = 1

    def sift(self) -> None:
        scans, (source, count) = self.scans, self._piece(self.number)
        low, high = (scans.spread(self.state[end]) for end in (LOW, HIGH))
        counts = below, at_low, inside, at_high, nans = [
            scans.counter() for _ in range(TALLY_WORDS)
        ]
        target = self._keys.at(self.number * PIECE)
        for block in scans.blocks(source, count):
            below += block.count(block.keys < low)
            at_low += block.count(block.keys == low)
            at_high += block.count(block.keys == high)
            inside += block.store((block.keys > low) & (block.keys < high), target.at(inside))
            if (is_nan := self.is_nan(block.keys)) is not None:
                nans += block.count(is_nan)
        at_high.set(where(self.state[LOW] < self.state[HIGH], at_high, 0))
        for i, counter in enumerate(counts):
            self._tally(self.number)[i] = counter.get()

    def select(self) -> None:
        scans, state, size = self.scans, self.state, self.scans.key.width // 8
        totals = below, at_low, inside, at_high, nans = [
            scans.counter() for _ in range(TALLY_WORDS)
        ]
        with self.range(0, self.layout.tasks, hints=self.scalar_hints()) as piece:
            ends = self._keys.at(inside), self._keys.at(piece * PIECE)
            self.call("memmove", I8.as_pointer(), *ends, self._tally(piece)[INSIDE] * size)
            for i, total in enumerate(totals):
                total += self._tally(piece)[i]
        low, high, first = state[LOW], state[HIGH], self._slots.address()
        state[MISSED], state[NANS] = 0, nans.get()
        state[RANKS] = end = self.list_ranks(self._slots, nans.get())
        start, stop, numbers = below + at_low, below + at_low + inside, self.sizes.length - nans
        inner_first, inner_end = self.variable(first), self.variable(first)
        for slot in slots(self, first, end):
            rank = slot[RANK]
            inner_first += where(rank < start, rank.like(_SLOT_BYTES), 0)
            inner_end += where(rank < stop, rank.like(_SLOT_BYTES), 0)
            slot[KEY] = where(rank < start, low, where(rank < numbers, high, scans.most))
            slot[SKIP] = rank - where(rank < start, below, where(rank < numbers, stop, numbers))
            with self.when(rank < below):
                state[MISSED], state[LOW] = 1, scans.least
            with self.when((rank >= stop + at_high) & (rank < numbers)):
                state[MISSED], state[HIGH] = 1, scans.most
        with self.when(state[MISSED] == 0):
            self._solve(inside.get(), start, inner_first.get(), inner_end.get())

    def count(self) -> None:
        """For each slot, the piece's keys below its key, and at it."""
        (source, count), at = self._piece(self.number), self.scans.counter()
        tally = self._tally(self.number)
        for slot in slots(self, self._slots.address(), self.state[RANKS]):
            tally[at], tally[at + 1] = self.scans.tally(source, count, slot[KEY])
            at += 2

    def collect_piece(self) -> None:
        equals, start = self.variable(self._slots[SKIP] + 1), self.scans.counter()

        def taken(piece: Expr) -> tuple[Expr, Expr]:
            own = smaller(self._tally(piece)[1], equals)
            return own, self._tally(piece)[0] + own

        with self.range(0, self.number, hints=self.scalar_hints()) as piece:
            own, total = taken(piece)
            equals.set(equals - own)
            start += total
        room = smaller(taken(self.number)[1], self.sizes.rank + 1 - start)
        with self.when(room > 0):
            (source, count), pairs = self._piece(self.number), self._pairs.at(2 * start)
            self.collect(source, count, self.number * PIECE, self._slots[KEY], equals, pairs, room)

    def finish(self) -> None:
        if self.variant.kind is TOP:
            self.write_top(self._row, self._pairs)
        else:
            lookup = self.slot_lookup(self._slots, self.state[RANKS], self._find)
            self.write_results(self._row, self.state[NANS], lookup)

    def _find(self, slot: Expr, key: Expr, skip: Expr) -> Expr:
        piece, left = self.scans.counter(), self.variable(skip)

        def equals() -> Expr:
            return self._tally(piece)[2 * slot + 1]

        with self.repeat(lambda: (piece < self.layout.tasks - 1) & (left >= equals())):
            left.set(left - equals())
            piece += 1
        return piece * PIECE + self.scans.find(*self._piece(piece.get()), key, left.get())
