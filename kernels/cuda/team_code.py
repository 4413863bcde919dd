"""Reductions among some of a block's threads. Every thread of the block must take part."""

from collections.abc import Sequence

from minphi.kernels.compile.builder_code import I64, Combine, Expr, Function, pairwise
from minphi.kernels.cuda.instructions_code import (
    barrier,
    exchange,
    register,
    shared_array,
    size_of,
)
from minphi.kernels.cuda.map.variants import WARP

_SHARED_BYTES = 16  # for each thread


class Teams:
    def __init__(self, f: Function, threads: int, is_looping: bool) -> None:
        self._f, self._threads, self._is_looping = f, threads, is_looping
        self._shared = shared_array(f, I64, threads * _SHARED_BYTES // 8)

    def reduce(
        self, values: Sequence[Expr], combines: Sequence[Combine], members: int, gap: int
    ) -> list[Expr]:
        """Each thread gets the totals of its team, whose members are `gap` threads apart."""
        f, totals, end = self._f, list(values), members * gap
        has_whole_warps = gap == 1
        while gap < min(end, WARP):
            totals = [
                c(one, exchange(f, one, gap)) for c, one in zip(combines, totals, strict=True)
            ]
            gap *= 2
        if gap == end or not totals:
            return totals
        if has_whole_warps:
            return self._across_warps(totals, combines, members // WARP)
        thread, size = register(f, "tid.x"), max(size_of(one.type) for one in totals)
        first, together = thread & ~(end - gap), _SHARED_BYTES // size
        for start in range(0, len(totals), together):
            places = {}
            for k in range(start, min(start + together, len(totals))):
                pointer = totals[k].type.as_pointer(self._shared.type.addrspace)
                region = self._shared.at((k - start) * self._threads * size // 8)
                places[k] = region.cast("bitcast", pointer)
                places[k][thread] = totals[k]
            barrier(f)
            for k, place in places.items():
                totals[k] = pairwise(combines[k], [place.at(first)[i] for i in range(0, end, gap)])
            barrier(f)
        return totals

    def _across_warps(self, own: list[Expr], combines: Sequence[Combine], warps: int) -> list[Expr]:
        """A value for each warp takes so little room that each reduction has its own."""
        f, thread = self._f, register(self._f, "tid.x")
        places = [shared_array(f, one.type, self._threads // WARP) for one in own]
        with f.when(thread % WARP == 0):
            for place, one in zip(places, own, strict=True):
                place[thread // WARP] = one
        barrier(f)
        first = thread % self._threads // WARP & -warps
        found = [[place.at(first)[i] for i in range(warps)] for place in places]
        if self._is_looping:
            barrier(f)
        return list(map(pairwise, combines, found))
