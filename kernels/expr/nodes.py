"""The IR's one node type. Equal expressions are one object, so whatever repeats is shared."""

import hashlib
import math
import struct
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from minphi.core.dtypes import BOOL, FLOATS, INT64, DType
from minphi.kernels.expr.folding import Number, evaluate, rounded

Term: TypeAlias = "Node | float"  # a Python number takes the dtype of the other operand


class Level(IntEnum):
    """How often a value changes."""

    CONSTANT = 0
    CALL = 1  # it follows from attributes alone, so the host computes it
    ROW = 2  # it is the same along a row formula's row
    ELEMENT = 3


EXTREMES = ("row_max", "row_min")
REDUCTIONS = ("row_sum", *EXTREMES)  # each has its operand's dtype


class Table:
    """An array that is part of a formula."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = np.ascontiguousarray(array)
        self.name = f"table_{hashlib.sha256(array.tobytes()).hexdigest()[:16]}_{array.dtype}"

    def __repr__(self) -> str:
        return self.name


def _binary(op: str, swap: bool = False, dtype: DType | None = None) -> Callable[..., "Node"]:
    def apply(self: "Node", other: Term) -> "Node":
        pair = self, self.like(other)
        return make(op, dtype or self.dtype, *(pair[::-1] if swap else pair))

    return apply


class Node:
    """`op` is "constant", "parameter", a reduction, or a primitive of `folding`.

    A primitive's operands have one dtype.
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "level", "op")
    op: str
    dtype: DType
    args: tuple["Node", ...]
    detail: Any  # a constant's number, a parameter's name, a lookup's table or a custom gradient
    level: Level

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def like(self, other: Term) -> "Node":
        return other if isinstance(other, Node) else constant(other, self.dtype)

    def apply(self, op: str, *others: Term) -> "Node":
        return make(op, self.dtype, self, *map(self.like, others))

    def has_value(self, number: Number) -> bool:
        return self.op == "constant" and self.detail == number

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", swap=True)
    __and__, __or__ = _binary("and_"), _binary("or_")
    __lt__, __gt__ = _binary("lt", dtype=BOOL), _binary("lt", True, BOOL)
    __le__, __ge__ = _binary("le", dtype=BOOL), _binary("le", True, BOOL)
    equals, differs = _binary("eq", dtype=BOOL), _binary("ne", dtype=BOOL)

    def __neg__(self) -> "Node":
        return self.apply("neg")

    def __abs__(self) -> "Node":
        return self.apply("abs")

    def __invert__(self) -> "Node":
        return self.apply("not_" if self.dtype == BOOL else "invert")


_nodes: "WeakValueDictionary[Hashable, Node]" = WeakValueDictionary()


def _interned(op: str, dtype: DType, args: tuple[Node, ...], detail: Any, level: Level) -> Node:
    # By its bits, a float differs from its negative zero and equals its NaN.
    key = op, dtype, args, struct.pack("d", detail) if type(detail) is float else detail, level
    if (node := _nodes.get(key)) is None:
        node = _nodes[key] = Node()
        node.op, node.dtype, node.args, node.detail, node.level = op, dtype, args, detail, level
    return node


def constant(number: Number, dtype: DType) -> Node:
    return _interned("constant", dtype, (), rounded(number, dtype), Level.CONSTANT)


def parameter(name: str, dtype: DType, level: Level = Level.ELEMENT) -> Node:
    return _interned("parameter", dtype, (), name, level)


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)
INDEX, LENGTH = parameter("row.index()", INT64), parameter("row.length()", INT64, Level.ROW)


def make(op: str, dtype: DType, *args: Node, detail: Any = None) -> Node:
    level = Level.ROW if op in REDUCTIONS else max([arg.level for arg in args])
    if level is Level.CONSTANT:
        return constant(evaluate(op, dtype, [arg.detail for arg in args], detail), dtype)
    return _simplified(op, dtype, args) or _interned(op, dtype, args, detail, level)


def _simplified(op: str, dtype: DType, args: tuple[Node, ...]) -> Node | None:
    """Only by rules that change no bit of any result."""
    first, last = args[0], args[-1]
    if op == "select":
        if first.op == "constant" or args[1] is last:
            return last if first is FALSE else args[1]
        if first.op == "not_":
            return select(first.args[0], last, args[1])
        return first if args[1:] == (TRUE, FALSE) else None
    if op == "cast":
        return first if first.dtype == dtype else None
    if op in ("neg", "not_"):
        return first.args[0] if first.op == op else None
    if op == "mul":
        return last if first.has_value(1) else first if last.has_value(1) else None
    if op in ("and_", "or_") and dtype == BOOL:
        neutral, decisive = (TRUE, FALSE) if op == "and_" else (FALSE, TRUE)
        if decisive in args or first is ~last:
            return decisive
        return last if first is neutral else first if last in (neutral, first) else None
    return None


def cast(node: Node, dtype: DType) -> Node:
    if node.op == "checked":  # a result that is to be NaN on some condition, if its output can be
        failed, value = node.args[0], cast(node.args[1], dtype)
        return select(failed, math.nan, value) if value.is_float else value
    return make("cast", dtype, node)


def select(condition: Node, chosen: Term, otherwise: Term) -> Node:
    """At least one of the two must be a node."""
    model = chosen if isinstance(chosen, Node) else otherwise
    assert isinstance(model, Node)
    return make("select", model.dtype, condition, model.like(chosen), model.like(otherwise))


def walk(
    roots: Iterable[Node], below: Callable[[Node], Sequence[Node]] = lambda node: node.args
) -> list[Node]:
    """Each node once, after those below it. The order depends on the graph's form alone."""
    done: dict[Node, None] = {}
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            waiting.append((node, True))
            waiting += [(arg, False) for arg in reversed(below(node)) if arg not in done]
    return list(done)


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    new = dict(replacements)
    for node in walk(roots, lambda node: () if node in replacements else node.args):
        if node not in new:
            args = [new[arg] for arg in node.args]
            new[node] = make(node.op, node.dtype, *args, detail=node.detail) if args else node
    return [new[root] for root in roots]
