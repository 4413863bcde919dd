"""Intrinsics with which the GPU loops handle any number of operands, a pack at a time."""

from llvmlite import ir

from minphi.kernels.compile import scalar_code as scalar
from minphi.kernels.compile.aliases import Builder, Jitted, Value
from minphi.kernels.compile.cuda_toolchain import (
    cgutils,
    compile_formula,
    from_dtype,
    primitive,
    types,
)
from minphi.kernels.compile.formula_code import CompiledFormula
from minphi.kernels.cuda import primitives_code as primitives
from minphi.kernels.cuda.map.tiling import Access, GpuVariant
from minphi.kernels.cuda.primitives_code import flat_offset, load_pack, store_pack


class _Packs:
    """Emits the loads and stores of the packs at one kept index."""

    def __init__(self, builder: Builder, variant: GpuVariant, args: list[Value]) -> None:
        self.builder, self.variant = builder, variant
        self.index_type = ir.IntType(variant.index_bits)
        self.convert = primitives.GpuConverter(builder).convert
        self.addresses = cgutils.unpack_tuple(builder, args[0])
        dims = primitives.unpack_dims(builder, args[1], len(self.addresses))
        self.kept_dims, self.swept_dims = dims[: variant.ranks[0]], dims[variant.ranks[0] :]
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
        return primitives.global_pointer(b, self.addresses[n], kind, offset)


def pack_functions(variant: GpuVariant) -> tuple[Jitted, Jitted, Jitted]:
    """`sweep`, `sweep_one` (for the elements after the last whole pack) and `store_sums`."""
    body, formula = variant.body, compile_formula(variant.body)
    single = variant._replace(width=1, unroll=1, access=(Access.SAME,) * len(body.operands))

    @primitive(lambda *kinds: types.void(*kinds[:2], types.int64, kinds[3]))
    def store_sums(b: Builder, operands: Value, geometry: Value, kept: Value, sums: Value) -> None:
        lanes = range(variant.width if variant.by_columns else 1)
        values = [b.load(b.gep(sums, [scalar.I32(lane)])) for lane in lanes]
        packs = _Packs(b, variant, [operands, geometry, kept])
        packs.store(len(body.operands) - 1, packs.index_type(0), values)

    return _sweep(variant, formula), _sweep(single, formula), store_sums


def _sweep(variant: GpuVariant, formula: CompiledFormula) -> Jitted:
    body, width = variant.body, variant.width
    inputs, dtypes = range(body.inputs), [operand.dtype for operand in body.operands]
    count = width * variant.unroll if variant.short_rows else width if variant.by_columns else 1
    returns = types.UniTuple(from_dtype(scalar.arithmetic_dtype(body.dtype)), count)

    @primitive(lambda *kinds: returns(*kinds[:2], *[types.int64] * 4))
    def sweep(
        b: Builder, operands: Value, dims: Value, kept: Value, start: Value, step: Value, end: Value
    ) -> Value:
        """Runs the packs at start, start + step, ... below end. Returns their terms.

        Those of one sum are added up, except for short rows, where a pack may span several sums.
        """
        packs = _Packs(b, variant, [operands, dims, kept])
        start, step, end = (b.trunc(arg, packs.index_type) for arg in (start, step, end))
        indices = [b.add(start, b.mul(step, step.type(u))) for u in range(variant.unroll)]
        inside = [cgutils.true_bit] + [b.icmp_signed("<", i, end) for i in indices[1:]]
        # A pack past the end reads the first one again, so all loads can be in flight together.
        safe = [b.select(ok, index, start) for ok, index in zip(inside, indices, strict=True)]
        first = [packs.load(n, start) for n in inputs]
        loaded = [first] + [
            [packs.load(n, index) if variant.swept_moves[n] else first[n] for n in inputs]
            for index in safe[1:]
        ]

        terms = []
        for index, ok, pack in zip(safe, inside, loaded, strict=True):
            results = []
            for lane in range(width):
                values = [packs.convert(pack[n][lane], dtypes[n], body.dtype) for n in inputs]
                results.append(formula(b, values))
            with b.if_then(ok):
                for n, operand in enumerate(body.operands):
                    if operand.result is not None and not operand.summed:
                        packs.store(n, index, [result[operand.result] for result in results])
            summed = [result[body.operands[-1].result or 0] for result in results]
            if variant.short_rows:
                terms += summed
                continue
            summed = summed if variant.by_columns else [_add_pairwise(b, summed)]
            terms.append([b.select(ok, term, term.type(0)) for term in summed])
        if variant.short_rows:
            return cgutils.pack_array(b, terms)
        sums = [_add_pairwise(b, list(column)) for column in zip(*terms, strict=True)]
        return cgutils.pack_array(b, sums)

    return sweep


def _add_pairwise(builder: Builder, values: list[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    add = builder.add if isinstance(values[0].type, ir.IntType) else builder.fadd
    half = len(values) // 2
    return add(_add_pairwise(builder, values[:half]), _add_pairwise(builder, values[half:]))
