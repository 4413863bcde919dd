"""The steps of radix select, which a block's threads take together.

A step counts the entries of a range by their next bits, and keeps the bin that holds the rank.
When the key's bits run out, the index's follow.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from minphi.kernels.compile.builder_code import I1, I32, I64, Expr, larger, smaller, where
from minphi.kernels.compile.keys_code import key_range
from minphi.kernels.cuda.instructions_code import GLOBAL, barrier, exchange, shared_array
from minphi.kernels.cuda.map.variants import WARP
from minphi.kernels.cuda.select import schedule
from minphi.kernels.cuda.select.scan_code import Pack, Scanner, is_between
from minphi.kernels.cuda.select.schedule import STATE_WORDS, GpuVariant


class Range(NamedTuple):
    """The entries from `low` to `high`, of which the one at `rank` is sought."""

    low: Expr
    high: Expr
    rank: Expr
    total: Expr


class Radix(Scanner):
    def __init__(self, gpu: GpuVariant) -> None:
        super().__init__(gpu)
        self.digit_bits, self.lane = gpu.bins.bit_length() - 1, self.thread & WARP - 1
        self._notes = shared_array(self, self.index, WARP + 3)

    def record(self, row: Expr, offset: Expr | int, kind: ir.IntType = I64) -> Expr:
        return (self.records + row * self.layout.record_bytes + offset).pointer_to(kind, GLOBAL)

    def state(self, stage: Expr, slot: Expr) -> Expr:
        """In the record of the block's row."""
        first = self.record(self.block, self.layout.states)
        return first.at((stage * self.gpu.slots + slot) * STATE_WORDS)

    def leader(self, state: Expr) -> Expr:
        return state[schedule.LEADER] if self.gpu.slots > 1 else self.constant(0)

    def bound(self, state: Expr, word: int) -> Expr:
        return state.at(word).cast("bitcast", self.entry.as_pointer(GLOBAL))

    def saved_range(self, state: Expr) -> Range:
        low, high = (self.bound(state, word)[0] for word in (schedule.LOW, schedule.HIGH))
        return Range(
            low, high, self.narrow(state[schedule.RANK]), self.narrow(state[schedule.COUNT])
        )

    def add(self, counter: Expr, amount: Expr | int) -> Expr:
        """Atomically. It gives the count before."""
        step = amount.value if isinstance(amount, Expr) else counter.type.pointee(amount)
        return Expr(self.builder, self.builder.atomic_rmw("add", counter.value, step, "monotonic"))

    def whole(self, rank: Expr) -> Range:
        least, most = key_range(self.variant.dtype)
        ends = least << self.index_bits, (most + 1 << self.index_bits) - 1
        low, high = (self.constant(end, self.entry) for end in ends)
        return Range(low, high, rank, self.length)

    def first_digit(self, key: Expr) -> Expr:
        """The bin within the whole range, in fewer instructions."""
        shift = max(8 * self.variant.dtype.itemsize - self.digit_bits, 0)
        return (key - key_range(self.variant.dtype)[0] >> shift).cast("trunc", I32)

    def count_first(self, histogram: Expr, tiles: Iterator[list[Pack]]) -> Expr:
        """The first step's count. It gives the warp's number of NaNs."""
        nans = self.variable(self.constant(0, I32))
        for packs in tiles:
            for key, _ in self.each(packs):
                self.add(histogram.at(self.first_digit(key)), 1)
                if (is_nan := self.is_nan(key)) is not None:
                    nans += is_nan.cast("zext", I32)
        return self.warp_sums(nans.get())[1] if self.variant.has_quantiles else nans.get()

    def shift(self, low: Expr, high: Expr) -> Expr:
        """The bits below a bin's. One step never takes bits of both the key and the index."""
        b, gap = self.builder, high - low
        halves = [(gap >> n).cast("trunc", I64) for n in range(0, self.entry.width, 64)]
        bits = self.constant(0)
        for i, half in enumerate(halves):
            bits = where(half != 0, 64 * (i + 1) - Expr(b, b.ctlz(half.value, I1(0))), bits)
        least = where(self.has_one_key(low, high), 0, bits.like(self.index_bits))
        return larger(bits - self.digit_bits, least).cast("zext", self.entry)

    def count_in(self, histogram: Expr, entry: Expr, low: Expr, high: Expr, shift: Expr) -> None:
        with self.when(is_between(entry, low, high)):
            self.add(histogram.at((entry - low >> shift).cast("trunc", I32)), 1)

    def clear(self, histogram: Expr, bins: Expr) -> None:
        with self.range(self.thread, bins, self.gpu.threads) as i:
            histogram[i] = 0

    def warp_sums(self, value: Expr) -> tuple[Expr, Expr]:
        """Over the earlier lanes, and over all."""
        before = value.like(0)
        for level in range(5):
            other = exchange(self, value, 1 << level)
            before, value = (
                where(self.lane & 1 << level != 0, before + other, before),
                value + other,
            )
        return before, value

    def narrowed(self, whole: Range, histogram: Expr) -> Range:
        """To the bin that holds the rank. The histogram must be complete, and is then free."""
        share, notes, warp = self.gpu.bins // self.gpu.threads, self._notes, self.thread >> 5
        first = self.thread * share
        counts = [histogram[first + j].cast("zext", self.index) for j in range(share)]
        own = sum(counts[1:], counts[0])
        below, total = self.warp_sums(own)
        if self.gpu.threads > WARP:
            with self.when(self.lane == 0):
                notes[warp] = total
            barrier(self)
            earlier = where(self.lane < warp, notes[smaller(self.lane, warp)], 0)
            below = below + self.warp_sums(earlier)[1]
        with self.when((below <= whole.rank) & (whole.rank < below + own)):
            found = [first.cast("zext", self.index), below, counts[0]]
            for j in range(1, share):
                below = below + counts[j - 1]
                later = first.cast("zext", self.index) + j, below, counts[j]
                found = [
                    where(below <= whole.rank, *pair) for pair in zip(later, found, strict=True)
                ]
            for i, value in enumerate(found):
                notes[WARP + i] = value
        barrier(self)
        digit, below, inside = (notes[WARP + i] for i in range(3))
        barrier(self)
        shift = self.shift(whole.low, whole.high)
        low = whole.low + (digit.cast("zext", self.entry) << shift)
        high = smaller(low + ((1 << shift) - 1), whole.high)
        last = low & -1 << self.index_bits | (self.length - 1).cast("zext", self.entry)
        high = where(self.has_one_key(low, high), smaller(high, last), high)
        return Range(low, high, whole.rank - below, inside)

    def has_one_key(self, low: Expr, high: Expr) -> Expr:
        return (low ^ high) >> self.index_bits == 0
