"""Runs a formula on packs of elements, for the GPU's loops: it finds, loads and stores them."""

from collections.abc import Sequence
from itertools import islice

from llvmlite import ir

from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile.builder_code import I64, Expr, Function, smaller, where
from minphi.kernels.compile.formulas import call_formula
from minphi.kernels.compile.scalar_code import from_word, storage_type
from minphi.kernels.cuda import vector_code
from minphi.kernels.cuda.instructions_code import GLOBAL, GpuConverter, offset_of, positions
from minphi.kernels.cuda.map.tiling import SAME, SCATTERED, SHIFTED, VECTOR, GpuVariant, Sizes
from minphi.kernels.cuda.vector_code import Loading, Values

Dims = Sequence[Sequence[Expr]]
Inside = Sequence[Expr | None]  # whether each pack is before the end; None if it is known to be
Swept = list[tuple["Place", list[Values]]]  # each pack's place, and the results of its lanes


class Kernel(Function):
    """A kernel's function, with its parameters sorted out. `launch` packs them in this order."""

    def __init__(self, module: ir.Module, variant: GpuVariant) -> None:
        self.variant, self.index = variant, ir.IntType(variant.index_bits)
        count, shifted = len(variant.access), variant.shifted
        words = len(Sizes._fields) + sum(variant.ranks) * (3 + count) + 2 * len(shifted)
        super().__init__(module, ENTRY, [I64] * (count + 2) + [self.index] * words)
        given = iter(self.arguments)
        *self.addresses, self.partials, self.counters = islice(given, count + 2)
        self.sizes = Sizes(*islice(given, len(Sizes._fields)))
        self.kept, self.swept = (
            [list(islice(given, 3 + count)) for _ in range(rank)] for rank in variant.ranks
        )
        self.spans = {n: list(islice(given, 2)) for n in shifted}


class Place:
    """Where a pack is in the kept or the swept space. `width` is 1 in the one across it."""

    def __init__(self, f: Kernel, dims: Dims, index: Expr, width: int) -> None:
        self.width, self._dims = width, dims
        self.at, self._zero = positions(dims, index), index.like(0)
        self.valid: Expr | None = None  # how many lanes are inside the row, if that can be fewer
        self._lanes = [self.at]
        if width > 1 and f.variant.ragged:
            self.valid = f.sizes.row_length - self.at[0]
            if f.variant.group:  # the row has whole packs of padding too
                self.at[0] = where(self.valid > 0, self.at[0], 0)
        if width > 1 and SCATTERED in f.variant.access:
            for lane in range(1, width):
                if self.valid is None:
                    self._lanes.append(positions(dims, index + lane))
                else:
                    column = smaller(self.at[0] + lane, f.sizes.row_length - 1)
                    self._lanes.append([column, *self.at[1:]])

    def offset(self, n: int, lane: int = 0, first: Expr | None = None) -> Expr:
        at = self._lanes[lane if self.width > 1 else 0]
        return offset_of(self._dims, at, n, self._zero if first is None else first)


class Packs:
    """A thread's packs, which all have one kept index. A width of 1 takes single elements."""

    def __init__(self, f: Kernel, kept_index: Expr, width: int) -> None:
        self.f, self.variant, self.body, self.width = f, f.variant, f.variant.body, width
        self._access = f.variant.access if width > 1 else (SAME,) * len(f.addresses)
        self._convert = GpuConverter(f.builder)
        self.kept = Place(f, f.kept, kept_index, width if f.variant.by_columns else 1)
        self._fixed: dict[int, Values] = {}

    def load_fixed(self) -> None:
        """Loads the inputs that are the same in every pack."""
        still = [n for n in self.body.inputs if not self.variant.swept_moves[n]]
        loading = {n: self._load(n, None) for n in still}
        self._fixed = {n: self._converted(n, values()) for n, values in loading.items()}

    def sweep(self, indices: Values, inside: Inside, spare: Expr) -> Swept:
        """Runs the packs at these swept indices.

        One that is not `inside` reads the pack at `spare`, so all loads can be in flight together.
        """
        f, body, width = self.f, self.body, 1 if self.variant.by_columns else self.width
        pairs = zip(indices, inside, strict=True)
        places = [
            Place(f, f.swept, i if ok is None else where(ok, i, spare), width) for i, ok in pairs
        ]
        moving = [n for n in body.inputs if n not in self._fixed]
        loading = [{n: self._load(n, place) for n in moving} for place in places]
        found = []
        for place, ok, pack in zip(places, inside, loading, strict=True):
            inputs = self._fixed | {n: self._converted(n, values()) for n, values in pack.items()}
            lanes = [
                call_formula(f, body.formula, [inputs[n][lane] for n in body.inputs])
                for lane in range(self.width)
            ]
            if body.outputs:
                with f.when(ok):
                    for n in body.outputs:
                        self.store(n, place, self.results_for(n, lanes))
            found.append((place, lanes))
        return found

    def results_for(self, n: int, lanes: list[Values]) -> Values:
        return [results[self.body.operands[n].result] for results in lanes]

    def valid(self, swept: Place | None) -> Expr | None:
        return self.kept.valid if self.variant.by_columns or swept is None else swept.valid

    def store(self, n: int, swept: Place | None, values: Values, moved: Expr | None = None) -> None:
        """`values` is a pack, or one value for its first lane. `moved` is added to the offset."""
        operand, valid, base = self.body.operands[n], self.valid(swept), self._base(n)
        computed = self.body.formula.results[operand.result]
        values = [self._convert(value, computed, operand.dtype) for value in values]
        access, base = self._access[n], base if moved is None else base.at(moved)
        if len(values) > 1 and access is VECTOR:
            vector_code.store(base.at(self._offset(n, swept)), values)
        elif len(values) > 1 and access is SHIFTED:
            vector_code.store_shifted(self.f, base, self._offset(n, swept), values, valid)
        else:
            for lane, value in enumerate(values):
                with self.f.when(valid > lane if lane and valid is not None else None):
                    base[self._offset(n, swept, lane)] = value

    def _load(self, n: int, swept: Place | None) -> Loading:
        operand, access = self.body.operands[n], self._access[n]
        if operand.by_value:
            return lambda: [from_word(self.f.addresses[n], operand.dtype)]
        base, offset = self._base(n), self._offset(n, swept)
        if access is VECTOR:
            return vector_code.load(base.at(offset), self.width)
        if access is SHIFTED:
            valid, span = self.valid(swept), self.f.spans[n]
            return vector_code.load_shifted(self.f, base, offset, self.width, valid, span)
        others = range(1, self.width if access is SCATTERED else 1)
        values = [base[offset], *(base[self._offset(n, swept, lane)] for lane in others)]
        return lambda: values

    def _converted(self, n: int, values: Values) -> Values:
        stored, wanted = self.body.operands[n].dtype, self.body.formula.parameters[n]
        values = [self._convert(value, stored, wanted) for value in values]
        return values * (self.width // len(values))

    def _base(self, n: int) -> Expr:
        return self.f.addresses[n].pointer_to(storage_type(self.body.operands[n].dtype), GLOBAL)

    def _offset(self, n: int, swept: Place | None, lane: int = 0) -> Expr:
        offset = self.kept.offset(n, lane)
        return offset if swept is None else swept.offset(n, lane, offset)
