"""Selection near either end of the order, in one pass.

Each of a row's lanes keeps the least entries that it has seen. Then they take the least of all, one
after another.
"""

import itertools

from minphi.kernels.compile.builder_code import I32, I64, Expr, pairwise, smaller, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.cuda.instructions_code import wait_for_previous_kernel
from minphi.kernels.cuda.select.kernel_code import greatest, in_order
from minphi.kernels.cuda.select.scan_code import Pack, Scanner
from minphi.kernels.cuda.select.schedule import GpuVariant
from minphi.kernels.cuda.team_code import Teams
from minphi.kernels.plan.networks import comparators
from minphi.kernels.select.job_code import Row
from minphi.kernels.select.jobs import TOP


def build(variant: GpuVariant) -> Source:
    f = _Extreme(variant)
    number = f.block * (variant.threads // variant.lanes)
    number += (f.thread // variant.lanes).cast("zext", I64)
    row, lane = f.locate(smaller(number, f.sizes.rows - 1)), f.thread % variant.lanes
    wait_for_previous_kernel(f.builder)
    for packs in f.scan(row.x, lane):
        f.keep_least(packs)
    least = f.least_of_all()
    with f.when((number < f.sizes.rows) & (lane == 0)):
        f.write_top(row, least) if variant.job.kind is TOP else f.write_kth(row, least)
    return f.source()


class _Extreme(Scanner):
    def __init__(self, gpu: GpuVariant) -> None:
        super().__init__(gpu)
        self._greatest = self.constant(greatest(self.entry), self.entry)
        self._kept = [self.variable(self._greatest) for _ in range(gpu.top)]
        self._rank, self._flip = self.narrow(self.sizes.rank), self._greatest.like(0)
        if gpu.job.kind is not TOP:  # a rank near the greatest is near the least once inverted
            is_late = self._rank >= gpu.top
            self._rank = where(is_late, self.length - 1 - self._rank, self._rank)
            self._flip = is_late.cast("sext", self.entry)

    def keep_least(self, packs: list[Pack]) -> None:
        entries = [
            where(pack.is_inside, entry ^ self._flip, self._greatest)
            for pack in packs
            for entry in self.entries_of(pack)
        ]
        kept, size = [one.get() for one in self._kept], self.gpu.top
        for first in range(0, len(entries), size):
            batch = in_order(part := entries[first : first + size], comparators(len(part)))
            # The lesser of each pair, from opposite ends, are the least of both and are bitonic.
            kept[size - len(batch) :] = map(smaller, kept[size - len(batch) :], batch[::-1])
            gaps = [size >> level for level in range(1, size.bit_length())]
            kept = in_order(kept, [(i, i | g) for g in gaps for i in range(size) if not i & g])
        for variable, value in zip(self._kept, kept, strict=True):
            variable.set(value)

    def least_of_all(self) -> list[Expr]:
        teams, found = Teams(self, self.gpu.threads, is_looping=False), []
        kept = [one.get() for one in self._kept]
        while kept:
            (least,) = teams.reduce(kept[:1], [smaller], self.gpu.lanes, 1)
            was_own = kept[0] == least
            kept = [where(was_own, later, one) for one, later in itertools.pairwise(kept)]
            found.append(least ^ self._flip)
        return found

    def write_kth(self, row: Row, least: list[Expr]) -> None:
        chosen = least[0]
        for rank, entry in enumerate(least):
            chosen = where(self._rank == rank, entry, chosen)
        self.write_element(row, self.constant(0), self.index_of(chosen))

    def write_top(self, row: Row, least: list[Expr]) -> None:
        indices = list(map(self.index_of, least))
        for j, index in enumerate(indices):
            place = self.constant(j)
            if not self.gpu.is_sorted:
                earlier = [(self._rank >= i) & (other < index) for i, other in enumerate(indices)]
                place = pairwise(Expr.__add__, [one.cast("zext", I32) for one in earlier])
            with self.when(self._rank >= j):
                self.write_element(row, place.cast("zext", I64), index)
