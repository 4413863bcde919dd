"""Turns a Python formula into nodes, by running it on symbols down each of its paths.

It needs neither source text nor Numba. A helper's paths are joined when it returns, so they add to
its caller's and do not multiply them.
"""

import inspect
import math
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minphi import row
from minphi.core.dtypes import INT64, DType
from minphi.kernels.compile import captures, python_code
from minphi.kernels.compile.captures import FormulaError, Gradient, Unusable, gradient_of, map_tuple
from minphi.kernels.expr.bytecode import checked_opcodes
from minphi.kernels.expr.merging import cost, merge
from minphi.kernels.expr.nodes import FALSE, INDEX, LENGTH, TRUE, Level, Node, cast, make, select
from minphi.kernels.expr.operations import (
    MACHINE_OPERATIONS,
    OPERATIONS,
    Untraceable,
    alike,
    reals,
    term,
    truth,
)
from minphi.kernels.expr.row_calls import Operands, RowCalls, formula_frames, joined, place_of
from minphi.kernels.expr.symbols import (
    Array,
    Constants,
    Range,
    Refused,
    Symbol,
    arithmetic_dtype,
    node_of,
)

# Counts, not a clock, so that whether a formula has a gradient is the same on every run.
MOST_PATHS, MOST_STEPS, MOST_INSTRUCTIONS = 1024, 100_000, 5_000
Value: TypeAlias = Any  # a symbol, a tuple of values, or whatever else the formula handles
Argument: TypeAlias = Node | bool | None

_ROW_FUNCTIONS = frozenset(map(vars(row).get, row.__all__))
_GIVE_BOOLS = {"UNARY_NOT", "CONTAINS_OP", "IS_OP"}  # Python's own, which `~` takes for integers


def trace(
    function: FunctionType, arguments: Sequence[Argument], dtype: DType, along_rows: bool = False
) -> list[Node | None]:
    """The results of a frozen function, in float dtype `dtype`. It raises Untraceable."""
    tracer = _Tracer(dtype, along_rows)
    values = [
        Symbol(tracer, cast(one, arithmetic_dtype(one.dtype, one.dtype)))
        if isinstance(one, Node)
        else one
        for one in arguments
    ]
    try:
        returned = tracer.run(function, *values)
        while tracer.row_calls.widen(tracer.reduced, dtype):
            tracer.reduced, tracer.failure = {}, FALSE
            returned = tracer.run(function, *values)
        parts = returned if isinstance(returned, tuple) else (returned,)
        results = [None if part is None else alike(dtype, node_of(part))[0] for part in parts]
        if {"UNARY_INVERT"} <= tracer.opcodes and _GIVE_BOOLS & tracer.opcodes:
            raise Untraceable("it has ~ beside not, in or is")
    except FormulaError:
        raise
    except Exception as error:  # Numba has the last word on whether it is a fault
        raise Untraceable(_reason(error)) from None
    failure, *found = tracer.row_calls.resolved(
        [tracer.failure, *filter(None, results)], tracer.reduced
    )
    if tracer.reduced and failure.level is Level.ELEMENT:  # which may have spoilt a reduction
        failure = make("row_sum", INT64, cast(failure, INT64)).differs(0)
    if cost(found) > MOST_INSTRUCTIONS:
        raise Untraceable(f"it is longer than {MOST_INSTRUCTIONS:,} instructions")
    return [node and _failing(failure, found.pop(0), dtype) for node in results]


def _failing(condition: Node, result: Node, dtype: DType) -> Node:
    if condition is FALSE:
        return result
    if result.is_float or condition is TRUE:
        return select(condition, math.nan, cast(result, dtype))
    return make("checked", result.dtype, condition, result)


def _reason(error: Exception) -> str:
    reason = str(error)
    if not isinstance(error, Untraceable):
        reason = f"it raises {type(error).__name__}: {reason:.200}"
    places = [
        f" ({frame.f_code.co_filename}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "formula" and not python_code.owns(frame.f_code)
    ]
    return reason + "".join(places[-1:])


class CustomGradient(NamedTuple):
    """Of one result of a helper with its own gradient. A node's args are its value, then inputs."""

    helper: Any  # a FunctionType, which mypy would take for a method
    result: int
    fixed: tuple[tuple[int, bool | None], ...]  # the arguments that are not nodes, by position
    calls_rows: bool

    def __call__(self, node: Node, out_grad: Node, dtype: DType) -> list[Node | None]:
        if self.calls_rows:
            raise Untraceable(f"it calls {self.helper.__name__}, a row op with a written gradient")
        inputs: list[Argument] = list(node.args[1:])
        for position, value in self.fixed:
            inputs.insert(position, value)
        gradient, positions = _gradient(self.helper)
        if isinstance(gradient, str):
            raise Untraceable(f"in the gradient of {self.helper.__name__}, {gradient}")
        outputs = trace(self.helper, inputs, dtype, along_rows=True)
        given = [out_grad if i == self.result else out_grad.like(0) for i in range(len(outputs))]
        known = [*inputs, *outputs, *given]
        found = trace(gradient, [known[at] for at in positions], dtype)
        if len(found) != len(inputs):
            raise Untraceable(f"the gradient of {self.helper.__name__} returns {len(found)} values")
        return [one for one, given in zip(found, inputs, strict=True) if isinstance(given, Node)]


