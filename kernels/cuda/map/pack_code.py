"""Runs a formula on packs of elements, for the GPU's loops: it finds, loads and stores them."""

from collections.abc import Iterator, Sequence
from itertools import islice

from llvmlite import ir

from minphi.backends.cuda.launch import ENTRY
from minphi.kernels.compile.aliases import IrType
from minphi.kernels.compile.builder_code import I64, Expr, Function, where
from minphi.kernels.compile.formulas import call_formula
from minphi.kernels.compile.scalar_code import from_word, storage_type
from minphi.kernels.cuda import vector_code
from minphi.kernels.cuda.instructions_code import (
    GLOBAL,
    GpuConverter,
    offset_of,
    positions,
    prefetch,
)
from minphi.kernels.cuda.map.variants import SAME, SCATTERED, UNALIGNED, VECTOR, GpuVariant, Sizes
from minphi.kernels.cuda.vector_code import Loading, Values

Dims = Sequence[Sequence[Expr]]
Inside = Sequence[Expr | None]  # whether each pack is before the end; None if it is known to be
Results = list[Values]  # the formula's, for each lane of a pack


class Sweep(Function):
    """A kernel's function, with what its packs must know of their loop."""

    variant: GpuVariant
    index: IrType
    addresses: Values
    kept: Dims
    swept: Dims
    spans: dict[int, Values]


class Kernel(Sweep):
    """The kernel of one loop. `launch` packs its parameters in this order."""

    def __init__(self, module: ir.Module, variant: GpuVariant) -> None:
        self.variant, self.index = variant, ir.IntType(variant.index_bits)
        count, shifted = len(variant.access), variant.shifted
        words = len(Sizes._fields) + sum(variant.ranks) * (3 + count) + 2 * len(shifted)
        super().__init__(module, ENTRY, [I64] * count + [self.index] * words)
        given = iter(self.arguments)
        self.addresses = list(islice(given, count))
        self.sizes = Sizes(*islice(given, len(Sizes._fields)))
        self.kept, self.swept = (
            [list(islice(given, 3 + count)) for _ in range(rank)] for rank in variant.ranks
        )
        self.spans = {n: list(islice(given, 2)) for n in shifted}


class Place:
    """Where a pack is in the kept or the swept space. `width` is 1 in the one across it."""

    def __init__(self, f: Sweep, dims: Dims, index: Expr, width: int) -> None:
        self.width, self._dims, self._zero = width, dims, index.like(0)
        self.at = positions(dims, index)
        self._lanes = [self.at]
        if SCATTERED in f.variant.access and f.variant.aligned_to is None:
            self._lanes += [positions(dims, index + lane) for lane in range(1, width)]

    def move_to(self, column: Expr) -> None:
        """Within its row, which must hold the whole pack."""
        self._lanes = [[column + lane, *self.at[1:]] for lane in range(self.width)]
        self.at = self._lanes[0]

    def offset(self, n: int, lane: int = 0, first: Expr | None = None) -> Expr:
        at = self._lanes[lane if self.width > 1 else 0]
        return offset_of(self._dims, at, n, self._zero if first is None else first)


class Packs:
    """A thread's packs, which all have one kept index. A width of 1 takes single elements."""

    def __init__(self, f: Sweep, kept_index: Expr, width: int) -> None:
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

    def sweep(self, indices: Values, inside: Inside, spare: Expr) -> list[Results]:
        """Runs the packs at these swept indices.

        One that is not `inside` reads the pack at `spare`, so all loads can be in flight together.
        """
        f, width, places = self.f, 1 if self.variant.by_columns else self.width, []
        for index, ok in zip(indices, inside, strict=True):
            places.append(
                Place(f, f.swept, index if ok is None else where(ok, index, spare), width)
            )
            if self.variant.aligned_to is not None:
                places[-1].move_to(places[-1].at[0] + self.head(places[-1]))
        return self.run(places, inside)

    def prefetch(self, index: Expr) -> None:
        """The inputs of a sum down columns, at this swept index."""
        place = Place(self.f, self.f.swept, index, 1)
        for n in self.body.inputs:
            if n not in self._fixed and self._access[n] is VECTOR:
                prefetch(self._base(n).at(self._offset(n, place)))

    def head(self, row: Place) -> Expr:
        """How many elements of a ragged row precede its first pack, from any pack's place."""
        assert self.variant.aligned_to is not None
        return -self._offset(self.variant.aligned_to, row) & (self.variant.width - 1)

    def run(self, places: list[Place], inside: Inside) -> list[Results]:
        f, body, found = self.f, self.body, []
        moving = [n for n in body.inputs if n not in self._fixed]
        loading = [{n: self._load(n, place) for n in moving} for place in places]
        for place, ok, pack in zip(places, inside, loading, strict=True):
            inputs = self._fixed | {n: self._converted(n, values()) for n, values in pack.items()}
            lanes = [
                call_formula(f, body.formula, [inputs[n][lane] for n in body.inputs])
                for lane in range(self.width)
            ]
            with f.when(ok if body.outputs else None):
                for n in body.outputs:
                    self.store(n, place, self.results_for(n, lanes))
            found.append(lanes)
        return found

    def results_for(self, n: int, lanes: Results) -> Values:
        return [results[self.body.operands[n].result] for results in lanes]

    def store(self, n: int, swept: Place | None, values: Values, moved: Expr | None = None) -> None:
        """`moved` is added to the offset."""
        operand, base = self.body.operands[n], self._base(n)
        computed = self.body.formula.results[operand.result]
        values = [self._convert(value, computed, operand.dtype) for value in values]
        first = (base if moved is None else base.at(moved)).at(self._offset(n, swept))
        if self._access[n] is VECTOR:
            return vector_code.store(first, values)
        for lane, value in enumerate(values):
            if self._access[n] is SCATTERED:
                base[self._offset(n, swept, lane)] = value
            else:
                first[lane] = value

    def _load(self, n: int, swept: Place | None) -> Loading:
        operand, access = self.body.operands[n], self._access[n]
        if operand.by_value:
            return lambda: [from_word(self.f.addresses[n], operand.dtype)]
        base, offset = self._base(n), self._offset(n, swept)
        if access is VECTOR:
            return vector_code.load(base.at(offset), self.width)
        if access is UNALIGNED and n in self.f.spans:
            return vector_code.load_shifted(self.f, base, offset, self.width, self.f.spans[n])
        if access is SCATTERED:
            values = [base[self._offset(n, swept, lane)] for lane in range(self.width)]
        else:
            values = [base.at(offset)[lane] for lane in range(1 if access is SAME else self.width)]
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


def leftovers(f: Kernel, kept: Expr, first: Expr, step: Expr) -> Iterator[tuple[Packs, Results]]:
    """A loop that runs the elements which are in no pack, shared among `step` threads."""
    width, sizes = f.variant.width, f.sizes
    if width == 1 or f.variant.by_columns:
        return
    if f.variant.aligned_to is None:
        with f.range((sizes.swept & -width) + first, sizes.swept, step, f.rolled()) as index:
            single = Packs(f, kept, 1)
            yield single, single.sweep([index], [None], index)[0]
        return
    packed = f.swept[0][0]  # of each row, whose other elements are fewer than two packs
    with f.range(first, sizes.rows * (2 * width), step, f.rolled()) as slot:
        edge, single = slot % (2 * width), Packs(f, kept, 1)
        with f.when(packed + edge < sizes.row_length):
            place = Place(f, f.swept, slot // (2 * width) * packed, 1)
            place.move_to(where(edge < single.head(place), edge, packed + edge))
            yield single, single.run([place], [None])[0]
