"""How the CPU's driver reads its words and moves through its operands, however many there are.

A cursor is an array of one address for each operand. A by-value number rides in its address's
place, and its strides of zero leave it unchanged.
"""

from contextlib import AbstractContextManager

from minphi.kernels.compile.builder_code import I1, I8, I64, VOID, Expr, Function, smaller, where
from minphi.kernels.cpu.map import copy_code
from minphi.kernels.cpu.map.gathering import COLUMN_TILE
from minphi.kernels.cpu.map.schedule import LoopSchedule
from minphi.kernels.cpu.words import COUNT, OPERANDS, STRIDES

_GATHERED_BYTES = COLUMN_TILE * 8 + 2 * copy_code.FILL_BYTES


class Task:
    """One call of the driver. A dimension is a pointer to its words."""

    def __init__(self, f: Function) -> None:
        self.f, words = f, f.arguments[0]
        self.number, self.count = f.arguments[1].cast("sext", I64), words[COUNT]
        self.base = words.at(OPERANDS)
        self.scratch, record = self.base[self.count], self.base.at(self.count + 1)
        fields = [record[i] for i in range(len(LoopSchedule._fields))]
        self.plan = LoopSchedule(*fields)
        self.kept = record.at(len(fields))
        self.swept = self.next_dim(self.kept, self.plan.kept_rank)
        self.block = self.next_dim(self.swept, self.plan.swept_rank).load()
        self.itemsizes = self.next_dim(self.swept, self.plan.swept_rank).at(1)
        self.stores = self.itemsizes.at(self.count)
        self.table = self.stores.at(self.plan.sums)
        self.first_sum = self.count - self.plan.sums

    def share(self) -> tuple[Expr, Expr, Expr, Expr, Expr]:
        """Its range of units, its split, and that split's range of swept indices."""
        plan = self.plan
        group, split = self.number // plan.splits, self.number % plan.splits
        first, start = group * plan.units_per_task, split * plan.split_length
        last = smaller(first + plan.units_per_task, plan.units)
        return first, last, split, start, smaller(start + plan.split_length, plan.swept)

    def next_dim(self, dim: Expr, steps: Expr | int = 1) -> Expr:
        return dim.at((self.count + STRIDES) * steps)

    def few(self, start: Expr | int, stop: Expr) -> AbstractContextManager[Expr]:
        """A loop that is too short for SIMD."""
        return self.f.range(start, stop, hints=self.f.scalar_hints())

    def cursor(self) -> Expr:
        return self.f.array(I64, self.count)

    def advance(self, cursor: Expr, origin: Expr, dim: Expr, steps: Expr) -> None:
        with self.few(0, self.count) as n:
            cursor[n] = origin[n] + dim[n + STRIDES] * steps

    def locate(self, cursor: Expr, origin: Expr, dim: Expr, rank: Expr, index: Expr) -> None:
        """Sets the cursor to a flat index of the `rank` dimensions from `dim` on."""
        f = self.f
        source, left = f.variable(origin), f.variable(index)
        with self.few(1, rank) as axis:
            inner = self.next_dim(dim, axis - 1)
            self.advance(cursor, source.get(), inner, left % inner[0])
            left.set(left // inner[0])
            source.set(cursor)
        # With no dimension the index is 0, so the words that stand in for one do not matter.
        last = where(rank > 0, self.next_dim(dim, rank - 1), self.kept)
        self.advance(cursor, source.get(), last, left.get())

    def run(
        self,
        cursor: Expr,
        across: Expr,
        down: Expr,
        rows: Expr,
        start: Expr,
        stop: Expr,
        sums: Expr,
    ) -> None:
        """`across` and `down` are arrays of strides. See `block_code`."""
        self.f.call(self.block, VOID, cursor, across, down, rows, start, stop, sums)

    def store(self, k: Expr, values: Expr, count: Expr, cursor: Expr, dim: Expr) -> None:
        """Converts some of sum k's values into its output, along a dimension."""
        n = self.first_sum + k
        self.f.call(self.stores[k], VOID, values, count, cursor[n], dim[n + STRIDES])


def remaining(dim: Expr, index: Expr) -> Expr:
    """The steps from a flat index to the end of the innermost dimension."""
    return dim[0] - index % dim[0]


class Gatherer:
    """Holds a dense copy of a block of each gathered input."""

    def __init__(self, task: Task) -> None:
        f, self._task = task.f, task
        self._count = f.call("llvm.ctpop.i64", I64, task.plan.gathered)
        self._copies = f.array(I8, self._count * _GATHERED_BYTES).address()
        self._sources, self._lengths = f.array(I64, self._count), f.array(I64, self._count)
        with task.few(0, self._count) as k:
            self._sources[k] = self._lengths[k] = 0

    def gather(
        self, cursor: Expr, origin: Expr, dim: Expr, block: Expr, first: Expr, length: Expr
    ) -> None:
        """Points the cursor at copies of a block past `origin`, whose indices start at `first`."""
        task, f = self._task, self._task.f
        left = f.variable(task.plan.gathered)
        with task.few(0, self._count) as k:
            n = f.call("llvm.cttz.i64", I64, left, f.constant(1, I1))
            left.set(left & (left - 1))
            source, size = origin[n] + block * dim[n + STRIDES], task.itemsizes[n]
            copy = self._copies + k * _GATHERED_BYTES
            with f.when((source != self._sources[k]) | (length > self._lengths[k])):
                self._sources[k], self._lengths[k] = source, length
                copy_code.gather(f, source, task.table.at(task.plan.pitch * n), copy, length, size)
            cursor[n] = copy - first * size
