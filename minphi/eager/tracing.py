"""The one hook by which gradients and static programs see the ops that a function calls."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

import numpy as np

from minphi.core.dtypes import FLOAT64, INT64
from minphi.core.meta import HOST, TensorMeta, number_meta
from minphi.core.opdef import OpDef
from minphi.dispatch.transforms import cached_converter
from minphi.eager.arrays import host_meta
from minphi.eager.tensor import Tensor
from minphi.eager.trees import leaves

NUMBERS = {float: number_meta(FLOAT64), int: number_meta(INT64)}
# Traces that take every op of their thread, traced operands or not. Eager calls test only this.
CATCHING: list["Trace"] = []
_catching: ContextVar["Trace | None"] = ContextVar("minphi_trace", default=None)
_RESULT_TYPES = (Tensor, np.ndarray, np.generic, int, float, str, list, type(None))
clock = itertools.count()  # orders traces, and whatever is made during them


class Arguments(NamedTuple):
    """One call of an op."""

    op: OpDef
    operands: tuple[Any, ...]
    attributes: tuple[Any, ...]
    wanted: Any
    inplace: bool

    @property
    def target(self) -> Any:
        """The operand that an in-place call writes."""
        return self.operands[self.op.inputs.index(self.op.inplace)] if self.inplace else None


class Trace(ABC):
    """Of several, the newest handles a call, and hands the values inside it to the others."""

    def __init__(self, name: str) -> None:
        self.name, self.level, self.is_open = name, next(clock), True

    @abstractmethod
    def apply(self, call: Arguments) -> Any: ...

    @abstractmethod
    def convert(self, operand: Any, target: TensorMeta) -> Any: ...

    def note_read(self, tensor: Tensor) -> None:  # noqa: B027
        """Told, while it catches every op, that Python is reading an untraced tensor's values."""

    def check_results(self, results: Any) -> None:
        """A traced tensor inside an unknown kind of object would go unseen."""
        for leaf in leaves(results):
            if not isinstance(leaf, _RESULT_TYPES) and not hasattr(leaf, "__dlpack__"):
                raise TypeError(
                    f"{self.name}: the function returned a {type(leaf).__name__}; "
                    "return arrays, alone or in tuples, lists and dicts"
                )

    @contextmanager
    def catching_every_op(self) -> Iterator[None]:
        token = _catching.set(self)
        CATCHING.append(self)
        try:
            yield
        finally:
            CATCHING.remove(self)
            _catching.reset(token)


def _keeping_numbers(name: str) -> Callable[..., Tensor]:
    """Arithmetic among Python numbers gives a number, which yields in promotion."""

    def method(self: "Traced", other: Any) -> Any:
        is_number = type(other) in NUMBERS or (isinstance(other, Traced) and other._meta.is_number)
        if self._meta.is_number:  # which cannot be changed in place
            result = getattr(Tensor, name.replace("__i", "__"))(self, other)
            return convert(result, NUMBERS[float]) if is_number else result
        return getattr(Tensor, name)(self, other)

    return method


class Traced(Tensor):
    """What a traced function gets in an array's place."""

    __slots__ = ("_trace",)
    _trace: Trace
    _why_hidden: str

    def _refuse(self, what: str) -> NoReturn:
        raise TypeError(
            f"{self._trace.name}: {what} needs the values of a traced {self._meta} tensor, "
            f"{self._why_hidden}"
        )

    def numpy(self) -> NoReturn:
        self._refuse("NumPy, or a comparison,")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        self._refuse("NumPy")

    def __dlpack__(self, **_: Any) -> NoReturn:
        self._refuse("DLPack")

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        if self.device == HOST:
            raise AttributeError("a Tensor on cpu has no __cuda_array_interface__")
        self._refuse("the CUDA array interface")

    def _item(self, kind: str) -> Any:
        self._refuse("a branch" if kind == "bool" else f"{kind}()")

    def __abs__(self) -> Any:
        result = super().__abs__()
        return convert(result, NUMBERS[float]) if self._meta.is_number else result

    def _with_kind_of(self, model: Any) -> Any:
        """This value, to be returned as the kind of array that `model` is."""
        return self

    def __repr__(self) -> str:
        return f"Traced({self._meta}, device={self.device!r})"


for _verb in ("add", "sub", "mul", "truediv", "pow"):
    for _name in (f"__{_verb}__", f"__r{_verb}__", f"__i{_verb}__"):
        if hasattr(Tensor, _name):
            setattr(Traced, _name, _keeping_numbers(_name))


def trace_for(operands: Iterable[Any]) -> Trace | None:
    traces = [operand._trace for operand in operands if isinstance(operand, Traced)]
    for trace in traces:
        if not trace.is_open:
            raise TypeError(
                f"{trace.name}: a traced tensor was kept after its function returned; "
                "return it from the function instead"
            )
    if (catcher := _catching.get()) and catcher.is_open:
        traces.append(catcher)
    return max(traces, key=lambda trace: trace.level, default=None)


def meta_of(operand: Any, where: str = "") -> TensorMeta:
    """Of a Tensor, a NumPy array or a number."""
    if isinstance(operand, Tensor):
        return operand._meta
    return NUMBERS.get(type(operand)) or host_meta(operand, where)


def buffer_of(operand: Any) -> Any:
    """Of an untraced Tensor. A NumPy array or a number is its own."""
    return operand._buffer if isinstance(operand, Tensor) else operand


def check_function(name: str, f: Any) -> None:
    if not callable(f):
        raise TypeError(f"{name}: got {f!r:.60}; pass a function first")


def convert(operand: Any, target: TensorMeta) -> Any:
    """A new Tensor, or number, as `target` describes. A number fills every element."""
    if trace := trace_for([operand]):
        return trace.convert(operand, target)
    result = cached_converter(meta_of(operand), target)(buffer_of(operand))
    return result if target.is_number else Tensor(target, result)


def with_kind_of(result: Any, model: Any) -> Any:
    """A host result as a Tensor if `model` is one, and otherwise as a NumPy array."""
    if isinstance(result, Traced):
        return result._with_kind_of(model)
    if isinstance(model, Tensor):
        return Tensor(meta_of(result), result) if isinstance(result, np.ndarray) else result
    return buffer_of(result)


def _note_read(tensor: Tensor) -> None:
    if CATCHING and (trace := trace_for(())):
        trace.note_read(tensor)


Tensor._convert, Tensor._note_read = convert, _note_read
