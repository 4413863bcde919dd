"""Intrinsics with which the GPU loops handle any number of operands, a pack at a time."""

from typing import Any

from llvmlite import ir

from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.cuda_toolchain import cgutils, formulas, from_dtype, intrinsic, types
from minphi.kernels.compile.scalar_code import Value
from minphi.kernels.cuda.map.tiling import Access, Variant
from minphi.kernels.cuda.primitives_code import (
    Converter,
    flat_offset,
    global_pointer,
    load_pack,
    store_pack,
    unpack_dims,
)


class _Packs:
    """Emits the loads and stores of the packs at one kept index."""

    def __init__(self, builder: Any, variant: Variant, args: list[Value]) -> None:
        self.builder, self.variant = builder, variant
        self.index_type, self.convert = ir.IntType(variant.index_bits), Converter(builder).convert
        self.addresses = cgutils.unpack_tuple(builder, args[0])
        dims = unpack_dims(builder, args[1], len(self.addresses))
        self.kept_dims, self.swept_dims = dims[: variant.kept_rank], dims[variant.kept_rank :]
        self.kept = builder.trunc(args[2], self.index_type)

    def load(self, n: int, swept: Value) -> list[Value]:
        """Operand n's values, not yet converted: a conversion would wait for the load."""
        operand, access = self.variant.body.operands[n], self.variant.access[n]
        b, width = self.builder, self.variant.width
        if operand.by_value:
            return [scalar.from_word(b, self.addresses[n], operand.dtype)] * width
        if access is Access.SAME:
            return [b.load(self._pointer(n, swept, 0))] * width
        if access is Access.VECTOR:
            return load_pack(b, self._pointer(n, swept, 0), width)
        return [b.load(self._pointer(n, swept, lane)) for lane in range(width)]

    def store(self, n: int, swept: Value, results: list[Value]) -> None:
        body = self.variant.body
        values = [self.convert(result, body.dtype, body.operands[n].dtype) for result in results]
        if self.variant.access[n] is Access.VECTOR:
            store_pack(self.builder, self._pointer(n, swept, 0), values)
        else:
            for lane, value in enumerate(values):
                self.builder.store(value, self._pointer(n, swept, lane))

    def _pointer(self, n: int, swept: Value, lane: int) -> Value:
        b, variant, kept = self.builder, self.variant, self.kept
        if lane and variant.access[n] is Access.ADJACENT:
            return b.gep(self._pointer(n, swept, 0), [self.index_type(lane)])
        if variant.by_columns:
            kept = b.add(kept, self.index_type(lane))
        else:
            swept = b.add(swept, self.index_type(lane))
        offset = flat_offset(b, self.kept_dims, kept, n)
        if variant.swept_moves[n]:
            offset = b.add(offset, flat_offset(b, self.swept_dims, swept, n))
        kind = scalar.storage_type(variant.body.operands[n].dtype)
        return global_pointer(b, self.addresses[n], kind, offset)


def pack_functions(variant: Variant) -> tuple[Any, Any, Any]:
    """`sweep`, `sweep_one` (for the elements after the last whole pack) and `store_sums`."""
    body, dtype = variant.body, scalar.arithmetic_dtype(variant.body.dtype)
    formula = formulas.compile(body.formula, dtype, body.results)
    single = variant._replace(width=1, unroll=1, access=(Access.SAME,) * len(body.operands))

    @intrinsic
    def store_sums(_: Any, operands: Any, geometry: Any, kept: Any, totals: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            array = context.make_array(totals)(context, builder, args[3])
            lanes = range(variant.width if variant.by_columns else 1)
            values = [builder.load(builder.gep(array.data, [scalar.I32(lane)])) for lane in lanes]
            packs = _Packs(builder, variant, args)
            packs.store(len(body.operands) - 1, packs.index_type(0), values)

        return types.void(operands, geometry, types.int64, totals), emit

    value_type = from_dtype(dtype)
    return _sweep(variant, formula, value_type), _sweep(single, formula, value_type), store_sums


def _sweep(variant: Variant, formula: Any, value_type: Any) -> Any:
    body, width = variant.body, variant.width
    inputs = [n for n, operand in enumerate(body.operands) if operand.result is None]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        packs = _Packs(builder, variant, args)
        start, step, stop = (builder.trunc(arg, packs.index_type) for arg in args[3:])
        indices = [
            builder.add(start, builder.mul(step, step.type(u))) for u in range(variant.unroll)
        ]
        inside = [cgutils.true_bit] + [builder.icmp_signed("<", i, stop) for i in indices[1:]]
        # A pack past the end reads the first one again, so all loads can be in flight together.
        safe = [builder.select(ok, index, start) for ok, index in zip(inside, indices, strict=True)]
        first = [packs.load(n, start) for n in inputs]
        loaded = [first] + [
            [packs.load(n, index) if variant.swept_moves[n] else first[n] for n in inputs]
            for index in safe[1:]
        ]

        terms = []
        for index, ok, pack in zip(safe, inside, loaded, strict=True):
            results = []
            for lane in range(width):
                values = [
                    packs.convert(pack[n][lane], body.operands[n].dtype, body.dtype) for n in inputs
                ]
                results.append(formula.call(context, builder, values))
            with builder.if_then(ok):
                for n, operand in enumerate(body.operands):
                    if operand.result is not None and not operand.summed:
                        packs.store(n, index, [result[operand.result] for result in results])
            summed = [result[body.operands[-1].result or 0] for result in results]
            if variant.short_rows:
                terms.append(summed)
                continue
            summed = summed if variant.by_columns else [_add_pairwise(builder, summed)]
            terms.append([builder.select(ok, term, term.type(0)) for term in summed])
        if variant.short_rows:
            return scalar.make_tuple(builder, [term for pack in terms for term in pack])
        sums = [_add_pairwise(builder, list(column)) for column in zip(*terms, strict=True)]
        return scalar.make_tuple(builder, sums)

    @intrinsic
    def sweep(
        _: Any, operands: Any, geometry: Any, kept: Any, start: Any, step: Any, stop: Any
    ) -> Any:
        """Runs the packs at start, start + step, ... below stop. Returns their terms.

        Those of one sum are added up, except for short rows, where a pack may span several sums.
        """
        count = width * variant.unroll if variant.short_rows else width if variant.by_columns else 1
        sums = types.UniTuple(value_type, count)
        return sums(operands, geometry, *[types.int64] * 4), emit

    return sweep


def _add_pairwise(builder: Any, values: list[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    add, half = (
        builder.add if isinstance(values[0].type, ir.IntType) else builder.fadd,
        len(values) // 2,
    )
    return add(_add_pairwise(builder, values[:half]), _add_pairwise(builder, values[half:]))
