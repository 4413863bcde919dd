"""The passes of radix select over a row that several blocks share, with a launch for each.

A block never waits for another. Each works out for itself, from the last launch's histograms, the
range that holds each slot's rank. Slots with the same range follow one leader. When every range is
small, its entries go to a buffer, and the remaining launches find nothing to do.
"""

from collections.abc import Iterator
from functools import partial

from minphi.kernels.compile.builder_code import I32, I64, Expr, larger, smaller, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.cuda.instructions_code import (
    barrier,
    register,
    shared_array,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.select import schedule
from minphi.kernels.cuda.select.radix_code import Radix, Range
from minphi.kernels.cuda.select.scan_code import Pack, is_between
from minphi.kernels.cuda.select.schedule import CANDIDATES, GpuVariant
from minphi.kernels.select.jobs import TOP


def build(variant: GpuVariant) -> Source:
    f = _Pass(variant)
    wait_for_previous_kernel(f.builder)
    for test, write in (f.stage < 0, f.clear_record), (f.stage == 0, f.count_row):
        with f.when(test):
            write()
            f.leave()
    with f.when(f.stage > 1):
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

    def _tiles(self) -> Iterator[list[Pack]]:
        """Passes turn round, to begin with what the cache still has."""
        return self.scan(self._row.x, self.thread, (self._split, self._splits), self.stage & 1 != 0)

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
        self.clear(self._counts, bins := self.thread.like(self.gpu.bins))
        barrier(self)
        total = self.count_first(self._counts, self._tiles())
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
            new = self.narrowed(old, self._histogram(self.stage - 1, self.leader(before)))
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
                for _, entry in self.each(tile):
                    self.count_in(counts, entry, low, high, shift)
        self._flush(bins)

    def filter(self) -> None:
        """Entries wait in shared memory, so that a block claims room in a buffer only once."""
        gpu, own = self.gpu, self.thread.cast("zext", I64)
        room, space = 4 * gpu.bins // gpu.entry_bytes, self._counts.type.addrspace
        waiting = self._counts.cast("bitcast", self.entry.as_pointer(space))
        found, claimed = shared_array(self, I32, gpu.slots), shared_array(self, I64, gpu.slots)
        with self.when(self._is_scribe):
            self.header[schedule.FILTERED_AT] = self.stage
        self.clear(found, self.thread.like(gpu.slots))
        barrier(self)
        for tile in self._tiles():
            for slot in self._led_slots():
                low, high = self._lows[slot], self._highs[slot]
                test = (
                    high.__ge__ if gpu.job.kind is TOP else partial(is_between, low=low, high=high)
                )
                for entry in self.hits(self._row.x, tile, test):
                    at = self.add(found.at(slot), 1)
                    for fits in self.branches(at < room):
                        if fits:
                            waiting.at(slot * room)[at] = entry
                        else:
                            self._keep(slot, self._claim(slot, own.like(1)), entry)
        barrier(self)
        with self.when(own < self._slots), self.when(found[own] != 0):
            claimed[own] = self._claim(own, smaller(found[own], room).cast("zext", I64))
        barrier(self)
        for slot in self._led_slots():
            with self.range(
                self.thread, smaller(found[slot], room), gpu.threads, self.rolled()
            ) as i:
                self._keep(slot, claimed[slot] + i.cast("zext", I64), waiting.at(slot * room)[i])

    def _claim(self, slot: Expr, count: Expr) -> Expr:
        return self.add(self.header.at(schedule.COUNTS + slot), count)

    def _keep(self, slot: Expr, at: Expr, entry: Expr) -> None:
        buffers, capacity = (
            self.record(self.block, self.layout.buffers, self.entry),
            self.layout.capacity,
        )
        with self.when(at < capacity):
            buffers[slot * capacity + at] = entry