def _gradient(helper: FunctionType) -> Gradient:
    return gradient_of(helper) or Gradient(*python_code.GRADIENTS[helper])


class _Tracer:
    def __init__(self, dtype: DType, along_rows: bool) -> None:
        self.along_rows, self.row_calls = along_rows, RowCalls()
        self.reduced: Operands = {}  # on the path that is being followed
        self.dtype, self.failure, self.opcodes = dtype, FALSE, set[str]()
        self._copies: dict[FunctionType, FunctionType] = {}
        self._path: dict[Node, bool] = {}
        self._steps = self._forks = 0
        self._is_ours = False  # whether the function that is running is from `python_code`

    def call(self, function: Any, /, *args: Value, **named: Value) -> Value:
        """An operator, or a function of a library."""
        self._step()
        if function in _ROW_FUNCTIONS:
            return Symbol(self, self._row_call(function, *args, **named))
        if function is python_code.pick:
            return args[2 if not (node_of(args[0]).is_float or node_of(args[1]).is_float) else 3]
        if function is float and isinstance(args[0], str):
            return self.symbolic(float(args[0]))
        if function is math.log and len(args) == 2:
            return self.run(python_code.log_to_base, *args)
        operation = OPERATIONS.get(function) or (self._is_ours and MACHINE_OPERATIONS.get(function))
        if operation:
            return Symbol(self, operation(self.dtype, *map(node_of, args), **named))
        ours = python_code.FUNCTIONS[function]
        return (self.run if captures.is_helper(ours) else self.call)(ours, *args, **named)

    def _row_call(self, function: Any, /, *args: Value, **named: Value) -> Node:
        if not self.along_rows:
            problem = f"row.{function.__name__} needs a row; define the op with @minphi.rowwise"
            raise FormulaError(problem, place_of(formula_frames()))
        given = inspect.signature(function).bind(*args, **named).args
        if not given:
            return INDEX if function is row.index else LENGTH
        x = node_of(given[0])
        if function is not row.mean:
            return self.row_calls.add(f"row_{function.__name__}", term(self.dtype, x), self.reduced)
        total = self.row_calls.add("row_sum", cast(x, self.dtype), self.reduced)
        return total / cast(LENGTH, self.dtype)

    def decide(self, value: Node) -> bool:
        self._step()
        condition = truth(self.dtype, value)
        if condition.op == "constant":
            return bool(condition.detail)
        if condition not in self._path:
            self._forks += 1
            if self._forks >= MOST_PATHS:
                raise Untraceable(f"it has more than {MOST_PATHS:,} paths")
        return self._path.setdefault(condition, True)

    def fail_if(self, condition: Node) -> None:
        self.failure |= condition

    def run(self, function: Any, /, *args: Value, **named: Value) -> Value:
        """A Python function, on all of its paths."""
        copy = self._copies.get(function) or self._copy(function)
        if _holds_iterator((*args, *named.values())):  # which the first path would use up
            raise Untraceable(f"it passes an iterator to {function.__name__}")

        def follow(decided: dict[Node, bool]) -> Value:
            path = self._path = dict(decided)
            self.failure, self.reduced = FALSE, dict(earlier)
            with self._counting_lines(function.__code__):
                result = copy(*args, **named), Symbol(self, self.failure)
            for condition in list(path)[len(decided) :][::-1]:
                del path[condition]
                reduced = self.reduced
                result = self._merged(condition, result, follow(path | {condition: False}))
                self.reduced = joined(
                    condition, reduced, self.reduced, partial(self._either, condition)
                )
            return result

        outer, earlier = (self._path, self._forks, self._is_ours, self.failure), self.reduced
        self._forks, self._is_ours = 0, python_code.owns(function.__code__)
        result, failure = follow({})
        self._path, self._forks, self._is_ours, self.failure = outer
        self.fail_if(failure.node)
        if gradient_of(function) or function in python_code.GRADIENTS:
            given = _positional(copy, args, named)
            return self._with_gradient(function, result, given, self.reduced != earlier)
        return result

    def _merged(self, condition: Node, chosen: Value, otherwise: Value) -> Value:
        pairs = [
            alike(self.dtype, *map(node_of, pair), level=condition.level)
            for pair in _paired(chosen, otherwise)
        ]
        nodes = merge(condition, [a for a, _ in pairs], [b for _, b in pairs])
        self._step(cost(nodes) // 8)
        return _rebuilt(chosen, otherwise, (Symbol(self, node) for node in nodes))

    def _either(self, condition: Node, a: Node, b: Node) -> Node:
        return term(self.dtype, self._merged(condition, Symbol(self, a), Symbol(self, b)).node)

    def _with_gradient(
        self, helper: FunctionType, result: Value, args: Sequence[Value], calls_rows: bool
    ) -> Value:
        fixed = tuple((i, a) for i, a in enumerate(args) if a is None or type(a) is bool)
        inputs = [node_of(a) for i, a in enumerate(args) if i not in dict(fixed)]
        parts = list(result) if isinstance(result, tuple) else [result]
        for i, part in enumerate(parts):
            if len(args) + len(parts) + i in _gradient(helper).positions:
                # A step function may return a bool, through which no gradient would pass.
                (node,), rule = (
                    reals(self.dtype, node_of(part)),
                    CustomGradient(helper, i, fixed, calls_rows),
                )
                parts[i] = Symbol(self, make("custom", node.dtype, node, *inputs, detail=rule))
        return tuple(parts) if isinstance(result, tuple) else parts[0]

    def symbolic(self, value: Any, name: str = "") -> Value:
        """What the formula is to see in the place of a value that it names."""
        if isinstance(value, Unusable):
            return Refused(value)
        if isinstance(value, int | float | np.integer | np.floating | np.bool_):
            return Symbol(self, node_of(value))
        if isinstance(value, np.ndarray) and value.ndim:
            return Array.of(self, value)
        if isinstance(value, tuple | frozenset) and not any(type(one) is str for one in value):
            is_mixed = all(isinstance(one, int | float | np.number) for one in value)
            is_mixed &= any(isinstance(one, float | np.floating) for one in value)
            items = [self.symbolic(float(one) if is_mixed else one, name) for one in value]
            return getattr(value, "_make", Constants)(items)
        if isinstance(value, tuple) and not all(type(one) is str for one in value):
            return map_tuple(value, self.symbolic)
        if isinstance(value, CodeType):
            return value.replace(co_consts=tuple(map(self.symbolic, value.co_consts)))
        if not (callable(value) or isinstance(value, np.ndarray | np.generic | complex)):
            return value
        if callable(value):
            is_known = any(
                value in one for one in (OPERATIONS, python_code.FUNCTIONS, _ROW_FUNCTIONS)
            )
            if is_known or value is python_code.pick:
                return partial(self.call, value)
            if captures.is_helper(value):
                return partial(self.run, value)
            if value is range:
                return partial(Range, self)
            if value in (len, enumerate, zip, sum):
                return value
        return Refused(f"{name or value} is not among what can be traced")

    def _copy(self, function: FunctionType) -> FunctionType:
        opcodes = checked_opcodes(function.__code__)
        self.opcodes |= set() if python_code.owns(function.__code__) else opcodes
        try:
            copy = self._copies[function] = captures.with_captures(function, self.symbolic)
        except FormulaError as error:
            raise Untraceable(str(error)) from None
        copy.__code__ = self.symbolic(function.__code__)
        return copy

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > MOST_STEPS:
            raise Untraceable(f"tracing it takes more than {MOST_STEPS:,} steps")

    @contextmanager
    def _counting_lines(self, code: CodeType) -> Iterator[None]:
        """A loop need not touch a symbol, and must still be stopped."""

        def count(frame: FrameType, event: str, _: object) -> Any:
            if frame.f_globals.get("__name__") == "formula":
                self._step(event == "line")
                return count
            return None

        if not any("BACKWARD" in name for name in checked_opcodes(code)):
            yield
            return
        previous = sys.gettrace()
        sys.settrace(count)
        try:
            yield
        finally:
            sys.settrace(previous)


def _holds_iterator(value: Value) -> bool:
    return isinstance(value, Iterator) or (
        isinstance(value, tuple) and any(map(_holds_iterator, value))
    )


def _positional(function: FunctionType, args: Sequence[Value], named: dict[str, Value]) -> Value:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    return [*args, *[(defaults | named)[name] for name in names[len(args) :]]]


def _paired(a: Value, b: Value) -> Iterator[tuple[Value, Value]]:
    """The numbers in which two paths' results differ."""
    if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
        for pair in zip(a, b, strict=True):
            yield from _paired(*pair)
    elif a is not b:
        yield a, b


def _rebuilt(a: Value, b: Value, merged: Iterator[Symbol]) -> Value:
    if isinstance(a, tuple):
        items = [_rebuilt(*pair, merged) for pair in zip(a, b, strict=True)]
        return getattr(a, "_make", tuple)(items)
    return a if a is b else next(merged)
