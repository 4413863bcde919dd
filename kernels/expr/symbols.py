"""What a formula is given in the place of each number, tuple and array while it is traced."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np

from minphi.core.dtypes import BOOL, DTYPES, FLOAT64, FLOATS, INT64, UINT64, DType
from minphi.kernels.expr.nodes import Node, Table, cast, constant, make, select
from minphi.kernels.expr.operations import Untraceable

_LONGEST_ITERATED = 5_000


class Tracer(Protocol):
    dtype: DType

    def call(self, function: Callable[..., object], /, *args: Any) -> Any: ...

    def decide(self, value: Node) -> bool:
        """Whether it is true on the path that is being followed."""

    def fail_if(self, condition: Node) -> None:
        """The element's results are then NaN."""


def _method(function: Callable[..., object], swap: bool = False) -> Callable[..., Any]:
    if swap:
        return lambda self, other: self.tracer.call(function, other, self)
    return lambda self, *others: self.tracer.call(function, self, *others)


class Symbol:
    """A number. A float that the code names keeps all its digits until it is used."""

    __slots__ = ("node", "tracer")
    __array_ufunc__ = None

    def __init__(self, tracer: Tracer, node: Node) -> None:
        self.tracer, self.node = tracer, node

    def __bool__(self) -> bool:
        return self.tracer.decide(self.node)

    def __index__(self) -> int:
        if self.node.op != "constant" or self.node.detail % 1:
            raise Untraceable("a loop's length or a tuple's index depends on its operands")
        return int(self.node.detail)


for _name in "add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor".split():  # noqa: SIM905
    setattr(Symbol, f"__{_name.strip('_')}__", _method(getattr(operator, _name)))
    setattr(Symbol, f"__r{_name.strip('_')}__", _method(getattr(operator, _name), swap=True))
for _name in ("lt", "le", "eq", "ne", "gt", "ge", "neg", "pos", "invert"):
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name)))


def arithmetic_dtype(dtype: DType, float_dtype: DType) -> DType:
    return float_dtype if dtype in FLOATS else dtype if dtype in (BOOL, UINT64) else INT64


def node_of(value: object) -> Node:
    if isinstance(value, Symbol):
        return value.node
    if isinstance(value, bool | np.bool_):
        return constant(value, BOOL)
    if isinstance(value, np.integer):
        return constant(int(value), arithmetic_dtype(value.dtype, FLOAT64))
    if isinstance(value, int) and abs(value) < 1 << 63:
        return constant(value, INT64)
    if isinstance(value, int | float | np.floating):
        return constant(value, FLOAT64)
    if isinstance(value, Refused):
        value.refuse()
    raise Untraceable(f"it computes with a {type(value).__name__}, which is not a number")


class Refused:
    """Something that cannot be traced. That is a fault only if it is really used."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise Untraceable(self._reason)

    __call__ = __bool__ = __eq__ = __ne__ = __getitem__ = __getattr__ = __len__ = refuse
    __hash__ = object.__hash__


class Range:
    def __init__(self, tracer: Tracer, *limits: Any) -> None:
        self._tracer, self._range = tracer, range(*limits)

    def __len__(self) -> int:
        return len(self._range)

    def __iter__(self) -> Iterator[Symbol]:
        return (Symbol(self._tracer, node_of(i)) for i in self._range)


class Array:
    """A captured array, or the part of one that some indices have chosen."""

    def __init__(self, tracer: Tracer, table: Table, shape: tuple[int, ...], start: Node) -> None:
        self._tracer, self._table, self._start = tracer, table, start
        self.shape, self.ndim, self.size = shape, len(shape), int(np.prod(shape))

    @staticmethod
    def of(tracer: Tracer, array: Any) -> "Array":
        stored = array.astype(tracer.dtype) if array.dtype.kind == "f" else array
        return Array(tracer, Table(stored), array.shape, constant(0, INT64))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if len(self) > _LONGEST_ITERATED:
            raise Untraceable(f"it loops over an array of more than {_LONGEST_ITERATED:,} items")
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise Untraceable("it tests a whole array")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, tuple):
            return self[key[0]][key[1:]] if len(key) > 1 else self[key[0]]
        index, length = node_of(key), self.shape[0]
        if index.dtype not in (INT64, UINT64) or not self.size:
            raise Untraceable(f"it indexes an array of shape {self.shape} with a {index.dtype}")
        index = cast(index, INT64)
        index = select(index < 0, index + length, index)
        is_outside = (index < 0) | (index >= length)
        self._tracer.fail_if(is_outside)
        # A kernel may read the table on a branch that is not taken, so the index must be safe.
        start = self._start + select(is_outside, 0, index) * (self.size // length)
        if self.ndim > 1:
            return Array(self._tracer, self._table, self.shape[1:], start)
        stored = DTYPES[self._table.array.dtype.name]
        value = make("lookup", stored, start, detail=self._table)
        return Symbol(self._tracer, cast(value, arithmetic_dtype(stored, self._tracer.dtype)))


class Constants(tuple[Any, ...]):
    """A tuple that the code names. If it holds only numbers, any integer can index it."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, Symbol) or key.node.op == "constant":
            return super().__getitem__(key)
        nodes = list(map(node_of, self))
        if len({node.dtype for node in nodes}) != 1:
            raise Untraceable("an operand indexes a tuple of several types")
        array = np.array([node.detail for node in nodes], nodes[0].dtype)
        return Array.of(key.tracer, array)[cast_index(key)]


def cast_index(key: Symbol) -> Symbol:
    """A bool indexes a tuple as 0 or 1."""
    return Symbol(key.tracer, cast(key.node, INT64)) if key.node.dtype == BOOL else key
