"""What the GPU's selection kernels share, and the kernel of their gradients."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import islice

from llvmlite import ir

from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile import cuda_toolchain
from minphi.kernels.compile.builder_code import F64, I16, I32, I64, Expr, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.compile.keys_code import infinity_bits, order_key
from minphi.kernels.cuda.instructions_code import (
    GLOBAL,
    GpuConverter,
    offset_of,
    parameter_at,
    positions,
    register,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.select.schedule import MOST_QUANTILES, GpuVariant, Layout
from minphi.kernels.select.job_code import Row, Selector
from minphi.kernels.select.jobs import QUANTILE, TOP, Route, Sizes

_DIM_WORDS = 3 + len(Row._fields)
_SPREAD_SIGNS = 0xBB99  # for prmt: each half is filled with its sign


class Kernel(Selector):
    """`launch` packs its parameters in this order."""

    memory_space = GLOBAL

    def __init__(self, gpu: GpuVariant) -> None:
        words = 5 + len(Sizes._fields) + len(Layout._fields) + gpu.space_rank * _DIM_WORDS
        parameters = [*[I64] * words, ir.ArrayType(I64, MOST_QUANTILES)]
        super().__init__(cuda_toolchain.new_module(), ENTRY, parameters)
        self.gpu, self.variant, self.convert = gpu, gpu.job, GpuConverter(self.builder)
        given = iter(self.arguments)
        *self._bases, self.records, self.stage = islice(given, 5)
        self.sizes = Sizes(*islice(given, len(Sizes._fields)))
        self.layout = Layout(*islice(given, len(Layout._fields)))
        self._dims = [list(islice(given, _DIM_WORDS)) for _ in range(gpu.space_rank)]
        self.key = I64 if gpu.job.dtype.itemsize == 8 else I32
        self.thread, self.block = register(self, "tid.x"), register(self, "ctaid.x", I64)
        self.is_writer = self.thread == 0

    def source(self) -> Source:
        self.leave()
        return Source(self, (), self.gpu.threads, self.gpu.resident)

    def quantile(self, j: Expr) -> Expr:
        return parameter_at(self, j * 8, I64, len(self.arguments) - 1).cast("bitcast", F64)

    def writing(self) -> AbstractContextManager[None]:
        return self.when(self.is_writer)

    def locate(self, number: Expr) -> Row:
        at = positions(self._dims, number)
        return Row(*[offset_of(self._dims, at, n, base) for n, base in enumerate(self._bases)])

    def load(self, start: Expr, index: Expr) -> Expr:
        """An element of the row at `start`, as bits."""
        index = index.cast("zext", I64)
        return self.elements(start)[index if self.gpu.is_contiguous else index * self.sizes.step]

    def key_of(self, bits: Expr) -> Expr:
        (kind, dtype), b = self.variant, self.builder
        value = bits if dtype.kind == "u" else bits.cast("sext", self.key)
        key = Expr(b, order_key(b, value.value, dtype, kind is QUANTILE)).cast("sext", self.key)
        return key ^ self.sizes.flip.cast("trunc", self.key) if kind is TOP else key

    def keys_of_pair(self, word: Expr) -> list[Expr]:
        """`key_of` for two halves in one word, in about half the instructions."""

        def where_signed(pair: Expr) -> Expr:
            return self.call("llvm.nvvm.prmt", I32, pair, pair, pair.like(_SPREAD_SIGNS))

        (kind, dtype), both = self.variant, 0x10001
        magnitude, is_negative = word & 0x7FFF * both, where_signed(word)
        is_nan = where_signed(magnitude + (0x7FFF - infinity_bits(dtype)) * both)
        # Counted from 0x8000, neither half borrows from the other.
        middle = 0x8000 * both - (is_negative & both * (kind is QUANTILE))
        keys = middle + (magnitude & ~is_negative) - (magnitude & is_negative) | is_nan
        keys = keys ^ 0x8000 * both ^ (self.sizes.flip.cast("trunc", I32) if kind is TOP else 0)
        return [half.cast("trunc", I16).cast("sext", I32) for half in (keys, keys >> 16)]


def in_order(entries: list[Expr], pairs: Sequence[tuple[int, int]]) -> list[Expr]:
    """After a sorting network's comparators."""
    entries = list(entries)
    for i, j in pairs:
        a, b = entries[i], entries[j]
        entries[i], entries[j] = where(is_less := a < b, a, b), where(is_less, b, a)
    return entries


def greatest(kind: ir.IntType) -> int:
    return int(1 << kind.width - 1) - 1


def build_route(variant: tuple[GpuVariant, Route]) -> Source:
    """A thread for each value; or for each row, if its values may be added to one element."""
    f, route = Kernel(variant[0]), variant[1]
    number, count = f.block * f.gpu.threads + f.thread.cast("zext", I64), f.sizes.rank + 1
    row = number if route.adds else number // count
    wait_for_previous_kernel(f.builder)
    with f.when(row < f.sizes.rows):
        if route.adds:
            with f.range(0, count, hints=f.rolled()) as j:
                f.carry(route, f.locate(row), j)
        else:
            f.carry(route, f.locate(row), number - row * count)
    return f.source()
