"""The one hook by which gradients and static programs see the ops that a function calls."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from minphi.core.attributes import Attributes
from minphi.core.meta import TensorMeta
from minphi.core.op import Array, Arrays, Op
from minphi.core.regions import Region, clock
from minphi.core.trees import leaves
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.call import check_operands, dispatch
from minphi.dispatch.host_arrays import is_addressable
from minphi.dispatch.inplace import check_targets
from minphi.dispatch.libraries import plain_operand

CATCHING: ContextVar["Trace | None"] = ContextVar("minphi_trace", default=None)
# The trace that takes every op of this thread or task, traced operands or not.
catching_trace = CATCHING.get


class Trace(ABC):
    """Of several, the newest handles a call, and hands the values inside it to the others."""

    def __init__(self, name: str) -> None:
        self.name, self.level, self.is_open = name, next(clock), True

    @abstractmethod
    def apply(self, call: Call) -> Array: ...

    @abstractmethod
    def convert(self, operand: Array, target: TensorMeta) -> Array: ...

    def note_read(self, region: Region) -> None:  # noqa: B027
        """Told, while it catches every op, that Python is reading an untraced tensor's values."""

    def check_results(self, results: object) -> None:
        """A traced tensor inside an unknown kind of object would go unseen."""
        for leaf in leaves(results):
            is_plain = isinstance(leaf, np.generic | int | float | str | list | None)
            if not is_plain and not hasattr(leaf, "__dlpack__"):
                raise TypeError(
                    f"{self.name}: the function returned a {type(leaf).__name__}; "
                    "return arrays, alone or in tuples, lists and dicts"
                )

    @contextmanager
    def catching_every_op(self) -> Iterator[None]:
        token = CATCHING.set(self)
        try:
            yield
        finally:
            CATCHING.reset(token)


class Tracer:
    """A value that belongs to a trace."""

    __slots__ = ()
    _trace: Trace


def trace_for(operands: Iterable[object]) -> Trace | None:
    traces = [operand._trace for operand in operands if isinstance(operand, Tracer)]
    for trace in traces:
        if not trace.is_open:
            raise TypeError(
                f"{trace.name}: a traced tensor was kept after its function returned; "
                "return it from the function instead"
            )
    if (catcher := catching_trace()) and catcher.is_open:
        traces.append(catcher)
    return max(traces, key=lambda trace: trace.level, default=None)


def apply_checked(op: Op, operands: Arrays, attributes: Attributes, options: Options) -> Array:
    """A traced operand finds its trace through `dispatch`, as any library's array does."""
    if catching_trace() and trace_for(()):
        return apply_traced(Call(op, operands, attributes, options))
    return dispatch(op, operands, attributes, options)


def apply_traced(call: Call) -> Array:
    trace, written = trace_for(call.operands), [target.position for target in call.targets]
    assert trace
    check_operands(call)
    for position, (operand, where) in enumerate(zip(call.operands, call.labels, strict=True)):
        is_live = catching_trace() or position in written
        if is_live and isinstance(operand, np.ndarray) and not is_addressable(operand):
            raise TypeError(
                f"{where} is byte-swapped or a packed record's field, which "
                f"{trace.name} could only copy; pass an ordinary array"
            )
    call = call._replace(operands=tuple(map(plain_operand, call.operands, call.labels)))
    check_targets(call)
    return trace.apply(call)
