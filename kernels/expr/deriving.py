"""Reverse-mode derivatives of nodes, which are nodes again, and so can be derived in turn.

A contribution is kept apart from the conditions under which it counts, and is masked only when it
is added to one with other conditions. So a branch that is not taken adds nothing, not even 0 x inf.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import add, and_, or_
from typing import TypeAlias

from minphi.core.dtypes import DType
from minphi.kernels.expr.loosening import may_cancel
from minphi.kernels.expr.nodes import (
    EXTREMES,
    LENGTH,
    REDUCTIONS,
    TRUE,
    Level,
    Node,
    cast,
    make,
    select,
    substitute,
    walk,
)
from minphi.kernels.expr.operations import Untraceable, power
from minphi.kernels.expr.row_sums import cancels, row_total

Guard: TypeAlias = tuple[Node, ...]  # conditions that must all hold
# A node, what it gains, and the conditions under which it does.
Contribution: TypeAlias = tuple[Node, Node, *tuple[Node, ...]]
# From a node's gradient, the node and its operands, to contributions for nodes below it.
Rule: TypeAlias = Callable[..., Iterator[Contribution] | list[Contribution]]

_FLAT = ("floor", "ceil", "trunc")
_MOST_TERMS, _DEEPEST_PRODUCT = 8, 2  # in which an exponential is sought
_LONGEST_GUARD = 8
_HAS_ELEMENTS = LENGTH > 0
_STEPPED = (*_FLAT, *EXTREMES, "max", "min", "abs", "fmod", "copysign", "custom")


def _extreme(g: Node, x: Node, y: Node, takes_y: Node) -> list[Contribution]:
    share = select(x.equals(y), 0.5 * g, g)
    return [(x, share, ~takes_y), (y, share, takes_y | x.equals(y))]


def _row_extreme(g: Node, out: Node, x: Node) -> list[Contribution]:
    is_tied = x.equals(out) | x.differs(x)
    return [(x, g / make("row_sum", g.dtype, cast(is_tied, g.dtype)), is_tied)]


def _power(g: Node, out: Node, x: Node, y: Node) -> list[Contribution]:
    is_flat = x.equals(0) & (y >= 0)
    return [(x, g * (y * power(x, y - 1)), y.differs(0)), (y, g * (out * x.apply("log")), ~is_flat)]


def _angle(g: Node, out: Node, y: Node, x: Node) -> list[Contribution]:
    size = x.apply("hypot", y)
    return [
        (y, g * (x / size / size), size.differs(0)),
        (x, -g * (y / size / size), size.differs(0)),
    ]


def _quotient(g: Node, out: Node, x: Node, y: Node) -> Iterator[Contribution]:
    if (y.level, out.level) == (Level.ROW, Level.ELEMENT):  # one division serves a row
        # In this order, `row_total` divides the sum of x first, which keeps its range.
        yield from ((x, g * (1 / y)), (y, -(x * (1 / y) * (g * (1 / y)))))
    elif not _has_exponential(y):
        yield from ((x, g / y), (y, -(g / y * out)))
    else:
        yield x, g * (1 / y)
        yield from _logarithm(-(g * (x * (1 / y))), y)


def _logarithm(g: Node, total: Node, depth: int = 0) -> Iterator[Contribution]:
    """The gradient of log(total). Where a term e^u overflows, e^u / total is 1 and not inf x 0."""
    if not _has_exponential(total, depth):
        yield total, g / total
    elif total.op == "mul":
        for factor in total.args:
            yield from _logarithm(g, factor, depth + 1)
    else:
        for term, others, guard in _terms(total):
            if not (found := _exponent(term)):
                is_negated = term.op == "neg"  # perhaps by `_terms`, and so not in the formula
                share = g * (1 / total)
                yield term.args[0] if is_negated else term, -share if is_negated else share, *guard
                continue
            (exponent, rate), share = found, term.like(1)
            if others:
                rest = reduce(add, others)
                share = select(abs(term) < abs(rest), term * (1 / total), 1 - rest * (1 / total))
            yield exponent, g * share * rate, *guard


def _terms(total: Node) -> list[tuple[Node, tuple[Node, ...], Guard]]:
    """Each term of a sum, with the others, and the conditions under which it is in the sum."""
    waiting: list[tuple[Node, tuple[Node, ...], Guard]] = [(total, (), ())]
    found: list[tuple[Node, tuple[Node, ...], Guard]] = []
    while waiting:
        term, others, guard = waiting.pop()
        is_open = len(found) + len(waiting) < _MOST_TERMS
        if is_open and term.op in ("add", "sub"):
            a, b = term.args
            b = b if term.op == "add" else -b
            waiting += (b, (*others, a), guard), (a, (*others, b), guard)
        elif is_open and term.op == "select":
            condition, a, b = term.args
            waiting += (b, others, (*guard, ~condition)), (a, others, (*guard, condition))
        else:
            found.append((term, others, guard))
    return found


def _exponent(term: Node) -> tuple[Node, float] | None:
    """The u and k of a constant times e^(k u)."""
    while term.op in ("neg", "mul", "truediv"):
        varying = [arg for arg in term.args if arg.op != "constant"]
        if len(varying) > 1 or (term.op == "truediv" and varying[0] is not term.args[0]):
            return None
        (term,) = varying
    base = {"exp": math.e, "exp2": 2}.get(term.op, 0)
    if term.op == "pow" and term.args[0].op == "constant":
        base = term.args[0].detail
    return (term.args[-1], math.log(base)) if 0 < base < math.inf else None


def _has_exponential(total: Node, depth: int = 0) -> bool:
    if total.op == "mul":
        return depth < _DEEPEST_PRODUCT and any(_has_exponential(a, depth + 1) for a in total.args)
    return any(others and _exponent(term) for term, others, _ in _terms(total))


def _sign(x: Node) -> Node:
    return select(x > 0, 1, select(x < 0, -1, x.like(0)))


def _bell(x: Node) -> Node:
    return 2 / math.sqrt(math.pi) * (-(x * x)).apply("exp")


# The derivative of each function of one float, from its operand and its result.
_SLOPES: dict[str, Callable[[Node, Node], Node]] = {
    "abs": lambda x, out: _sign(x),
    "exp": lambda x, out: out,
    "exp2": lambda x, out: out * math.log(2),
    "expm1": lambda x, out: x.apply("exp"),
    "sqrt": lambda x, out: 0.5 / out,
    "cbrt": lambda x, out: 1 / (3 * (out * out)),
    "sin": lambda x, out: x.apply("cos"),
    "cos": lambda x, out: -x.apply("sin"),
    "tan": lambda x, out: 1 + out * out,
    "asin": lambda x, out: 1 / ((1 - x) * (1 + x)).apply("sqrt"),
    "acos": lambda x, out: -1 / ((1 - x) * (1 + x)).apply("sqrt"),
    "atan": lambda x, out: 1 / (1 + x * x),
    "sinh": lambda x, out: x.apply("cosh"),
    "cosh": lambda x, out: x.apply("sinh"),
    "tanh": lambda x, out: 1 - out * out,
    "asinh": lambda x, out: 1 / x.apply("hypot", 1),
    "acosh": lambda x, out: 1 / ((x - 1).apply("sqrt") * (x + 1).apply("sqrt")),
    "atanh": lambda x, out: 1 / ((1 - x) * (1 + x)),
    "erf": lambda x, out: _bell(x),
    "erfc": lambda x, out: -_bell(x),
}
_RULES: dict[str, Rule] = {
    "add": lambda g, out, x, y: [(x, g), (y, g)],
    "sub": lambda g, out, x, y: [(x, g), (y, -g)],
    "mul": lambda g, out, x, y: [(x, g * y), (y, g * x)],
    "fma": lambda g, out, x, y, z: [(x, g * y), (y, g * x), (z, g)],
    "neg": lambda g, out, x: [(x, -g)],
    "cast": lambda g, out, x: [(x, cast(g, x.dtype))],
    "select": lambda g, out, condition, x, y: [(x, g, condition), (y, g, ~condition)],
    "max": lambda g, out, x, y: _extreme(g, x, y, y > x),
    "min": lambda g, out, x, y: _extreme(g, x, y, y < x),
    "row_sum": lambda g, out, x: [(x, g)],
    **dict.fromkeys(EXTREMES, _row_extreme),
    "truediv": _quotient,
    "pow": _power,
    "log": lambda g, out, x: _logarithm(g, x),
    "log1p": lambda g, out, x: (
        _logarithm(g, 1 + x) if _has_exponential(1 + x) else [(x, g / (1 + x))]
    ),
    "log2": lambda g, out, x: _logarithm(g * (1 / math.log(2)), x),
    "log10": lambda g, out, x: _logarithm(g * (1 / math.log(10)), x),
    "hypot": lambda g, out, x, y: [(x, g * (x / out)), (y, g * (y / out))],
    "atan2": _angle,
    "fmod": lambda g, out, x, y: [(x, g), (y, -g * ((x - out) / y + 0.5).apply("floor"))],
    "copysign": lambda g, out, x, y: [(x, g * (_sign(x) * x.like(1).apply("copysign", y)))],
}


def gradients(
    results: Sequence[Node], seeds: Sequence[Node], inputs: Sequence[Node], dtype: DType
) -> list[Node]:
    """Of the results, weighted by the seeds, for each of the inputs. It raises Untraceable."""
    order, active = walk(results), set(inputs)
    for node in order:
        is_flat = node.op in _FLAT or (node.op in EXTREMES and cancels(node, results))
        if node.is_float and not is_flat and not active.isdisjoint(node.args):
            active.add(node)
    gained: dict[Node, dict[Guard, Node]] = {node: {} for node in active}
    # What each element of a row gives to a value that the row shares.
    gathered: dict[Node, dict[Guard, Node]] = {node: {} for node in active}

    def gain(level: Level, guard: Guard, node: Node, value: Node, *conditions: Node) -> None:
        known = (TRUE, _HAS_ELEMENTS) if node.level is Level.ELEMENT else (TRUE,)
        guard = tuple(dict.fromkeys([one for one in guard + conditions if one not in known]))
        guard = _shortened(guard)
        if node in active and not any(~one in guard or ~one is TRUE for one in guard):
            terms = (gathered if node.level < level is Level.ELEMENT else gained)[node]
            value = cast(value, node.dtype)
            terms[guard] = terms[guard] + value if guard in terms else value

    def total(node: Node) -> tuple[Guard, Node] | None:
        for guard, value in gathered[node].items():
            shared = tuple([one for one in guard if one.level is not Level.ELEMENT])
            own = tuple([one for one in guard if one not in shared])
            takers = make("row_sum", dtype, cast(reduce(and_, own, TRUE), dtype))
            is_taken = takers > 0 if own else _HAS_ELEMENTS
            gain(Level.ROW, shared, node, row_total(_masked(own, value), written), is_taken)
        return _total(gained[node]) if gained[node] else None

    written = set(order)
    for result, seed in zip(results, seeds, strict=True):
        gain(seed.level, (), result, seed)
    for node in reversed(order):
        if node.args and node in active and (summed := total(node)):
            level = Level.ELEMENT if node.op in REDUCTIONS else node.level
            for contribution in _contributions(node, summed[1], dtype):
                gain(level, summed[0], *contribution)
    found = [_masked(*summed) if (summed := total(one)) else one.like(0) for one in inputs]
    return substitute(found, _sharing_reciprocals(order, set(walk(found))))


def _sharing_reciprocals(forward: list[Node], derived: set[Node]) -> dict[Node, Node]:
    """A product for each quotient whose reciprocal `_quotient` has used. Division is slow."""

    def is_shared(out: Node, y: Node) -> bool:
        return (y.level, out.level) == (Level.ROW, Level.ELEMENT) or _has_exponential(y)

    # Where a last bit could choose another branch than the forward did, the quotient stays.
    # So it does where that bit could be all that a subtraction leaves.
    stepped = [node for node in forward if not node.is_float or node.op in _STEPPED]
    exact = set(walk([*stepped, *filter(may_cancel, forward)]))
    quotients = [(n, *n.args) for n in forward if n.op == "truediv" and n not in exact]
    return {out: x * (1 / y) for out, x, y in quotients if is_shared(out, y) and 1 / y in derived}


def _contributions(node: Node, g: Node, dtype: DType) -> Iterator[Contribution]:
    if node.op == "custom":
        pairs = zip(node.args[1:], node.detail(node, g, dtype), strict=True)
        yield from ((arg, value) for arg, value in pairs if value)
    elif node.op in _SLOPES:
        yield node.args[0], g * _SLOPES[node.op](node.args[0], node)
    elif node.op in _RULES:
        yield from _RULES[node.op](g, node, *node.args)
    else:
        raise Untraceable(f"{node.op} has no derivative here")


def _shortened(guard: Guard) -> Guard:
    """Its oldest conditions as one, or a long chain of branches would take quadratic time."""
    if len(guard) <= _LONGEST_GUARD:
        return guard
    old, recent = guard[: -_LONGEST_GUARD // 2], guard[-_LONGEST_GUARD // 2 :]
    levels = dict.fromkeys([one.level for one in old])
    return *[reduce(and_, [one for one in old if one.level is level]) for level in levels], *recent


def _total(terms: dict[Guard, Node]) -> tuple[Guard, Node]:
    """Their sum, and the conditions under which any of them counts."""
    first = next(iter(terms))
    shared = tuple([one for one in first if all(one in guard for guard in terms)])
    rests = [tuple([one for one in guard if one not in shared]) for guard in terms]
    conditions, values = [reduce(and_, rest, TRUE) for rest in rests], list(terms.values())
    if len(values) == 2 and conditions[0] is ~conditions[1]:
        return shared, select(conditions[0], *values)
    if len(values) == 1:
        return shared, values[0]
    return (*shared, reduce(or_, conditions)), reduce(add, map(_masked, rests, values))


def _masked(guard: Guard, value: Node) -> Node:
    return reduce(lambda inner, condition: select(condition, inner, 0), guard[::-1], value)
