"""SIMD intrinsics for selection. Each looks at one vector's worth of a row or of its keys."""

from typing import Any

from llvmlite import ir
from numba import int64, types, void
from numba.core import cgutils
from numba.extending import intrinsic

from minphi.core.dtypes import DType
from minphi.kernels.compile.cpu import has_feature
from minphi.kernels.compile.keys_code import order_key
from minphi.kernels.compile.scalar_code import I8, I32, I64, Value, make_tuple

BLOCK_BYTES = 64 if has_feature("avx512bw") else 32


@intrinsic
def count_ones(_: Any, mask: Any) -> Any:
    return int64(int64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def lowest_one(_: Any, mask: Any) -> Any:
    return int64(int64), lambda context, builder, _, args: builder.cttz(args[0], cgutils.true_bit)


class _Block:
    """The keys at pointer[start:], of which those below `stop` are valid."""

    def __init__(
        self, builder: Any, dtype: DType, pointer: Value, start: Value, stop: Value
    ) -> None:
        self.builder, self.lanes = builder, BLOCK_BYTES // dtype.itemsize
        self.kind = ir.VectorType(ir.IntType(8 * dtype.itemsize), self.lanes)
        self.suffix = f"v{self.lanes}{self.kind.element}"
        source = builder.bitcast(builder.gep(pointer, [start]), self.kind.as_pointer())
        self.left = builder.sub(stop, start)
        is_whole = builder.icmp_signed(">=", self.left, I64(self.lanes))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                whole_case = builder.load(source, align=1), I64(-1), builder.block
            with partial:
                name = f"llvm.masked.load.{self.suffix}.p0"
                bits = self.call(name, self.kind, source, I32(1), self.in_range(), self.kind(0))
                partial_case = (
                    bits,
                    builder.sub(builder.shl(I64(1), self.left), I64(1)),
                    builder.block,
                )
        bits, self.valid = builder.phi(self.kind), builder.phi(I64)
        for loaded, valid, block in (whole_case, partial_case):
            bits.add_incoming(loaded, block)
            self.valid.add_incoming(valid, block)
        self.keys = order_key(builder, bits, dtype)

    def in_range(self) -> Value:
        return self.builder.icmp_signed(
            "<", self.kind(list(range(self.lanes))), self.spread(self.left)
        )

    def mask(self, flags: Value) -> Value:
        b = self.builder
        return b.and_(b.zext(b.bitcast(flags, ir.IntType(self.lanes)), I64), self.valid)

    def store_compressed(self, mask: Value, target: Value) -> None:
        """Writes the keys that `mask` picks, one after another, and then anything."""
        b, itemsize = self.builder, BLOCK_BYTES // self.lanes

        def store(value: Value, pointer: Value) -> None:
            b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=1)

        if has_feature("avx512vbmi2" if itemsize == 2 else "avx512bw"):
            # In a register: compressing straight to memory is microcoded on some CPUs.
            flags = b.bitcast(
                b.trunc(mask, ir.IntType(self.lanes)), ir.VectorType(cgutils.bool_t, self.lanes)
            )
            name = f"llvm.x86.avx512.mask.compress.{self.suffix}"
            store(self.call(name, self.kind, self.keys, self.keys, flags), target)
        elif has_feature("avx2") and itemsize > 2:
            words = ir.VectorType(I32, 8)
            order = b.zext(self._order(mask, self.lanes, itemsize // 4), words)
            store(
                self.call("llvm.x86.avx2.permd", words, b.bitcast(self.keys, words), order), target
            )
        elif has_feature("avx2"):
            for first in range(0, self.lanes, 8):
                lanes = ir.VectorType(I32, 8)(list(range(first, first + 8)))
                part = b.bitcast(
                    b.shuffle_vector(self.keys, self.keys, lanes), ir.VectorType(I8, 16)
                )
                picks = b.and_(b.lshr(mask, I64(first)), I64(0xFF))
                order = self._order(picks, 8, 2)
                store(self.call("llvm.x86.ssse3.pshuf.b.128", part.type, part, order), target)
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
        module, row = self.builder.module, ir.VectorType(I8, lanes * parts)
        constant = cgutils.global_constant(module, "order", cgutils.make_bytearray(table))
        rows = self.builder.bitcast(constant, row.as_pointer())
        return self.builder.load(self.builder.gep(rows, [mask]), align=1)

    def spread(self, value: Value) -> Value:
        b, unset = self.builder, self.kind(ir.Undefined)
        first = b.insert_element(unset, b.trunc(value, self.kind.element), I32(0))
        return b.shuffle_vector(first, unset, ir.VectorType(I32, self.lanes)(0))

    def compare(self, test: str, value: Value) -> Value:
        return self.builder.icmp_signed(test, self.keys, self.spread(value))

    def call(self, name: str, returns: Any, *args: Value) -> Value:
        kind = ir.FunctionType(returns, [arg.type for arg in args])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, kind, name), args
        )


