"""SIMD scans over a row's elements, or over keys that have been made of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from llvmlite import ir

from minphi.kernels.compile.builder_code import I1, I8, I32, I64, Expr, Function, Variable, where
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.compile.keys_code import order_key
from minphi.kernels.compile.scalar_code import splat
from minphi.kernels.compile.tables_code import table_data
from minphi.kernels.cpu.select.schedule import key_bytes
from minphi.kernels.select.jobs import QUANTILE, TOP, Variant

_BLOCK_BYTES = 64 if has_feature("avx512bw") else 32


class Scans:
    """Writes loops into a function. Memory holds keys, or else the variant's elements."""

    def __init__(self, f: Function, variant: Variant, flip: Expr, holds_keys: bool) -> None:
        self.f, self._variant, self._flip, self._holds_keys = f, variant, flip, holds_keys
        self.key = ir.IntType(8 * key_bytes(variant.dtype))
        self.lanes = 8 * _BLOCK_BYTES // self.key.width
        self.least, self.most = -1 << self.key.width - 1, (1 << self.key.width - 1) - 1
        self.stored = self.key if holds_keys else ir.IntType(8 * variant.dtype.itemsize)
        self._vector = ir.VectorType(self.key, self.lanes)

    def key_of(self, bits: Expr) -> Expr:
        """Of one element, or of a vector."""
        if self._holds_keys:
            return bits
        is_vector, (kind, dtype) = isinstance(bits.type, ir.VectorType), self._variant
        key = Expr(bits.builder, order_key(bits.builder, bits.value, dtype, kind is QUANTILE))
        key = key.cast("sext", self._vector if is_vector else self.key)
        flip = self._flip.cast("trunc", self.key)
        return key ^ (self.spread(flip) if is_vector else flip) if kind is TOP else key

    def spread(self, value: Expr) -> Expr:
        narrow = value.cast("trunc", self.key)
        return Expr(value.builder, splat(value.builder, narrow.value, self.lanes))

    def blocks(self, source: Expr, count: Expr) -> Iterator["Block"]:
        """A `for` over this writes the loop over whole vectors, then the code for the rest."""
        f, kind = self.f, ir.VectorType(self.stored, self.lanes)
        whole = count & -self.lanes
        with f.range(0, whole, self.lanes, f.scalar_hints()) as start:
            bits = source.at(start).cast("bitcast", kind.as_pointer()).load(align=1)
            yield Block(self, start, self.key_of(bits), None)
        with f.when(whole < count):
            lanes = Expr(f.builder, self._vector(list(range(self.lanes))))
            valid = lanes < self.spread(count - whole)
            name, zeros = f"llvm.masked.load.v{self.lanes}{self.stored}.p0", f.constant(0, kind)
            pointer = source.at(whole).cast("bitcast", kind.as_pointer())
            bits = f.call(name, kind, pointer, f.constant(1, I32), valid, zeros)
            yield Block(self, whole, self.key_of(bits), valid)

    def tally(self, source: Expr, count: Expr, key: Expr) -> tuple[Expr, Expr]:
        """How many keys are below `key`, and how many equal it."""
        less, same, keys = self.counter(), self.counter(), self.spread(key)
        for block in self.blocks(source, count):
            less += block.count(block.keys < keys)
            same += block.count(block.keys == keys)
        return less.get(), same.get()

    def keep(self, source: Expr, count: Expr, low: Expr, high: Expr, target: Expr) -> Expr:
        """Copies the keys in low..high, perhaps spoiling a vector after them, and counts them."""
        kept, lows, highs = self.counter(), self.spread(low), self.spread(high)
        for block in self.blocks(source, count):
            kept += block.store((block.keys >= lows) & (block.keys <= highs), target.at(kept))
        return kept.get()

    def find(self, source: Expr, count: Expr, key: Expr, skip: Expr) -> Expr:
        """The index of the occurrence of `key` that has `skip` others before it."""
        f, keys = self.f, self.spread(key)
        left, index = f.variable(skip), self.counter()  # 0 if another thread is changing the row
        with self.leaving() as leave:
            for block in self.blocks(source, count):
                with f.when(left < (same := block.count(block.keys == keys))):
                    for lane in block.lanes_of(block.mask(block.keys == keys)):
                        index.set(block.start + lane)
                        leave(left <= 0)
                        left += -1
                left.set(left - same)
        return index.get()

    def among_few(self, keys: Expr, count: Expr, rank: Expr) -> Expr:
        """The key at `rank`: the greatest that has at most `rank` below it. It writes 3 more."""
        f, best = self.f, self.f.variable(self.f.constant(self.least, self.key))
        keys[count] = keys[count + 1] = keys[count + 2] = self.most
        ranks, name = self.spread(rank), f"llvm.vector.reduce.smax.v{self.lanes}{self.key}"
        with self.leaving() as leave:
            for block in self.blocks(keys, count):
                counters = [f.variable(f.constant(0, self._vector)) for _ in range(4)]
                with f.range(0, count, 4, f.scalar_hints()) as i:
                    for offset, counter in enumerate(counters):
                        is_above = block.keys > self.spread(keys[i + offset])
                        counter.set(counter - is_above.cast("sext", self._vector))
                below = (counters[0] + counters[1]) + (counters[2] + counters[3])
                fits = block.only_valid(below <= ranks)
                largest = f.call(name, self.key, where(fits, block.keys, self.least))
                best.set(where(largest > best, largest, best))
                leave(block.mask(below == ranks) != 0)
        return best.get()

    def counter(self) -> Variable:
        return self.f.variable(self.f.constant(0))

    @contextmanager
    def leaving(self) -> Iterator[Callable[[Expr], None]]:
        """Gives a function that jumps to the end of the `with`, on a condition."""
        b = self.f.builder
        end = b.append_basic_block()

        def leave(condition: Expr) -> None:
            with self.f.when(condition):
                b.branch(end)

        yield leave
        b.branch(end)
        b.position_at_end(end)


