"""What keeps the derivative of a row formula to few passes over the row."""

from collections.abc import Collection, Sequence
from functools import reduce
from operator import add, mul
from typing import NamedTuple, TypeAlias

from minphi.kernels.expr.nodes import Level, Node, make, walk

_MOST_TERMS = 6  # into which one sum is split
Product: TypeAlias = tuple[tuple[Node, ...], Node]  # factors that a row shares, and the rest


def row_total(value: Node, whole: Collection[Node]) -> Node:
    """Its sum, with the factors that the row shares outside, so that it need not wait for them.

    The nodes in `whole` are not taken apart: x - mean would cancel, and x / largest overflow.
    """
    products: dict[Node, list[Product]] = {}
    for node in walk([value], lambda one: one.args if one.level is Level.ELEMENT else ()):
        if node.level is not Level.ELEMENT:
            products[node] = [((node,), node.like(1))]
            continue
        found = _products(node, [products[arg] for arg in node.args], node in whole)
        products[node] = found if 0 < len(found) <= _MOST_TERMS else [((), node)]
    totals = [
        reduce(mul, outside, make("row_sum", value.dtype, x)) for outside, x in products[value]
    ]
    return reduce(add, totals)


def _products(node: Node, args: list[list[Product]], is_whole: bool) -> list[Product]:
    def times(terms: list[Product], factor: Node) -> list[Product]:
        return [((*outside, factor), rest) for outside, rest in terms]

    if node.op == "neg":
        return times(args[0], node.like(-1))
    if is_whole:
        return []
    if node.op == "add":
        return args[0] + args[1]
    if node.op == "mul":
        return [(a + b, x * y) for a, x in args[0] for b, y in args[1]]
    if node.op == "truediv" and node.args[1].level is not Level.ELEMENT:
        return times(args[0], 1 / node.args[1])
    return []


class _Change(NamedTuple):
    """When some value grows by d, a node gains `shift` x d, or grows e^(`scale` x d) times."""

    shift: float = 0
    scale: float = 0


_UNCHANGED = _Change()


def cancels(top: Node, results: Sequence[Node]) -> bool:
    """Whether the results would be the same for any value in the place of `top`.

    So it is with a maximum that is subtracted only to keep exponentials in range.
    """
    changes: dict[Node, _Change | None] = {top: _Change(shift=1)}
    for node in walk(results, lambda one: () if one is top else one.args):
        if node is not top:
            known = [changes[arg] for arg in node.args]
            is_same = all(one == _UNCHANGED for one in known)
            found = list(filter(None, known))
            changes[node] = (
                _UNCHANGED if is_same else _change(node, *found) if found == known else None
            )
    return all(changes[result] == _UNCHANGED for result in results)


def _change(node: Node, *args: _Change) -> _Change | None:
    op, a, b = node.op, args[0], args[-1]
    shifts, scales = not any(one.scale for one in args), not any(one.shift for one in args)
    if op == "select" and a == _UNCHANGED:
        sides = {
            one for one, arg in zip(args[1:], node.args[1:], strict=True) if not arg.has_value(0)
        }
        is_kept = len(sides) == 1 and (scales or args[1] == b)  # zero scales, but does not shift
        return sides.pop() if is_kept else None
    if op in ("add", "sub"):
        gained = a.shift + b.shift if op == "add" else a.shift - b.shift
        return _Change(gained) if shifts else a if a == b else None
    if op == "neg":
        return _Change(-a.shift, a.scale)
    if op in ("mul", "truediv") and scales:
        return _Change(scale=a.scale + b.scale if op == "mul" else a.scale - b.scale)
    if op == "exp" and shifts:
        return _Change(scale=a.shift)
    if op == "log" and scales:
        return _Change(shift=a.scale)
    return a if op == "row_sum" and scales else None
