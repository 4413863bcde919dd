"""Python's operators and functions as nodes, with the types that a formula gives them.

Each takes the formula's float dtype, then its operands. `compile.python_code` has the longer ones.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from minphi.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType
from minphi.kernels.compile import python_code
from minphi.kernels.expr.folding import INSTRUCTIONS, LIBRARY
from minphi.kernels.expr.nodes import FALSE, TRUE, Level, Node, cast, make, select

Operation: TypeAlias = Callable[..., Node]


class Untraceable(Exception):
    """Why a formula must run opaque, worded to follow "since"."""


def reals(dtype: DType, *nodes: Node, level: Level = Level.CONSTANT) -> list[Node]:
    """Attributes compute among themselves in float64, as they would in Python."""
    is_on_host = max(level, *[node.level for node in nodes]) is Level.CALL
    return [cast(node, FLOAT64 if is_on_host else dtype) for node in nodes]


def alike(dtype: DType, *nodes: Node, level: Level = Level.CONSTANT) -> list[Node]:
    """In a dtype that holds them all. `level` is that of whatever chooses among them."""
    if any(node.is_float for node in nodes):
        return reals(dtype, *nodes, level=level)
    dtypes = {node.dtype for node in nodes}
    if UINT64 in dtypes:
        if any(n.dtype == INT64 and (n.op != "constant" or n.detail < 0) for n in nodes):
            raise Untraceable("it mixes uint64 with a signed integer")
        return [cast(node, UINT64) for node in nodes]
    return [cast(node, INT64 if INT64 in dtypes else BOOL) for node in nodes]


def _numbers(dtype: DType, *nodes: Node) -> list[Node]:
    if any(node.is_float for node in nodes):
        return reals(dtype, *nodes)
    return _integers(*nodes)


def _integers(*nodes: Node) -> list[Node]:
    if any(node.is_float for node in nodes):
        raise Untraceable("it applies an operator of integers to a float")
    if any(node.dtype == UINT64 for node in nodes):
        raise Untraceable("it computes with a uint64, which int() would convert")
    return [cast(node, INT64) for node in nodes]


def truth(dtype: DType, x: Node) -> Node:
    (x,) = alike(dtype, x)
    return x if x.dtype == BOOL else x.differs(0)


def choose(dtype: DType, condition: Node, chosen: Node, otherwise: Node) -> Node:
    return select(truth(dtype, condition), *alike(dtype, chosen, otherwise, level=condition.level))


def term(dtype: DType, x: Node) -> Node:
    """As a reduction takes it."""
    return cast(x, dtype) if x.is_float else _integers(x)[0]


def _arithmetic(op: str, dtype: DType, *nodes: Node) -> Node:
    first, *others = _numbers(dtype, *nodes)
    return first.apply(op, *others)


def _real(op: str, dtype: DType, *nodes: Node) -> Node:
    if len(nodes) != (3 if op == "fma" else 2 if op in _BINARY else 1):
        raise Untraceable(f"it gives {op} {len(nodes)} arguments")
    first, *others = reals(dtype, *nodes)
    return power(first, *others) if op == "pow" else first.apply(op, *others)


def _bitwise(op: str, dtype: DType, *nodes: Node) -> Node:
    if op == "invert" and nodes[0] in (TRUE, FALSE):  # which another path may make an integer
        raise Untraceable("it applies ~ to True or False")
    first, *others = nodes if all(node.dtype == BOOL for node in nodes) else _integers(*nodes)
    return first.apply(op, *others) if others else ~first


def _comparison(op: str, is_swapped: bool, dtype: DType, x: Node, y: Node) -> Node:
    return make(op, BOOL, *alike(dtype, *((y, x) if is_swapped else (x, y))))


def _extreme(op: str, dtype: DType, first: Node, second: Node, *others: Node) -> Node:
    def pair(a: Node, b: Node) -> Node:
        a, b = alike(dtype, a, b)
        return a.apply(op, b)

    return reduce(pair, others, pair(first, second))


def _propagating(op: str, dtype: DType, x: Node, y: Node) -> Node:
    x, y = alike(dtype, x, y)
    return select(y.differs(y), y, x.apply(op, y))


def _ignoring_nan(is_larger: bool, dtype: DType, x: Node, y: Node) -> Node:
    x, y = alike(dtype, x, y)
    return select((x >= y if is_larger else x <= y) | y.differs(y), x, y)


def _on_floats(operation: Operation, dtype: DType, *nodes: Node) -> Node:
    """NumPy's functions have rules of their own for bools."""
    if all(node.dtype == BOOL for node in nodes):
        raise Untraceable("it gives bools to an arithmetic function of NumPy's")
    return operation(dtype, *nodes)


def _size(dtype: DType, x: Node) -> Node:
    return abs(reals(dtype, x)[0])


def _to_float(dtype: DType, x: Node) -> Node:
    return reals(dtype, x)[0]


