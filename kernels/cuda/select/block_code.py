"""Radix select by one block, in a row or among the candidates that `shared_code` has left of it.

The first count serves every rank. Once a range has few entries, they are ranked directly, and a
neighbouring rank is most often among them too. If it is not, it is the least entry above them.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

from llvmlite import ir

from minphi.kernels.compile.builder_code import I8, I32, I64, Expr, larger, smaller, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.cuda.instructions_code import (
    barrier,
    register,
    shared_array,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.select import schedule, sort_code
from minphi.kernels.cuda.select.kernel_code import greatest
from minphi.kernels.cuda.select.radix_code import Radix, Range
from minphi.kernels.cuda.select.scan_code import is_between
from minphi.kernels.cuda.select.schedule import GpuVariant
from minphi.kernels.cuda.team_code import Teams
from minphi.kernels.plan.spaces import ceil_div
from minphi.kernels.select.jobs import QUANTILE, TOP

_IN_FLIGHT = 4  # candidates that a thread loads at a time
_MOST_RANKED = 128


def build(variant: GpuVariant) -> Source:
    f = _Block(variant)
    wait_for_previous_kernel(f.builder)
    blocks = register(f, "nctaid.x", I64)
    rows = f.range(f.block, f.sizes.rows, blocks, f.rolled())
    with rows if variant.is_looping else nullcontext(f.block) as f.block:
        f.select_row()
    return f.source()


class _Block(Radix):
    def __init__(self, gpu: GpuVariant) -> None:
        super().__init__(gpu)
        self._few = min(gpu.threads, _MOST_RANKED)
        self._counter = shared_array(self, self.index, 1)
        # The top entries are sorted where the search has worked.
        keeps_first, ranked = gpu.job.has_quantiles and not gpu.slots, self._few * gpu.entry_bytes
        searching = 2 * ranked + 4 * gpu.bins * (1 + keeps_first)
        work = shared_array(self, I8, max(searching, 2 * gpu.top * gpu.sorted_bytes))
        space = work.type.addrspace
        self._gathered = work.cast("bitcast", self.entry.as_pointer(space))
        self._ranked = self._gathered.at(self._few)
        self._histogram = work.at(2 * ranked).cast("bitcast", I32.as_pointer(space))
        self._first = self._histogram.at(gpu.bins * keeps_first)

    def select_row(self) -> None:
        self.row = self.locate(self.block)
        # The ranks that `_ranked` holds, and the slot whose buffer is read.
        self._known, self._known_count = (self.variable(self.length.like(0)) for _ in range(2))
        self._leader = self.variable(self.constant(0))
        self._known_high = self.variable(self.constant(0, self.entry))
        if self.variant.kind is TOP:
            self.write_top()
        else:
            # A shared row's candidates may end between the neighbours.
            upper = None if self.gpu.slots else self._upper_neighbour
            self.write_results(self.row, self.begin(), self._at_rank, upper)
        if self.gpu.is_looping:
            barrier(self)

    def begin(self) -> Expr:
        """The first pass, unless other blocks have made it. It gives the number of NaNs."""
        if self.gpu.slots:
            return self.record(self.block, 0)[schedule.NANS]
        self.clear(self._first, self.thread.like(self.gpu.bins))
        self._reset_counter()
        nans = self.count_first(self._first, self.scan(self.row.x, self.thread))
        with self.when((self.lane == 0) & (nans != 0)):
            self.add(self._counter, nans)
        barrier(self)
        if not self.variant.has_quantiles:
            return self.constant(0)
        total = self._counter[0].cast("zext", I64)
        barrier(self)
        return total

    def _entries(self, test: Callable[[Expr], Expr] | None = None) -> Iterator[Expr]:
        """A `for` over this writes a loop in which the block visits each entry that passes."""
        if not self.gpu.slots:
            for packs in self.scan(self.row.x, self.thread):
                every = (entry for _, entry in self.each(packs))
                yield from self.hits(self.row.x, packs, test) if test else every
            return
        layout, threads = self.layout, self.gpu.threads
        kept = self.record(self.block, 0)[schedule.COUNTS + self._leader]
        count, first = smaller(kept, layout.capacity), self.thread.cast("zext", I64)
        count, first = self.narrow(count), self.narrow(first)
        buffer = self.record(self.block, layout.buffers, self.entry)
        buffer = buffer.at(self._leader * layout.capacity)
        with self.range(first, count, threads * _IN_FLIGHT, self.rolled()) as start:
            indices = [start + u * threads for u in range(_IN_FLIGHT)]
            for i, entry in [(i, buffer[smaller(i, count - 1)]) for i in indices]:
                with self.when((i < count) & test(entry) if test else i < count):
                    yield entry

    def _reset_counter(self) -> None:
        with self.writing():
            self._counter[0] = 0
        barrier(self)

    def _at_rank(self, wide: Expr, slot: Expr) -> tuple[Expr, Expr]:
        rank = self.narrow(wide)
        # A quantile needs no index, so any of its ties will do.
        takes_any_tie = self.variant.kind is QUANTILE

        def is_enough(left: Range) -> Expr:
            is_few = left.total <= self._few
            return is_few | self.has_one_key(left.low, left.high) if takes_any_tie else is_few

        with self.when((rank < self._known) | (rank >= self._known + self._known_count)):
            left = self._search(rank, slot, is_enough)
            for is_tied in self.branches(left.total > self._few) if takes_any_tie else [False]:
                self._take_ties(left) if is_tied else self._rank_directly(left)
            self._known.set(rank - left.rank)
            self._known_count.set(left.total)
            self._known_high.set(left.high)
        return self.split(self._known_entry(rank))

    def _known_entry(self, rank: Expr) -> Expr:
        return self._ranked[rank - self._known & self._few - 1]

    def _upper_neighbour(self, wide: Expr, slot: Expr) -> tuple[Expr, Expr]:
        found = self.variable(self._known_entry(rank := self.narrow(wide)))
        with self.when(rank >= self._known + self._known_count):
            found.set(self.constant(greatest(self.entry), self.entry))
            for entry in self._entries():
                found.set(where(entry > self._known_high, smaller(entry, found.get()), found))
            teams = Teams(self, self.gpu.threads, is_looping=True)
            found.set(*teams.reduce([found.get()], [smaller], self.gpu.threads, 1))
        return self.split(found.get())

    def _take_ties(self, within: Range) -> None:
        barrier(self)
        with self.when(self.thread < self._few):
            self._ranked[self.thread] = within.low
        barrier(self)

    def _search(self, rank: Expr, slot: Expr, is_enough: Callable[[Range], Expr]) -> Range:
        variables = list(map(self.variable, self._start(rank, slot)))
        left = Range(*variables)
        with self.repeat(lambda: ~is_enough(left) & (left.low < left.high), self.rolled()):
            now = Range(*[variable.get() for variable in variables])
            self.clear(self._histogram, self.thread.like(self.gpu.bins))
            barrier(self)
            shift = self.shift(now.low, now.high)
            for entry in self._entries():
                self.count_in(self._histogram, entry, now.low, now.high, shift)
            barrier(self)
            for variable, value in zip(variables, self.narrowed(now, self._histogram), strict=True):
                variable.set(value)
        return Range(*[variable.get() for variable in variables])

    def _start(self, rank: Expr, slot: Expr) -> Range:
        if not self.gpu.slots:
            return self.narrowed(self.whole(rank), self._first)
        state = self.state(self.record(self.block, 0)[schedule.FILTERED_AT], slot)
        self._leader.set(self.leader(state))
        return self.saved_range(state)

    def _rank_directly(self, within: Range) -> None:
        self._reset_counter()
        total, own = smaller(within.total, self._few), self.thread.cast("zext", self.index)
        for entry in self._entries(lambda entry: is_between(entry, within.low, within.high)):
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
        gpu, rank = self.gpu, self.narrow(self.sizes.rank)
        # Sorting a few too many is quicker than another pass to find the last.
        room = larger(rank + 1 + rank // 4 + self.length // 64, 64)
        room = smaller(room, gpu.top * gpu.is_sorted)
        last, count = self.variable(self.whole(rank).high), self.variable(self.length)

        def through(left: Range) -> Expr:
            return rank - left.rank + left.total

        def is_enough(left: Range) -> Expr:
            return (left.total <= self._few) | (through(left) <= room)

        with self.when(None if gpu.slots else count > larger(room, rank + 1)):
            self.begin()
            left = self._search(rank, self.constant(0), is_enough)
            last.set(left.high)
            count.set(larger(through(left), rank + 1))
            with self.when(count > larger(room, rank + 1)):
                self._rank_directly(left)
                last.set(self._ranked[left.rank & self._few - 1])
                count.set(rank + 1)
        self._reset_counter()
        if not gpu.top:
            top = self.record(self.block, self.layout.top, self.entry)
        else:
            kind = ir.IntType(8 * gpu.sorted_bytes)
            top = self._gathered.cast("bitcast", kind.as_pointer(self._gathered.type.addrspace))
        for entry in self._entries(last.get().__ge__):
            place = smaller(self.add(self._counter, 1), count - 1)
            top[place] = self._sort_key(entry).cast("trunc", top.type.pointee)
        if gpu.top:
            top = sort_code.sort_tile(self, top, gpu.top, count.cast("trunc", I32))
            self._write_sorted(top, rank.cast("trunc", I32))

    def _sort_key(self, entry: Expr) -> Expr:
        if not self.gpu.is_sorted:
            return entry & (1 << self.index_bits) - 1
        return entry >> self.index_bits - 16 | entry & 0xFFFF if self.gpu.is_compact else entry

    def _write_sorted(self, top: Expr, rank: Expr) -> None:
        threads, mask = self.gpu.threads, 0xFFFF if self.gpu.is_compact else -1
        in_flight = min(ceil_div(self.gpu.top, threads), _IN_FLIGHT)
        with self.range(self.thread, rank + 1, threads * in_flight, self.rolled()) as first:
            places = [first + u * threads for u in range(in_flight)]
            indices = [self.index_of(top[smaller(j, rank)] & mask) for j in places]
            loaded = [self.load(self.row.x, index) for index in indices]
            for j, index, bits in zip(places, indices, loaded, strict=True):
                with self.when(j <= rank):
                    self.write_element(self.row, j.cast("zext", I64), index, bits)
