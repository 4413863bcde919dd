"""How some threads read a row together: as aligned vectors, and then the elements at its edges."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import ir

from minphi.core.dtypes import HALVES
from minphi.kernels.compile.builder_code import I1, I32, I64, Expr, smaller, where
from minphi.kernels.cuda import vector_code
from minphi.kernels.cuda.instructions_code import GLOBAL
from minphi.kernels.cuda.select.kernel_code import Kernel, greatest
from minphi.kernels.cuda.select.schedule import GpuVariant


class Pack(NamedTuple):
    is_inside: Expr
    first: Expr  # its first element's index
    keys: list[Expr]


class Scanner(Kernel):
    """An entry is a key with its index below it. So no two are equal, and their order is stable."""

    def __init__(self, gpu: GpuVariant) -> None:
        super().__init__(gpu)
        self.entry, self.index = ir.IntType(8 * gpu.entry_bytes), I64 if gpu.is_long else I32
        self.index_bits, self.length = 4 * gpu.entry_bytes, self.narrow(self.sizes.length)

    def narrow(self, value: Expr) -> Expr:
        return value.cast("trunc", self.index)

    def entry_of(self, key: Expr, index: Expr) -> Expr:
        return key.cast("sext", self.entry) << self.index_bits | index.cast("zext", self.entry)

    def entries_of(self, pack: Pack) -> list[Expr]:
        return [self.entry_of(key, pack.first + i) for i, key in enumerate(pack.keys)]

    def split(self, entry: Expr) -> tuple[Expr, Expr]:
        """Its key and its index."""
        return (entry >> self.index_bits).cast("trunc", self.key), self.index_of(entry)

    def index_of(self, entry: Expr) -> Expr:
        """It is in the row, even if another stream is changing that."""
        index = self.narrow(entry) & greatest(self.index)
        return smaller(index, self.length - 1).cast("zext", I64)

    def scan(
        self,
        start: Expr,
        lane: Expr,
        share: tuple[Expr, Expr] | None = None,
        is_backward: Expr | None = None,
    ) -> Iterator[list[Pack]]:
        """A `for` over this writes a loop. `share` is which of how many teams the lanes are."""
        gpu, lane, width = self.gpu, lane.cast("zext", self.index), self.gpu.width
        team, teams = share or (lane.like(0), lane.like(1))
        head = self.narrow(-(start // gpu.job.dtype.itemsize)) & width - 1
        head = smaller(head, self.length)
        packed = self.length - head & -width
        with self.range(team * gpu.tile, packed, teams * gpu.tile, self.rolled()) as tile:
            if is_backward is not None:
                tile = where(is_backward, (packed - 1) // gpu.tile * gpu.tile - tile, tile)
            own = head + tile + lane * width
            loading = [
                self._load_pack(start, own, n * gpu.lanes * width, head + packed)
                for n in range(gpu.packs)
            ]
            yield [pack() for pack in loading]
        if width > 1:
            edges = where(team == 0, self.length - packed, 0)
            with self.range(lane, edges, gpu.lanes, self.rolled()) as edge:
                index = where(edge < head, edge, packed + edge)
                yield [Pack(self.constant(1, I1), index, [self.key_of(self.load(start, index))])]

    def _load_pack(self, start: Expr, own: Expr, further: int, end: Expr) -> Callable[[], Pack]:
        first, width = own + further, self.gpu.width
        is_inside = first < end
        if width == 1:
            bits = self.load(start, smaller(first, end - 1))
            return lambda: Pack(is_inside, first, [self.key_of(bits)])
        pointer = self.elements(start).at(own).at(further)
        if self.variant.dtype in HALVES:
            words = vector_code.load(
                pointer.cast("bitcast", I32.as_pointer(GLOBAL)), width // 2, is_inside
            )
            return lambda: Pack(
                is_inside, first, [k for w in words() for k in self.keys_of_pair(w)]
            )
        values = vector_code.load(pointer, width, is_inside)
        return lambda: Pack(is_inside, first, list(map(self.key_of, values())))

    def each(self, packs: list[Pack]) -> Iterator[tuple[Expr, Expr]]:
        """Writes code for every key, with its entry."""
        for pack in packs:
            with self.when(pack.is_inside):
                yield from zip(pack.keys, self.entries_of(pack), strict=True)

    def hits(self, start: Expr, packs: list[Pack], test: Callable[[Expr], Expr]) -> Iterator[Expr]:
        """Writes a loop over the entries that pass. They are taken to be few, and loaded again."""
        mask, width = self.variable(self.constant(0, I32)), self.gpu.width
        for n, pack in enumerate(packs):
            own = mask.like(0)
            for i, entry in enumerate(self.entries_of(pack)):
                own = where(test(entry), own | 1 << n * width + i, own)
            mask.set(where(pack.is_inside, mask | own, mask))
        with self.repeat(lambda: mask != 0, self.rolled()):
            bit = 31 - Expr(self.builder, self.builder.ctlz(mask.value, I1(1)))
            mask.set(mask ^ 1 << bit)
            further = bit // width * (self.gpu.lanes * width) + bit % width
            index = packs[0].first + further.cast("zext", self.index)
            yield self.entry_of(self.key_of(self.load(start, index)), index)


def is_between(entry: Expr, low: Expr, high: Expr) -> Expr:
    b = entry.builder
    return Expr(b, b.icmp_unsigned("<=", (entry - low).value, (high - low).value))
