"""Lowers a formula's graph to LLVM IR, for either backend."""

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
from minphi.kernels.expr.nodes import Node, walk

Scope = dict[tuple[Node, bool], None]  # conditions, each with the side on which a node is needed
_DEEPEST_SCOPE = 8


class Dialect(NamedTuple):
    new_module: Callable[[], ir.Module]
    function_name: Callable[[str, DType], str]  # of a math function
    table_space: int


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
    values = {
        node: _loaded(value, node.dtype)
        for node, value in zip(graph.parameters, f.arguments, strict=True)
    }
    scopes = _scopes(graph)
    guards = {node: scopes[node] for node in scopes if node.op in LIBRARY}
    for node in walk(graph.results, lambda n: [*[c for c, _ in guards.get(n, ())], *n.args]):
        if node in values:
            continue
        operands = [values[arg] for arg in node.args]
        if not guards.get(node):
            values[node] = _emit(f, node, operands, dialect)
            continue
        sides = [values[c] if side else values[c] ^ 1 for c, side in guards[node]]
        held = f.variable(f.constant(0, storage_type(node.dtype)))
        with f.when(reduce(and_, sides)):
            held.set(_emit(f, node, operands, dialect))
        values[node] = held.get()
    returned = kind.return_type(None)
    for i, node in enumerate(graph.results):
        returned = f.builder.insert_value(returned, _stored(values[node]).value, i)
    f.builder.ret(returned)
    return str(f.module)


def _scopes(graph: Graph) -> dict[Node, Scope]:
    """For each node, the conditions that hold wherever its value is used."""
    scopes: dict[Node, Scope] = {node: {} for node in graph.results}
    for node in reversed(walk(graph.results)):
        for i, arg in enumerate(node.args):
            scope = scopes[node]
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
        return _loaded(Converter(f.builder)(_stored(first), given, node.dtype), node.dtype)
    if op == "lookup":
        space, stored = dialect.table_space, storage_type(node.dtype)
        data = Expr(f.builder, table_data(f.module, node.detail.array, space))
        return _loaded(data.cast("bitcast", stored.as_pointer(space))[first], node.dtype)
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


def _loaded(value: Expr, dtype: DType) -> Expr:
    return value != 0 if dtype == BOOL else value


def _stored(value: Expr) -> Expr:
    return value.cast("zext", I8) if value.type == I1 else value
