"""What the CPU's selection kernels share: their words, their slots, and the top elements."""

from collections.abc import Callable

from llvmlite import ir

from minphi.kernels.compile.builder_code import (
    F64,
    I32,
    I64,
    Expr,
    larger,
    smaller,
    where,
)
from minphi.kernels.compile.cpu import ENTRY, Source
from minphi.kernels.cpu.convert_code import CpuConverter
from minphi.kernels.cpu.map.block_code import prefer_wide_vectors
from minphi.kernels.cpu.prefetch_code import prefetch
from minphi.kernels.cpu.select.quickselect_code import KEY, RANK, SKIP
from minphi.kernels.cpu.select.scan_code import Scans
from minphi.kernels.cpu.select.schedule import SLOT_WORDS, Layout
from minphi.kernels.cpu.words import OPERANDS, STRIDES
from minphi.kernels.select.job_code import Lookup, Row, Selector
from minphi.kernels.select.jobs import QUANTILE, Sizes, Variant

_DIM_WORDS = STRIDES + len(Row._fields)
_PREFETCH_DISTANCE = 16


class Task(Selector):
    def __init__(self, variant: Variant) -> None:
        super().__init__(ir.Module(), ENTRY, [I64.as_pointer(), I32])
        prefer_wide_vectors(self)
        words, self.number = self.arguments[0].at(OPERANDS), self.arguments[1].cast("sext", I64)
        given = [words[i] for i in range(4 + len(Sizes._fields) + len(Layout._fields))]
        self.variant, self.convert = variant, CpuConverter(self.builder)
        self._bases, self.scratch = given[:3], given[3]
        self.sizes = Sizes(*given[4 : 4 + len(Sizes._fields)])
        self.layout = Layout(*given[4 + len(Sizes._fields) :])
        self.dims = words.at(len(given))
        self._quantiles = self.dims.at(self.layout.space_rank * _DIM_WORDS)
        self.comparators = self._quantiles.at(2 * self.sizes.quantiles)
        self.scans, self.itemsize = (
            Scans(self, variant, self.sizes.flip, False),
            variant.dtype.itemsize,
        )

    def source(self) -> Source:
        self.leave()
        return Source((str(self.module),))

    def quantile(self, j: Expr) -> Expr:
        return self._quantiles[j].cast("bitcast", F64)

    def sorted_quantile(self, j: Expr) -> Expr:
        return self.quantile(self.sizes.quantiles + j)

    def share(self) -> tuple[Expr, Expr]:
        """The task's first row, and one past its last."""
        each = (self.sizes.rows + self.layout.tasks - 1) // self.layout.tasks
        return self.number * each, smaller((self.number + 1) * each, self.sizes.rows)

    def locate(self, number: Expr) -> tuple[Row, Expr]:
        """A row, and how many are left along the innermost dimension, itself included."""
        addresses, index = list(map(self.variable, self._bases)), self.variable(number)
        with self.range(0, self.layout.space_rank, hints=self.scalar_hints()) as axis:
            dim = self.dims.at(axis * _DIM_WORDS)
            for n, address in enumerate(addresses):
                address += index % dim[0] * dim[STRIDES + n]
            index.set(index // dim[0])
        return Row(*[one.get() for one in addresses]), self.dims[0] - number % self.dims[0]

    def moved(self, row: Row, steps: Expr) -> Row:
        """Along the innermost dimension."""
        return Row(*[address + steps * self.dims[STRIDES + n] for n, address in enumerate(row)])

    def gather(self, first: Expr, length: Expr, rows: Expr, target: Expr) -> None:
        """Copies neighbouring strided rows together, since they share their cache lines."""
        step = self.sizes.step * self.itemsize
        with self.range(0, length, hints=self.scalar_hints()) as i:
            prefetch(self, first + (i + _PREFETCH_DISTANCE) * step)
            with self.range(0, rows, hints=self.scalar_hints()) as row:
                element = self.elements(first + i * step + row * self.dims[STRIDES])[0]
                target[row * self.layout.region + i] = element

    def list_ranks(self, slots: Expr, nans: Expr) -> Expr:
        """Puts the job's distinct ranks in the slots, and gives the address after them."""
        if not self.variant.has_quantiles:
            slots[RANK] = self.sizes.rank
            return slots.at(SLOT_WORDS).address()
        used, last = self.scans.counter(), self.variable(self.constant(-1))
        with self.range(0, self.sizes.quantiles, hints=self.scalar_hints()) as j:
            for rank in self.neighbours(self.sorted_quantile(j), nans)[:2]:
                with self.when(rank > last):
                    slots[used + RANK] = rank
                    last.set(rank)
                    used += SLOT_WORDS
        return slots.at(used).address()

    def slot_lookup(self, slots: Expr, end: Expr, find: Callable[..., Expr]) -> Lookup:
        """`find` gives the index for a slot's number, key and skip."""

        def lookup(rank: Expr, _: Expr) -> tuple[Expr, Expr | None]:
            at, left = self.scans.counter(), self.variable(end - slots.address())
            left.set(left // (8 * SLOT_WORDS))
            with self.repeat(lambda: left > 1):
                half = left >> 1
                at += where(slots[(at + half) * SLOT_WORDS + RANK] <= rank, half, 0)
                left.set(left - half)
            slot = slots.at(at * SLOT_WORDS)
            is_needed = self.variant.kind is not QUANTILE
            return slot[KEY], find(at.get(), slot[KEY], slot[SKIP]) if is_needed else None

        return lookup

    def collect(
        self,
        source: Expr,
        count: Expr,
        first: Expr,
        key: Expr,
        equals: Expr,
        pairs: Expr,
        room: Expr,
    ) -> None:
        """Lists the keys below `key` and the first `equals` of those at it, each with its index."""
        scans, left = self.scans, self.variable(equals)
        kept, keys = scans.counter(), scans.spread(key)
        for block in scans.blocks(source, count):
            with self.when((mask := block.mask(block.keys <= keys)) != 0):
                for lane in block.lanes_of(where(left > 0, mask, block.mask(block.keys < keys))):
                    own = scans.key_of(source[block.start + lane]).cast("sext", I64)
                    with self.when(((own < key) | (left > 0)) & (kept < room)):
                        pairs[2 * kept], pairs[2 * kept + 1] = own, first + block.start + lane
                        left += where(own < key, 0, own.like(-1))
                        kept += 1

    def write_top(self, row: Row, pairs: Expr) -> None:
        """A merge sort is stable, so equal keys stay in the order of their indices."""
        count = self.sizes.rank + 1
        source, target = (self.variable(p.address()) for p in (pairs, pairs.at(2 * count)))
        width = self.variable(where(self.sizes.is_sorted != 0, 1, count))
        with self.repeat(lambda: width < count):
            old, new = source.pointer_to(I64), target.pointer_to(I64)
            with self.range(0, count, 2 * width, self.scalar_hints()) as start:
                middle, stop = smaller(start + width, count), smaller(start + 2 * width, count)
                left, right = self.variable(start), self.variable(middle)
                with self.range(start, stop, hints=self.scalar_hints()) as i:
                    is_less = old[2 * smaller(right, stop - 1)] < old[2 * left]
                    takes_right = (left == middle) | ((right < stop) & is_less)
                    taken = old.at(2 * where(takes_right, right, left))
                    new[2 * i], new[2 * i + 1] = taken[0], taken[1]
                    right += takes_right.cast("zext", I64)
                    left += (takes_right ^ 1).cast("zext", I64)
            source.set(new.address())
            target.set(old.address())
            width += width.get()
        with self.range(0, count, hints=self.scalar_hints()) as j:
            # The bounds matter only if another thread has changed the row since it was counted.
            index = larger(source.pointer_to(I64)[2 * j + 1], 0)
            self.write_element(row, j, smaller(index, self.sizes.length - 1))
