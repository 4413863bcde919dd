"""Quicker arithmetic, for a graph whose results are then rounded to a half type.

It moves a float32 value by a unit or two in the last place, and only where that stays small.
"""

from collections import Counter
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
    """A divisor that a row shares becomes a factor, and a product joins the sum that takes it."""
    order, new = walk(results), dict[Node, Node]()
    exact = _exact(order)
    uses = Counter([*results, *[arg for node in order for arg in node.args]])
    for node in order:
        args = [new[arg] for arg in node.args]
        new[node] = make(node.op, node.dtype, *args, detail=node.detail) if args else node
        if node in exact or node.level is not Level.ELEMENT or node.dtype != FLOAT32:
            continue
        if node.op == "truediv" and args[1].level is not Level.ELEMENT:
            new[node] = _by_reciprocal(*args)
        elif node.op in ("add", "sub"):
            # A product with other uses must be the same number in all of them.
            lone = [i for i, arg in enumerate(node.args) if uses[arg] == 1 and is_product(args[i])]
            if lone:
                (a, b), other = args[lone[0]].args, args[1 - lone[0]]
                if node.op == "sub":
                    a, other = (-a, other) if lone[0] else (a, -other)
                new[node] = a.apply("fma", b, other)
    return [new[result] for result in results]


def is_product(node: Node) -> bool:
    return node.op == "mul" and node.is_float and node.level is Level.ELEMENT


def _exact(order: Sequence[Node]) -> set[Node]:
    """Those whose last bit could choose a branch, or take a value out of a function's domain."""
    deciding = [node for node in order if not node.is_float]
    bounded = [
        arg for node in order if node.op not in _SMOOTH for arg in node.args[node.op == "truediv" :]
    ]
    # An exponential is rounded anyway, and keeps its sign.
    return {*walk(deciding), *walk(bounded, lambda node: () if node.op == "exp" else node.args)}


def _by_reciprocal(x: Node, divisor: Node) -> Node:
    if divisor.op == "sqrt":  # which is never subnormal
        return x * (1 / divisor)
    lift = select(abs(divisor) < _LEAST_NORMAL, divisor.like(_LIFT), 1)
    return x * (1 / (divisor * lift)) * lift
