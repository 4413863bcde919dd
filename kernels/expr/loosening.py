"""Division by what a row shares, as a product. It is for results that are rounded to a half type.

That moves a float32 value by a unit or two in the last place, so it is done only where nothing
would make much of those.
"""

from collections.abc import Sequence

from minphi.core.dtypes import FLOAT32
from minphi.kernels.expr.nodes import REDUCTIONS, Level, Node, make, select, walk

# Continuous, and defined for every number.
_SMOOTH = frozenset(
    {"add", "sub", "mul", "neg", "abs", "max", "min", "select", "cast", *REDUCTIONS}
    | {"exp", "expm1", "tanh", "erf", "sin", "cos", "atan"}
)
_LEAST_NORMAL, _LIFT = 2.0**-126, 2.0**24


def loosened(results: Sequence[Node]) -> list[Node]:
    order, new = walk(results), dict[Node, Node]()
    exact = _exact(order)
    for node in order:
        args = [new[arg] for arg in node.args]
        is_shared = node.op == "truediv" and args[1].level < node.level is Level.ELEMENT
        if is_shared and node.dtype == FLOAT32 and node not in exact:
            new[node] = _by_reciprocal(*args)
        else:
            new[node] = make(node.op, node.dtype, *args, detail=node.detail) if args else node
    return [new[result] for result in results]


def may_cancel(node: Node) -> bool:
    """Whether it sets an element against its row's value, as `x / t - row.max(x) / t` does."""
    levels = {arg.level for arg in node.args}
    return node.op in ("add", "sub") and levels == {Level.ELEMENT, Level.ROW}


def _exact(order: Sequence[Node]) -> set[Node]:
    """Those whose last bit could choose a branch, survive a cancellation or leave a domain."""
    deciding = [node for node in order if not node.is_float]
    sensitive = [node for node in order if may_cancel(node) or _adds_a_constant(node)]
    for node in order:
        if node.op not in _SMOOTH:
            sensitive += node.args[1:] if node.op == "truediv" else node.args
    # An exponential is rounded anyway, and keeps its sign.
    return {*walk(deciding), *walk(sensitive, lambda node: () if node.op == "exp" else node.args)}


def _adds_a_constant(node: Node) -> bool:
    return node.op in ("add", "sub") and any(arg.op == "constant" for arg in node.args)


def _by_reciprocal(x: Node, divisor: Node) -> Node:
    if divisor.op == "sqrt":  # which is never subnormal
        return x * (1 / divisor)
    lift = select(abs(divisor) < _LEAST_NORMAL, divisor.like(_LIFT), 1)
    return x * (1 / (divisor * lift)) * lift
