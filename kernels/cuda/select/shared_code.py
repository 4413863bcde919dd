"""The passes of radix select over a row that several blocks share, with a launch for each.

A block never waits for another. Each works out for itself, from the last launch's histograms, the
range that holds each slot's rank. Slots with the same range follow one leader. When every range is
small, its entries go to a buffer, and the remaining launches find nothing to do.
"""

from collections.abc import Iterator

from minphi.kernels.compile.builder_code import I32, I64, Expr, larger, smaller, where
from minphi.kernels.compile.cuda_toolchain import WrittenSource
from minphi.kernels.cuda.instructions_code import (
    barrier,
    register,
    shared_array,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.select import schedule
from minphi.kernels.cuda.select.radix_code import Radix, Range
from minphi.kernels.cuda.select.schedule import CANDIDATES, SHARED_ITEMS, SHARED_TILE, GpuVariant
from minphi.kernels.select.jobs import TOP

Tile = list[tuple[Expr, Expr]]  # a thread's keys, with their indices, which may be past the end


def build(variant: GpuVariant) -> WrittenSource:
    f = _Pass(variant)
    wait_for_previous_kernel(f.builder)
    for test, write in (f.stage < 0, f.clear_record), (f.stage == 0, f.count_row):
        with f.when(test):
            write()
            f.leave()
    filtered_at = f.header[schedule.FILTERED_AT]
    with f.when((filtered_at > 0) & (filtered_at < f.stage)):
        f.leave()
    for is_last in f.branches((f.narrow_ranges() <= CANDIDATES) | (f.stage == f.layout.stages - 1)):
        f.filter() if is_last else f.count_ranges()
    return f.source()


class _Pass(Radix):
    def __init__(self, gpu: GpuVariant) -> None:
        super().__init__(gpu)
        self._row, self.header = self.locate(self.block), self.record(self.block, 0)
        self._split, self._splits = (register(self, f"{n}ctaid.y", self.index) for n in ("", "n"))
        self._is_scribe = self.is_writer & (self._split == 0)
        self._slots = 2 * self.sizes.quantiles if gpu.job.has_quantiles else self.constant(1)
        self._counts = shared_array(self, I32, gpu.slots * gpu.bins)
        self._lows, self._highs = (shared_array(self, self.entry, gpu.slots) for _ in range(2))
        self._leaders = shared_array(self, I64, gpu.slots)

    def _histogram(self, stage: Expr, slot: Expr) -> Expr:
        first = self.record(self.block, self.layout.histograms, self.index)
        return first.at((stage * self.gpu.slots + slot) * self.gpu.bins)

    def _tiles(self) -> Iterator[Tile]:
        first, threads = (
            self._split * SHARED_TILE + self.thread.cast("zext", self.index),
            self.gpu.threads,
        )
        with self.range(first, self.length, self._splits * SHARED_TILE, self.rolled()) as start:
            indices = [start + u * threads for u in range(SHARED_ITEMS)]
            loaded = [self.load(self._row.x, smaller(i, self.length - 1)) for i in indices]
            yield list(zip(map(self.key_of, loaded), indices, strict=True))

    def _led_slots(self) -> Iterator[Expr]:
        every = self.range(0, self._slots, hints=self.rolled())
        with every as slot, self.when(self._leaders[slot] == slot):
            yield slot

    def clear_record(self) -> None:
        threads = self.gpu.threads
        first = self._split * threads + self.thread.cast("zext", self.index)
        with self.range(first, self.narrow(self.layout.buffers // 8), self._splits * threads) as i:
            self.header[i] = 0

    def count_row(self) -> None:
        """Every slot's range is the whole, so the first leads."""
        bins, nans = self.thread.like(self.gpu.bins), self.variable(self.thread.like(0))
        self.clear(self._counts, bins)
        barrier(self)
        for tile in self._tiles():
            for key, index in tile:
                with self.when(index < self.length):
                    self.add(self._counts.at(self.first_digit(key)), 1)
                    if (is_nan := self.is_nan(key)) is not None:
                        nans += is_nan.cast("zext", I32)
        total = self.warp_sums(nans.get())[1]
        with self.when((self.lane == 0) & (total != 0)):
            self.add(self.header.at(schedule.NANS), total.cast("zext", I64))
        self._flush(bins)

    def _flush(self, bins: Expr) -> None:
        barrier(self)
        totals = self._histogram(self.stage, self.constant(0))
        with self.range(self.thread, bins, self.gpu.threads) as i, self.when(self._counts[i] != 0):
            self.add(totals.at(i), self._counts[i].cast("zext", self.index))

    def narrow_ranges(self) -> Expr:
        """It gives the most entries of any."""
        most = self.variable(self.length.like(0))
        with self.range(0, self._slots, hints=self.rolled()) as slot:
            # The first stage saves no state, so there the record has only zeros.
            before, rank = self.state(self.stage - 1, slot), self.sizes.rank
            if self.variant.has_quantiles:
                low, high, _ = self.neighbours(self.quantile(slot >> 1), self.header[schedule.NANS])
                rank = where(slot & 1 != 0, high, low)
            pairs = zip(self.whole(self.narrow(rank)), self.saved_range(before), strict=True)
            old = Range(*[where(self.stage == 1, *pair) for pair in pairs])
            new = self.narrowed(old, self._histogram(self.stage - 1, before[schedule.LEADER]))
            most.set(larger(most.get(), new.total))
            with self.writing():
                self._save(slot, new)
        barrier(self)
        return most.get()

    def _save(self, slot: Expr, new: Range) -> None:
        self._lows[slot], self._highs[slot] = new.low, new.high
        leader = self.variable(self.constant(0))
        with self.repeat(lambda: self._lows[leader] != new.low):
            leader += 1
        self._leaders[slot] = leader.get()
        with self.when(self._is_scribe):
            state = self.state(self.stage, slot)
            self.bound(state, schedule.LOW)[0], self.bound(state, schedule.HIGH)[0] = new[:2]
            state[schedule.RANK], state[schedule.COUNT] = (n.cast("zext", I64) for n in new[2:])
            state[schedule.LEADER] = leader.get()

    def count_ranges(self) -> None:
        bins = self._slots.cast("trunc", I32) * self.gpu.bins
        self.clear(self._counts, bins)
        barrier(self)
        for tile in self._tiles():
            for slot in self._led_slots():
                low, high = self._lows[slot], self._highs[slot]
                counts, shift = self._counts.at(slot * self.gpu.bins), self.shift(low, high)
                for key, index in tile:
                    with self.when(index < self.length):
                        self.count_in(counts, self.entry_of(key, index), low, high, shift)
        self._flush(bins)

    def filter(self) -> None:
        """A thread claims room for all of its tile's entries at once, and so waits only once."""
        capacity = self.layout.capacity
        with self.when(self._is_scribe):
            self.header[schedule.FILTERED_AT] = self.stage
        for tile in self._tiles():
            entries = [self.entry_of(*pair) for pair in tile]
            for slot in self._led_slots():
                low, high = self._lows[slot], self._highs[slot]
                flags, count = [], self.thread.like(0)
                for (_, index), entry in zip(tile, entries, strict=True):
                    is_kept = (index < self.length) & (entry <= high)
                    flags.append(is_kept if self.variant.kind is TOP else is_kept & (entry >= low))
                    count = count + flags[-1].cast("zext", I32)
                with self.when(count != 0):
                    at = self.add(self.header.at(schedule.COUNTS + slot), count.cast("zext", I64))
                    buffer = self.record(self.block, self.layout.buffers, self.entry).at(
                        slot * capacity
                    )
                    for flag, entry in zip(flags, entries, strict=True):
                        with self.when(flag & (at < capacity)):
                            buffer[at] = entry
                        at = at + flag.cast("zext", I64)
