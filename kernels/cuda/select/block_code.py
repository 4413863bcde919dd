"""Radix select by one block, in a row or among the candidates that `shared_code` has left of it.

The first count serves every rank. Once a range has few entries, they are ranked directly, and a
neighbouring rank is most often among them too.
"""

from collections.abc import Iterator

from minphi.kernels.compile.builder_code import I8, I32, I64, Expr, smaller, where
from minphi.kernels.compile.cuda_toolchain import WrittenSource
from minphi.kernels.cuda.instructions_code import barrier, shared_array, wait_for_previous_kernel
from minphi.kernels.cuda.select import schedule, sort_code
from minphi.kernels.cuda.select.radix_code import Radix, Range
from minphi.kernels.cuda.select.schedule import GpuVariant
from minphi.kernels.select.jobs import TOP

_IN_FLIGHT = 8  # loads of each thread
_MOST_RANKED = 128


def build(variant: GpuVariant) -> WrittenSource:
    f = _Block(variant)
    wait_for_previous_kernel(f.builder)
    nans = f.record(f.block, 0)[schedule.NANS] if variant.slots else f.count_row()
    if variant.job.kind is TOP:
        f.write_top()
    else:
        f.write_results(f.row, nans, lambda rank, slot: f.split(f.entry_at(rank, slot)))
    return f.source()