class Block:
    """A vector of keys, from the index `start`."""

    def __init__(self, scans: Scans, start: Expr, keys: Expr, valid: Expr | None) -> None:
        self._f, self._lanes, self._valid = scans.f, scans.lanes, valid
        self.start, self.keys = start, keys

    def only_valid(self, flags: Expr) -> Expr:
        return flags if self._valid is None else flags & self._valid

    def mask(self, flags: Expr) -> Expr:
        return self.only_valid(flags).cast("bitcast", ir.IntType(self._lanes)).cast("zext", I64)

    def count(self, flags: Expr) -> Expr:
        return self._ones(self.mask(flags))

    def lanes_of(self, mask: Expr) -> Iterator[Expr]:
        """A `for` over this writes a loop over a mask's set bits."""
        f, left = self._f, self._f.variable(mask)
        with f.repeat(lambda: left != 0):
            yield Expr(f.builder, f.builder.cttz(left.value, I1(1)))
            left.set(left & (left - 1))

    def store(self, flags: Expr, target: Expr) -> Expr:
        """Writes the keys that are flagged, one after another, and then anything. Counts them."""
        f, keys, lanes, mask = self._f, self.keys, self._lanes, self.mask(flags)
        b, itemsize = f.builder, _BLOCK_BYTES // lanes

        def write(name: str, *args: Expr) -> None:
            value = f.call(f"llvm.x86.{name}", args[0].type, *args)
            target.cast("bitcast", value.type.as_pointer()).store(value, align=1)

        if has_feature("avx512vbmi2" if itemsize == 2 else "avx512bw"):
            # In a register: compressing straight to memory is microcoded on some CPUs.
            name = f"avx512.mask.compress.v{lanes}{keys.type.element}"
            write(name, keys, keys, self.only_valid(flags))
        elif has_feature("avx2") and itemsize > 2:
            words = ir.VectorType(I32, 8)
            order = self._order(mask, lanes, itemsize // 4).cast("zext", words)
            write("avx2.permd", keys.cast("bitcast", words), order)
        elif has_feature("avx2"):
            for first in range(0, lanes, 8):
                chosen = ir.VectorType(I32, 8)(list(range(first, first + 8)))
                half, picks = b.shuffle_vector(keys.value, keys.value, chosen), mask >> first & 0xFF
                order = self._order(picks, 8, 2)
                write("ssse3.pshuf.b.128", Expr(b, half).cast("bitcast", order.type), order)
                target = target.at(self._ones(picks))
        else:
            for lane in range(lanes):
                target[0] = Expr(b, b.extract_element(keys.value, I32(lane)))
                target = target.at(mask >> lane & 1)
        return self._ones(mask)

    def _ones(self, mask: Expr) -> Expr:
        return Expr(mask.builder, mask.builder.ctpop(mask.value))

    def _order(self, mask: Expr, lanes: int, parts: int) -> Expr:
        """From a table, the shuffle that brings the picked lanes first. A lane is `parts` units."""
        table = [
            sorted(range(lanes * parts), key=lambda unit: ~picks >> unit // parts & 1)
            for picks in range(1 << lanes)
        ]
        data = Expr(mask.builder, table_data(self._f.module, np.array(table, np.uint8), 0))
        return data.cast("bitcast", ir.VectorType(I8, lanes * parts).as_pointer()).at(mask).load(1)
