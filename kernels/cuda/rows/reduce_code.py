"""A thread's share of the reductions of one pass over one row."""

import math
from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from minphi.core.dtypes import FLOAT32, DType
from minphi.kernels.compile.builder_code import F32, Combine, Expr, Function, pairwise, where
from minphi.kernels.compile.cuda_toolchain import target_capability
from minphi.kernels.compile.graph_code import Lowering, Values, combined, identity
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cuda.instructions_code import asm
from minphi.kernels.cuda.map.loop_code import DIALECT
from minphi.kernels.cuda.rows.stages import Rider
from minphi.kernels.expr.nodes import Level, Node

# A row's elements in each of a thread's packs, with whether that is inside the row.
Batch = list[tuple[Expr, list[Values]]]
_QUICK_EXP = "minphi_quick_exp"


def combiner(reduction: Node) -> Combine:
    if reduction.op == "row_sum" or reduction.dtype != FLOAT32 or target_capability() < (8, 0):
        return partial(combined, reduction)
    text = f"{reduction.op.removeprefix('row_')}.NaN.f32 $0, $1, $2;"
    return lambda a, b: Expr(a.builder, asm(a.builder, F32, text, "=f,f,f", a.value, b.value))


class Arithmetic:
    """Exact, or coarse as in `stages.is_coarse`."""

    def __init__(self, f: Function, is_coarse: bool) -> None:
        self.f, self._is_coarse, self.dialect = f, is_coarse, DIALECT
        if is_coarse:
            _define_quick_exp(f.module)
            self.dialect = DIALECT._replace(
                function_name=_coarse_name, unguarded=frozenset({"exp"})
            )

    def exp(self, x: Expr, dtype: DType) -> Expr:
        return self.f.call(self.dialect.function_name("exp", dtype), x.type, x)

    def plus(self, total: Expr, term: Node, element: Values) -> Expr:
        if not self._fuses(term):
            return total + element[term]
        factors = [element[arg] for arg in term.args]
        return self.f.call(DIALECT.function_name("fma", term.dtype), total.type, *factors, total)

    def folded(self, reduction: Node, batch: Batch) -> Expr:
        term, combine, found = reduction.args[0], combiner(reduction), []
        for is_inside, elements in batch:
            if reduction.op == "row_sum" and self._fuses(term):
                total = elements[0][term]
                for element in elements[1:]:
                    total = self.plus(total, term, element)
            else:
                total = pairwise(combine, [element[term] for element in elements])
            found.append(where(is_inside, total, identity(reduction)))
        return pairwise(combine, found)

    def _fuses(self, term: Node) -> bool:
        is_product = term.op == "mul" and term.is_float and term.level is Level.ELEMENT
        return self._is_coarse and is_product


def _coarse_name(name: str, dtype: DType) -> str:
    return (
        _QUICK_EXP if (name, dtype.itemsize) == ("exp", 4) else DIALECT.function_name(name, dtype)
    )


def _define_quick_exp(module: ir.Module) -> None:
    """The square of e^(x/2), since the instruction gives no subnormal result."""
    f = Function(module, _QUICK_EXP, [F32], F32)
    f.definition.attributes.add("alwaysinline")
    f.definition.linkage = "internal"
    exponent = f.arguments[0] * (0.5 / math.log(2))
    root = Expr(
        f.builder, asm(f.builder, F32, "ex2.approx.ftz.f32 $0, $1;", "=f,f", exponent.value)
    )
    f.leave(root * root)


class Totals:
    """A rider's terms are taken under a shift, which follows the largest value so far.

    It lags by up to 1. So each move shrinks the old sum by e or more, and their roundings fade.
    """

    def __init__(
        self, arithmetic: Arithmetic, nodes: Sequence[Node], riders: Sequence[Rider] = ()
    ) -> None:
        f, self._arithmetic, self._nodes, self._riders = arithmetic.f, arithmetic, nodes, riders
        self._totals: dict[Node, Total] = {}
        for node in (*nodes, *[rider.total for rider in riders]):
            self._totals[node] = Total.on_stack(f, kind := storage_type(node.dtype))
            self._totals[node].set(f.constant(identity(node), kind))
        tops = dict.fromkeys([rider.top for rider in riders])
        self._shifts = {top: f.variable(self._totals[top].plain()) for top in tops}

    def absorb(self, node: Node, term: Expr) -> None:
        total = self._totals[node]
        total.add(term) if node.op == "row_sum" else total.set(combiner(node)(total.plain(), term))

    def add(self, batch: Batch, lowering: Lowering) -> None:
        for node in self._nodes:
            self.absorb(node, self._arithmetic.folded(node, batch))
        for top, shift in self._shifts.items():
            old, largest = shift.get(), self._totals[top].plain()
            shift.set(new := where(largest > old + 1, largest, old))
            new = where(new == -math.inf, 0, new)  # so that a masked start adds zeros, not NaNs
            shifted = [(ok, [{**one, top: new} for one in elements]) for ok, elements in batch]
            scale = self._arithmetic.exp(old - new, top.dtype)
            for node in (rider.total for rider in self._riders if rider.top is top):
                for _, elements in shifted:
                    for element in elements:
                        lowering(node.args, element)
                self._totals[node].scale(scale)
                self.absorb(node, self._arithmetic.folded(node, shifted))

    def of(self, node: Node) -> Expr:
        total = self._totals[node]
        return total.settled() if node.op == "row_sum" else total.plain()

    def under(self, rider: Rider, maximum: Expr) -> Expr:
        gap = self._shifts[rider.top] - maximum
        return self.of(rider.total) * self._arithmetic.exp(gap, rider.top.dtype)
