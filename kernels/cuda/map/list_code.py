"""The GPU's kernel for a list. A block takes one tile of one item. See `lists`."""

from llvmlite import ir

from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile import cuda_toolchain
from minphi.kernels.compile.builder_code import I32, I64, Expr, larger, smaller, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.cuda.instructions_code import parameter_at, register, wait_for_previous_kernel
from minphi.kernels.cuda.map.lists import ListVariant, table_type
from minphi.kernels.cuda.map.loop_code import modules_of
from minphi.kernels.cuda.map.pack_code import Packs, Sweep
from minphi.kernels.cuda.map.tiling import THREADS


def build(variant: ListVariant) -> Source:
    loop = variant.loop
    modules, f = modules_of(loop.body.formula), _Tile(variant)
    thread, whole = register(f, "tid.x"), f.constant(0, I32)
    wait_for_previous_kernel(f.builder)
    if variant.is_dense:
        stray = f.constant(0)
        for n, moves in enumerate(loop.swept_moves):
            stray |= f.addresses[n] & moves * (loop.width * loop.body.itemsizes[n] - 1)
        whole = where(stray == 0, f.size & -loop.width, 0)
        with f.when((first := f.start + thread * loop.width) < whole):
            _sweep(f, first, whole, loop.width)
    # Single elements: the end of a dense item, and the whole of any other or an unaligned one.
    stop, step = smaller(f.start + variant.tile, f.size), THREADS * loop.unroll
    with f.range(larger(f.start, whole) + thread, stop, step, f.rolled()) as first:
        _sweep(f, first, stop, 1)
    f.leave()
    return Source(f, modules, THREADS)


def _sweep(f: Sweep, first: Expr, stop: Expr, width: int) -> None:
    indices = [first + u * THREADS * width for u in range(f.variant.unroll)]
    packs = Packs(f, first.like(0), width)
    packs.load_fixed()
    packs.sweep(indices, [None, *(index < stop for index in indices[1:])], first)


class _Tile(Sweep):
    """It begins by looking up the block's item."""

    def __init__(self, variant: ListVariant) -> None:
        self._table, loop = table_type(variant), variant.loop
        super().__init__(
            cuda_toolchain.new_module(), ENTRY, [ir.ArrayType(I64, self._table.itemsize // 8)]
        )
        self.variant, self.index, self.kept, self.spans = loop, I32, [], {}
        block, zero = register(self, "ctaid.x"), self.constant(0, I32)
        item, last = zero, self._table["first_blocks"].shape[0] - 1
        for bit in reversed(range(last.bit_length())):
            probe = smaller(item + (1 << bit), last)
            item = where(self._read("first_blocks", probe) <= block, probe, item)
        self.start = (block - self._read("first_blocks", item)) * variant.tile

        found = {n: self._read("shared", zero + k) for k, n in enumerate(variant.shared)}
        for k, n in enumerate(variant.own):
            found[n] = self._read("operands", item + k * (last + 1))
        self.addresses = [found[n] for n in sorted(found)]
        count, each = self._table["words"].shape[1], 3 + len(found)
        self.size, *dims = [self._read("words", item * count + k) for k in range(count)]
        if variant.is_dense:
            dims = [self.size, zero, zero, *[zero + int(moves) for moves in loop.swept_moves]]
        self.swept = [dims[start : start + each] for start in range(0, len(dims), each)]

    def _read(self, field: str, index: Expr) -> Expr:
        assert self._table.fields
        kind, offset = self._table.fields[field][:2]
        size = kind.base.itemsize
        return parameter_at(self, index * size + offset, ir.IntType(8 * size))