class _Block(Radix):
    def __init__(self, gpu: GpuVariant) -> None:
        super().__init__(gpu)
        self.row, self._few = self.locate(self.block), min(gpu.threads, _MOST_RANKED)
        self._counter = shared_array(self, self.index, 1)
        self._held = shared_array(self, self.elements(self.row.x).type.pointee, gpu.held or 1)
        # The top entries are sorted where the search has worked.
        keeps_first, ranked = gpu.job.has_quantiles and not gpu.slots, self._few * gpu.entry_bytes
        searching = 2 * ranked + 4 * gpu.bins * (1 + keeps_first)
        work = shared_array(self, I8, max(searching, gpu.top * gpu.entry_bytes))
        space = work.type.addrspace
        self._gathered = work.cast("bitcast", self.entry.as_pointer(space))
        self._ranked = self._gathered.at(self._few)
        self._histogram = work.at(2 * ranked).cast("bitcast", I32.as_pointer(space))
        self._first = self._histogram.at(gpu.bins * keeps_first)
        # The ranks that `_ranked` holds, and the slot whose buffer is read.
        self._known, self._known_count = (self.variable(self.length.like(0)) for _ in range(2))
        self._leader = self.variable(self.constant(0))

    def _indices(self, count: Expr, in_flight: int) -> Iterator[list[Expr]]:
        threads, first = self.gpu.threads, self.thread.cast("zext", self.index)
        with self.range(first, count, threads * in_flight, self.rolled()) as start:
            yield [start + u * threads for u in range(in_flight)]

    def count_row(self) -> Expr:
        """The first pass. It gives the number of NaNs."""
        self.clear(self._first, self.thread.like(self.gpu.bins))
        self._reset_counter()
        nans = self.variable(self.length.like(0))
        for indices in self._indices(self.length, _IN_FLIGHT):
            loaded = [self.load(self.row.x, smaller(i, self.length - 1)) for i in indices]
            for i, bits in zip(indices, loaded, strict=True):
                with self.when(i < self.length):
                    key = self.key_of(bits)
                    if self.gpu.held:
                        self._held[i] = key.cast("trunc", bits.type)
                    self.add(self._first.at(self.first_digit(key)), 1)
                    if (is_nan := self.is_nan(key)) is not None:
                        nans += is_nan.cast("zext", self.index)
        with self.when(nans != 0):
            self.add(self._counter, nans.get())
        barrier(self)
        total = self._counter[0].cast("zext", I64)
        barrier(self)
        return total

    def _entries(self) -> Iterator[Expr]:
        """A `for` over this writes a loop in which the block visits each entry once."""
        gpu, layout, count = self.gpu, self.layout, self.length
        if gpu.slots:
            kept = self.record(self.block, 0)[schedule.COUNTS + self._leader]
            count = self.narrow(smaller(kept, layout.capacity))
            buffer = self.record(self.block, layout.buffers, self.entry).at(
                self._leader * layout.capacity
            )
        for indices in self._indices(count, _IN_FLIGHT // (1 + bool(gpu.held or gpu.slots))):
            places = [smaller(i, count - 1) for i in indices]
            if gpu.slots:
                entries = [buffer[i] for i in places]
            else:
                keys = [self._held[i] if gpu.held else self.load(self.row.x, i) for i in places]
                keys = keys if gpu.held else list(map(self.key_of, keys))
                entries = list(map(self.entry_of, keys, places))
            for i, entry in zip(indices, entries, strict=True):
                with self.when(i < count):
                    yield entry

    def _reset_counter(self) -> None:
        with self.writing():
            self._counter[0] = 0
        barrier(self)

    def entry_at(self, wide: Expr, slot: Expr) -> Expr:
        rank = self.narrow(wide)
        with self.when((rank < self._known) | (rank >= self._known + self._known_count)):
            variables = list(map(self.variable, self._start(rank, slot)))
            left = Range(*variables)
            with self.repeat(
                lambda: (left.total > self._few) & (left.low < left.high), self.rolled()
            ):
                now = Range(*[variable.get() for variable in variables])
                self.clear(self._histogram, self.thread.like(self.gpu.bins))
                barrier(self)
                shift = self.shift(now.low, now.high)
                for entry in self._entries():
                    self.count_in(self._histogram, entry, now.low, now.high, shift)
                barrier(self)
                for variable, value in zip(
                    variables, self.narrowed(now, self._histogram), strict=True
                ):
                    variable.set(value)
            self._rank_directly(left, total := smaller(left.total, self._few))
            self._known.set(rank - left.rank)
            self._known_count.set(total)
        return self._ranked[rank - self._known & self._few - 1]

    def _start(self, rank: Expr, slot: Expr) -> Range:
        if not self.gpu.slots:
            return self.narrowed(self.whole(rank), self._first)
        state = self.state(self.record(self.block, 0)[schedule.FILTERED_AT], slot)
        self._leader.set(state[schedule.LEADER])
        return self.saved_range(state)

    def _rank_directly(self, within: Range, total: Expr) -> None:
        self._reset_counter()
        low, high, own = within.low + 0, within.high + 0, self.thread.cast("zext", self.index)
        for entry in self._entries():
            with self.when((entry >= low) & (entry <= high)):
                self._gathered[self.add(self._counter, 1) & self._few - 1] = entry
        barrier(self)
        with self.when(own < total):
            entry, before = self._gathered[own], self.variable(self.thread.like(0))
            with self.range(0, total) as other:
                before += (self._gathered[other] < entry).cast("zext", I32)
            self._ranked[before] = entry
        barrier(self)

    def write_top(self) -> None:
        """They are collected in any order, then sorted: by their indices, if not by key."""
        last, count = (
            self.entry_at(self.sizes.rank, self.constant(0)),
            self.narrow(self.sizes.rank + 1),
        )
        self._reset_counter()
        top = (
            self._gathered if self.gpu.top else self.record(self.block, self.layout.top, self.entry)
        )
        mask = where(self.sizes.is_sorted != 0, last.like(-1), (1 << self.index_bits) - 1)
        for entry in self._entries():
            with self.when(entry <= last):
                top[smaller(self.add(self._counter, 1), count - 1)] = entry & mask
        if self.gpu.top:
            sort_code.sort_tile(self, top, count.cast("trunc", I32))
            with self.range(
                self.thread.cast("zext", I64), self.sizes.rank + 1, self.gpu.threads, self.rolled()
            ) as j:
                self.write_element(self.row, j, self.split(top[j])[1])
