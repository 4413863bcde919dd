"""SIMD intrinsics for selection. Each looks at one vector's worth of a row or of its keys."""

from llvmlite import ir
from numba import int64, types

from minphi.core.dtypes import DType
from minphi.kernels.compile.aliases import Builder, Jitted, Value
from minphi.kernels.compile.builder_code import I8, I32, I64, call_function
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.compile.cpu_toolchain import cgutils, primitive
from minphi.kernels.compile.keys_code import order_key
from minphi.kernels.compile.scalar_code import splat

BLOCK_BYTES = 64 if has_feature("avx512bw") else 32
_PAIR = types.UniTuple(int64, 2)


@primitive(int64(int64))
def count_ones(builder: Builder, mask: Value) -> Value:
    return builder.ctpop(mask)


@primitive(int64(int64))
def lowest_one(builder: Builder, mask: Value) -> Value:
    return builder.cttz(mask, cgutils.true_bit)


class _Block:
    """The keys at pointer[start:], of which those below `stop` are valid."""

    def __init__(self, b: Builder, dtype: DType, pointer: Value, start: Value, stop: Value) -> None:
        self.b, self.lanes = b, BLOCK_BYTES // dtype.itemsize
        self.kind = ir.VectorType(ir.IntType(8 * dtype.itemsize), self.lanes)
        self.suffix = f"v{self.lanes}{self.kind.element}"
        source = b.bitcast(b.gep(pointer, [start]), self.kind.as_pointer())
        self.left = b.sub(stop, start)
        is_whole = b.icmp_signed(">=", self.left, I64(self.lanes))
        with b.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                whole_case = b.load(source, align=1), I64(-1), b.block
            with partial:
                name = f"llvm.masked.load.{self.suffix}.p0"
                args = source, I32(1), self.in_range(), self.kind(0)
                bits = call_function(b, name, self.kind, *args)
                valid = b.sub(b.shl(I64(1), self.left), I64(1))
                partial_case = bits, valid, b.block
        bits, self.valid = b.phi(self.kind), b.phi(I64)
        for loaded, valid, block in (whole_case, partial_case):
            bits.add_incoming(loaded, block)
            self.valid.add_incoming(valid, block)
        self.keys = order_key(b, bits, dtype)

    def in_range(self) -> Value:
        return self.b.icmp_signed("<", self.kind(list(range(self.lanes))), self.spread(self.left))

    def mask(self, flags: Value) -> Value:
        bits = self.b.bitcast(flags, ir.IntType(self.lanes))
        return self.b.and_(self.b.zext(bits, I64), self.valid)

    def store_compressed(self, mask: Value, target: Value) -> None:
        """Writes the keys that `mask` picks, one after another, and then anything."""
        b, itemsize = self.b, BLOCK_BYTES // self.lanes

        def store(name: str, *args: Value) -> None:
            value = call_function(b, f"llvm.x86.{name}", args[0].type, *args)
            b.store(value, b.bitcast(target, value.type.as_pointer()), align=1)

        if has_feature("avx512vbmi2" if itemsize == 2 else "avx512bw"):
            # In a register: compressing straight to memory is microcoded on some CPUs.
            bits = b.trunc(mask, ir.IntType(self.lanes))
            flags = b.bitcast(bits, ir.VectorType(cgutils.bool_t, self.lanes))
            store(f"avx512.mask.compress.{self.suffix}", self.keys, self.keys, flags)
        elif has_feature("avx2") and itemsize > 2:
            words = ir.VectorType(I32, 8)
            order = b.zext(self._order(mask, self.lanes, itemsize // 4), words)
            store("avx2.permd", b.bitcast(self.keys, words), order)
        elif has_feature("avx2"):
            for first in range(0, self.lanes, 8):
                lanes = ir.VectorType(I32, 8)(list(range(first, first + 8)))
                half = b.shuffle_vector(self.keys, self.keys, lanes)
                picks = b.and_(b.lshr(mask, I64(first)), I64(0xFF))
                order = self._order(picks, 8, 2)
                store("ssse3.pshuf.b.128", b.bitcast(half, order.type), order)
                target = b.gep(target, [b.ctpop(picks)])
        else:
            for lane in range(self.lanes):
                b.store(b.extract_element(self.keys, I32(lane)), target)
                target = b.gep(target, [b.and_(b.lshr(mask, I64(lane)), I64(1))])

    def _order(self, mask: Value, lanes: int, parts: int) -> Value:
        """From a table, the shuffle that brings the picked lanes first. A lane is `parts` units."""
        table = bytearray()
        for picks in range(1 << lanes):
            table.extend(sorted(range(lanes * parts), key=lambda unit: ~picks >> unit // parts & 1))
        module, row = self.b.module, ir.VectorType(I8, lanes * parts)
        constant = cgutils.global_constant(module, "order", cgutils.make_bytearray(table))
        rows = self.b.bitcast(constant, row.as_pointer())
        return self.b.load(self.b.gep(rows, [mask]), align=1)

    def spread(self, value: Value) -> Value:
        return splat(self.b, self.b.trunc(value, self.kind.element), self.lanes)

    def compare(self, test: str, value: Value) -> Value:
        return self.b.icmp_signed(test, self.keys, self.spread(value))


def block_functions(dtype: DType) -> tuple[Jitted, Jitted, Jitted]:
    """`key_of`, `compare` and `keep_between`, for memory that holds values of `dtype`."""

    @primitive(lambda bits: bits(bits))
    def key_of(b: Builder, bits: Value) -> Value:
        return order_key(b, bits, dtype)

    @primitive(lambda source, *_: _PAIR(source, int64, int64, int64))
    def compare(b: Builder, source: Value, start: Value, stop: Value, key: Value) -> Value:
        """A bit for each lane that is below `key`, and one for each that equals it."""
        block = _Block(b, dtype, source, start, stop)
        return cgutils.pack_array(b, [block.mask(block.compare(t, key)) for t in ("<", "==")])

    @primitive(lambda source, *rest: int64(source, *[int64] * 4, rest[4], int64))
    def keep_between(
        b: Builder, source: Value, start: Value, stop: Value,
        low: Value, high: Value, keys: Value, kept: Value,
    ) -> Value:  # fmt: skip
        """Appends the keys in low..high at keys[kept:], perhaps spoiling a vector after them."""
        block, target = _Block(b, dtype, source, start, stop), b.gep(keys, [kept])
        mask = block.mask(b.and_(block.compare(">=", low), block.compare("<=", high)))
        block.store_compressed(mask, target)
        return b.add(kept, b.ctpop(mask))

    return key_of, compare, keep_between


def ranking_function(key_dtype: DType) -> Jitted:
    @primitive(lambda keys, *_: _PAIR(keys, int64, int64, int64))
    def largest_within_rank(
        b: Builder, keys: Value, start: Value, stop: Value, rank: Value
    ) -> Value:
        """The block's largest key with at most `rank` keys below it, or the least integer.

        With it comes a bit for each lane that has exactly `rank` below it, and so ends the search.
        keys[stop:stop + 3] must hold the greatest integer.
        """
        block = _Block(b, key_dtype, keys, start, stop)
        counters = [cgutils.alloca_once_value(b, block.kind(0)) for _ in range(4)]
        with cgutils.for_range_slice(b, I64(0), stop, I64(4)) as (index, _):
            for offset, counter in enumerate(counters):
                other = b.load(b.gep(keys, [b.add(index, I64(offset))]))
                is_above = b.zext(block.compare(">", other), block.kind)
                b.store(b.add(b.load(counter), is_above), counter)
        below = block.kind(0)
        for counter in counters:
            below = b.add(below, b.load(counter))
        fits = b.and_(b.icmp_signed("<=", below, block.spread(rank)), block.in_range())
        chosen = b.select(fits, block.keys, block.kind(-1 << 8 * key_dtype.itemsize - 1))
        name = f"llvm.vector.reduce.smax.{block.suffix}"
        largest = b.sext(call_function(b, name, block.kind.element, chosen), I64)
        exact = block.mask(b.icmp_signed("==", below, block.spread(rank)))
        return cgutils.pack_array(b, [largest, exact])

    return largest_within_rank