def block_functions(dtype: DType) -> tuple[Any, Any, Any]:
    """`key_of`, `compare` and `keep_between`, for memory that holds values of `dtype`."""

    @intrinsic
    def key_of(_: Any, bits: Any) -> Any:
        return bits(bits), lambda context, builder, _, args: order_key(builder, args[0], dtype)

    @intrinsic
    def compare(_: Any, source: Any, start: Any, stop: Any, key: Any) -> Any:
        """A bit for each lane that is below `key`, and one for each that equals it."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            block = _Block(builder, dtype, *args[:3])
            return make_tuple(builder, [block.mask(block.compare(t, args[3])) for t in ("<", "==")])

        return types.UniTuple(int64, 2)(source, int64, int64, int64), emit

    @intrinsic
    def keep_between(
        _: Any, source: Any, start: Any, stop: Any, low: Any, high: Any, keys: Any, kept: Any
    ) -> Any:
        """Appends the keys in low..high at keys[kept:], perhaps spoiling a vector after them."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            block, target = _Block(builder, dtype, *args[:3]), builder.gep(args[5], [args[6]])
            mask = block.mask(
                builder.and_(block.compare(">=", args[3]), block.compare("<=", args[4]))
            )
            block.store_compressed(mask, target)
            return builder.add(args[6], builder.ctpop(mask))

        return int64(source, *[int64] * 4, keys, int64), emit

    return key_of, compare, keep_between


def ranking_function(key_dtype: DType) -> Any:
    @intrinsic
    def largest_within_rank(_: Any, keys: Any, start: Any, stop: Any, rank: Any) -> Any:
        """The block's largest key with at most `rank` keys below it, or the least integer.

        With it comes a bit for each lane that has exactly `rank` below it, and so ends the search.
        keys[stop:stop + 3] must hold the greatest integer.
        """

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            block = _Block(builder, key_dtype, *args[:3])
            counters = [cgutils.alloca_once_value(builder, block.kind(0)) for _ in range(4)]
            with cgutils.for_range_slice(builder, I64(0), args[2], I64(4)) as (index, _):
                for offset, counter in enumerate(counters):
                    other = builder.load(builder.gep(args[0], [builder.add(index, I64(offset))]))
                    is_above = builder.zext(block.compare(">", other), block.kind)
                    builder.store(builder.add(builder.load(counter), is_above), counter)
            below = block.kind(0)
            for counter in counters:
                below = builder.add(below, builder.load(counter))
            fits = builder.and_(
                builder.icmp_signed("<=", below, block.spread(args[3])), block.in_range()
            )
            chosen = builder.select(fits, block.keys, block.kind(-1 << 8 * key_dtype.itemsize - 1))
            name = f"llvm.vector.reduce.smax.{block.suffix}"
            largest = builder.sext(block.call(name, block.kind.element, chosen), I64)
            exact = block.mask(builder.icmp_signed("==", below, block.spread(args[3])))
            return make_tuple(builder, [largest, exact])

        return types.UniTuple(int64, 2)(keys, int64, int64, int64), emit

    return largest_within_rank


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = builder.inttoptr(args[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, I32(0), I32(3), I32(1)])

    return void(int64), emit
