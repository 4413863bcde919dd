"""Lowers a formula's graph to LLVM IR, for either backend."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

from llvmlite import ir

from minphi.core.dtypes import BOOL, DType
from minphi.kernels.compile.aliases import IrType
from minphi.kernels.compile.builder_code import I1, I8, Expr, Function, where
from minphi.kernels.compile.scalar_code import Converter, storage_type
from minphi.kernels.compile.tables_code import table_data
from minphi.kernels.expr.folding import LIBRARY
from minphi.kernels.expr.graph import Graph
from minphi.kernels.expr.nodes import REDUCTIONS, Level, Node, walk

Values = dict[Node, Expr]  # a bool is one bit
Scope = dict[tuple[Node, bool], None]  # conditions, each with the side on which a node is needed
_DEEPEST_SCOPE = 8


class Dialect(NamedTuple):
    new_module: Callable[[], ir.Module]
    function_name: Callable[[str, DType], str]  # of a math function
    table_space: int
    converter: type[Converter]
    unguarded: frozenset[str] = frozenset()  # functions that a branch would not spare


_PLAIN: dict[str, Callable[..., Expr]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "truediv": lambda x, y: x / y,
    "neg": lambda x: -0.0 - x if x.is_float else -x,  # NVVM's LLVM has no fneg
    "quotient": lambda x, y: Expr(x.builder, x.builder.sdiv(x.value, y.value)),
    "lshift": lambda x, y: x << y,
    "rshift": lambda x, y: Expr(x.builder, x.builder.ashr(x.value, y.value)),
    "and_": lambda x, y: x & y,
    "or_": lambda x, y: x | y,
    "xor": lambda x, y: x ^ y,
    "invert": lambda x: ~x,
    "not_": lambda x: x ^ 1,
    "eq": lambda x, y: x == y,
    "ne": lambda x, y: x != y,
    "select": where,
}


def lower(graph: Graph, name: str, kind: ir.FunctionType, dialect: Dialect) -> str:
    """A module that defines the function, which returns a struct. A bool is a byte in both."""
    f = Function(dialect.new_module(), name, kind.args, kind.return_type)
    f.definition.attributes.add("alwaysinline")
    f.definition.linkage = "linkonce_odr"  # so that it is dropped once it is inlined
    pairs = zip(graph.parameters, f.arguments, strict=True)
    values = {node: loaded(value, node.dtype) for node, value in pairs}
    returned = kind.return_type(None)
    for i, result in enumerate(Lowering(f, graph, dialect)(graph.results, values)):
        returned = f.builder.insert_value(returned, stored(result).value, i)
    f.builder.ret(returned)
    return str(f.module)


class Lowering:
    """Writes a graph's nodes into a function. It branches around a long call that is not needed."""

    def __init__(self, f: Function, graph: Graph, dialect: Dialect) -> None:
        self._f, self._dialect = f, dialect
        guarded = {*LIBRARY} - dialect.unguarded
        self._guards = {
            node: scope
            for node, scope in _scopes(graph).items()
            if node.op in guarded and node.level is Level.ELEMENT
        }

    def needs(self, roots: Sequence[Node], is_given: Callable[[Node], bool]) -> list[Node]:
        """In the order of writing, down to those that are given."""

        def below(node: Node) -> list[Node]:
            return (
                [] if is_given(node) else [*[c for c, _ in self._guards.get(node, ())], *node.args]
            )

        return walk(roots, below)

    def __call__(self, roots: Sequence[Node], values: Values) -> list[Expr]:
        """`values` has the parameters and reductions that they need, and gains the rest."""
        f = self._f
        for node in self.needs(roots, values.__contains__):
            if node in values:
                continue
            operands = [values[arg] for arg in node.args]
            if not (guard := self._guards.get(node)):
                values[node] = _emit(f, node, operands, self._dialect)
                continue
            held = f.variable(f.constant(0, storage_type(node.dtype)))
            with f.when(reduce(and_, [values[c] if side else values[c] ^ 1 for c, side in guard])):
                held.set(_emit(f, node, operands, self._dialect))
            values[node] = held.get()
        return [values[root] for root in roots]


def combined(reduction: Node, total: Expr, term: Expr) -> Expr:
    if reduction.op == "row_sum":
        return total + term
    best = where(term > total if reduction.op == "row_max" else term < total, term, total)
    # As one choice between term and total, it would be a masked store, which AMD's CPUs do slowly.
    return where(term != term, math.nan, best) if term.is_float else best


def identity(reduction: Node) -> float:
    """Its value for an empty row."""
    if reduction.op == "row_sum":
        return 0
    low, high = (-math.inf, math.inf) if reduction.is_float else (-(1 << 63), (1 << 63) - 1)
    return low if reduction.op == "row_max" else high


def _scopes(graph: Graph) -> dict[Node, Scope]:
    """For each node, the conditions that hold wherever its value is used."""
    scopes: dict[Node, Scope] = {node: {} for node in graph.results}
    for node in reversed(walk(graph.results)):
        for i, arg in enumerate(node.args):
            scope = {} if node.op in REDUCTIONS else scopes[node]
            if node.op == "select" and i and len(scope) < _DEEPEST_SCOPE:
                scope = scope | {(node.args[0], i == 1): None}
            scopes[arg] = {side: None for side in scopes.get(arg, scope) if side in scope}
    return scopes


def _emit(f: Function, node: Node, operands: Sequence[Expr], dialect: Dialect) -> Expr:
    op, kind = node.op, _register_type(node.dtype)
    if op == "constant":
        return f.constant(node.detail if node.is_float else int(node.detail), kind)
    first, last, given = operands[0], operands[-1], node.args[0].dtype
    if op in _PLAIN:
        return _PLAIN[op](*operands)
    if op in ("lt", "le"):
        return _compared(first, "<" if op == "lt" else "<=", last, given)
    if op in ("max", "min"):
        return where(_compared(last, ">" if op == "max" else "<", first, given), last, first)
    if op == "abs" and not node.is_float:
        return where(first < 0, -first, first)
    if op == "cast":
        return loaded(dialect.converter(f.builder)(stored(first), given, node.dtype), node.dtype)
    if op == "lookup":
        space, element = dialect.table_space, storage_type(node.dtype)
        data = Expr(f.builder, table_data(f.module, node.detail.array, space))
        return loaded(data.cast("bitcast", element.as_pointer(space))[first], node.dtype)
    name = {"abs": "fabs", "gamma": "tgamma"}.get(op, op)
    callee = dialect.function_name(name, node.dtype)
    result = f.call(callee, kind, *operands)
    # LLVM would turn 8^y into 2^(3y), which rounds twice, and lose the NaN that fmod is given.
    if callee.removesuffix("f") in ("pow", "fmod"):
        f.module.globals[callee].attributes.add("nobuiltin")
    return result


def _compared(x: Expr, test: str, y: Expr, dtype: DType) -> Expr:
    b = x.builder
    compare = {"f": b.fcmp_ordered, "i": b.icmp_signed}.get(dtype.kind, b.icmp_unsigned)
    return Expr(b, compare(test, x.value, y.value))


def _register_type(dtype: DType) -> IrType:
    return I1 if dtype == BOOL else storage_type(dtype)


def loaded(value: Expr, dtype: DType) -> Expr:
    return value != 0 if dtype == BOOL else value


def stored(value: Expr) -> Expr:
    return value.cast("zext", I8) if value.type == I1 else value