def power(x: Node, y: Node) -> Node:
    """Of floats. The exponents that have a shorter form which is exact, or rounds once."""
    if y.op == "constant" and y.detail in (0, 1, 2, -1, 0.5):
        root = select(x.equals(-math.inf), math.inf, x.apply("sqrt") + 0.0)  # as pow has no -0.0
        return {0: x.like(1), 1: x, 2: x * x, -1: 1 / x, 0.5: root}[y.detail]
    return x.apply("pow", y)


def _multiplied_out(dtype: DType, x: Node, n: Node) -> Node:
    """By squaring. An exponent that is not a constant is under 16."""
    (x,), (n,) = _numbers(dtype, x), _integers(n)
    if x.is_float:
        (x,) = reals(dtype, x, level=n.level)
    result = x.like(1)
    for bit in range(n.detail.bit_length() if n.op == "constant" else 4):
        result, x = select((n & 1 << bit).differs(0), result * x, result), x * x
    return result


def _divided(part: int, dtype: DType, x: Node, y: Node) -> Node:
    """The floored quotient or remainder of integers. Both are 0 where the hardware would trap."""
    x, y = _integers(x, y)
    traps = y.equals(0) | (x.equals(-(1 << 63)) & y.equals(-1))
    x, y = select(traps, 0, x), select(traps, 1, y)
    whole = x.apply("quotient", y)
    rest = x - whole * y
    is_high = rest.differs(0) & (rest < 0).differs(y < 0)
    return select(is_high, rest + y, rest) if part else select(is_high, whole - 1, whole)


_BINARY = ("pow", "atan2", "hypot", "fmod", "copysign")
_NUMPY_NAMES = {name: f"arc{name[1:]}" for name in LIBRARY if name.startswith("a")}
_COMPARISONS = {"lt": "lt", "le": "le", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}

OPERATIONS: dict[object, Operation] = {
    **{getattr(math, name): partial(_real, name) for name in LIBRARY + INSTRUCTIONS},
    **{getattr(operator, op): partial(_arithmetic, op) for op in ("add", "sub", "mul", "neg")},
    **{getattr(operator, op): partial(_bitwise, op) for op in ("and_", "or_", "xor", "invert")},
    **{getattr(operator, a): partial(_comparison, b, a != b) for a, b in _COMPARISONS.items()},
    operator.truediv: lambda dtype, x, y: operator.truediv(*reals(dtype, x, y)),
    operator.pos: lambda dtype, x: _numbers(dtype, x)[0],
    operator.not_: lambda dtype, x: ~truth(dtype, x),
    **dict.fromkeys((abs, operator.abs), partial(_arithmetic, "abs")),
    max: partial(_extreme, "max"),
    min: partial(_extreme, "min"),
    bool: truth,
    int: lambda dtype, x: cast(alike(dtype, x)[0], INT64),
    **dict.fromkeys((float, np.float64), _to_float),
    np.float32: lambda dtype, x: _to_float(dtype, cast(x, FLOAT32)),
    math.fabs: _size,
    math.isnan: lambda dtype, x: _to_float(dtype, x).differs(_to_float(dtype, x)),
    math.isinf: lambda dtype, x: _size(dtype, x).equals(math.inf),
    math.isfinite: lambda dtype, x: _size(dtype, x) < math.inf,
    math.degrees: lambda dtype, x: _to_float(dtype, x) * (180 / math.pi),
    math.radians: lambda dtype, x: _to_float(dtype, x) * (math.pi / 180),
    python_code.fma: partial(_real, "fma"),
    np.where: choose,
    np.maximum: partial(_propagating, "max"),
    np.minimum: partial(_propagating, "min"),
    np.fmax: partial(_ignoring_nan, True),
    np.fmin: partial(_ignoring_nan, False),
    np.logical_and: lambda dtype, x, y: truth(dtype, x) & truth(dtype, y),
    np.logical_or: lambda dtype, x, y: truth(dtype, x) | truth(dtype, y),
    np.logical_not: lambda dtype, x: ~truth(dtype, x),
}
OPERATIONS |= {
    getattr(np, _NUMPY_NAMES.get(name, name)): OPERATIONS[getattr(math, name)]
    for name in (*LIBRARY, "isnan", "degrees", "radians")
    if name not in ("pow", "erf", "erfc", "gamma", "lgamma")
}
OPERATIONS |= {
    getattr(np, name): partial(_on_floats, OPERATIONS[getattr(operator, op)])
    for name, op in (
        ("add", "add"), ("subtract", "sub"), ("multiply", "mul"), ("divide", "truediv"),
        ("negative", "neg"),
    )
}  # fmt: skip
# What these operators are inside `python_code`, which builds Python's own from them.
MACHINE_OPERATIONS: dict[object, Operation] = {
    operator.pow: _multiplied_out,
    operator.floordiv: partial(_divided, 0),
    operator.mod: partial(_divided, 1),
    **{getattr(operator, op): partial(_bitwise, op) for op in ("lshift", "rshift")},
}
