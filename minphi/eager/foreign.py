"""Other libraries' arrays: whose they are, and which library a call's results belong to."""

import pkgutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from minphi.core.backend import Memory
from minphi.core.meta import HOST, TensorMeta
from minphi.eager import producers
from minphi.eager.producers import Loan
from minphi.eager.tensor import Tensor
from minphi.eager.tracing import Arguments

# A library's array class -> its adapter, which is imported when the first such array appears.
_ADAPTERS = {
    ("torch", "Tensor"): "minphi.eager.adapters.torch:adapter",
    ("cupy", "ndarray"): "minphi.eager.adapters.cupy:adapter",
    ("dask", "Array"): "minphi.eager.adapters.dask:adapter",
}
_NATIVE = (Tensor, np.ndarray, np.generic, int, float, list, tuple, type(None))
# For an exact type, a quicker way through `apply`, with its arguments. Adapters add to it.
SHORTCUTS: dict[type, Callable[..., Any]] = {}


class Adapter(ABC):
    """A library whose own arrays an op returns."""

    @abstractmethod
    def apply(self, call: Arguments) -> Any:
        """Runs a call whose results are this library's."""

    @abstractmethod
    def describe(self, array: Any, where: str) -> TensorMeta: ...

    @abstractmethod
    def borrow(self, array: Any, where: str) -> Loan: ...

    @abstractmethod
    def is_on_host(self, array: Any) -> bool: ...

    def records_ops(self, array: Any) -> bool:
        """Whether the library must see each op on the array, as autograd or a task graph does."""
        return False

    def note_written(self, array: Any) -> None:  # noqa: B027
        """Told that a kernel wrote to the array."""

    def version(self, array: Any) -> int:
        """A count of the writes to the array, if the library keeps one."""
        return 0

    def placement(self, array: Any) -> object:
        """What changes when the array is given other memory."""
        return None

    # The rest is for libraries whose arrays lie in memory.

    def wrap(self, tensor: Tensor) -> Any:
        """An array that shares the tensor's memory."""
        raise NotImplementedError

    def stream(self, device: str) -> int:
        """The handle of the library's current stream."""
        raise NotImplementedError

    def allocate(self, device: str, nbytes: int) -> Memory:
        raise NotImplementedError


class Lender:
    """The array that a Tensor is a view of."""

    def __init__(self, adapter: Adapter, array: Any) -> None:
        self.adapter, self.array, self._placement = adapter, array, adapter.placement(array)

    def has_moved(self) -> bool:
        return self.adapter.placement(self.array) != self._placement


def lender_of(operand: Any) -> Lender | None:
    return getattr(operand, "_lender", None)


def tell_lender(lender: Lender | None) -> None:
    """That a kernel has written to its array."""
    if lender:
        lender.adapter.note_written(lender.array)


def adapter_of(value: Any) -> Adapter | None:
    kind: Any = type(value)
    return _adapter_for(kind)


@lru_cache(maxsize=256)
def _adapter_for(kind: type) -> Adapter | None:
    for base in kind.__mro__:
        if path := _ADAPTERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            adapter: Adapter = pkgutil.resolve_name(path)
            return adapter
    return None


def is_foreign(value: Any) -> bool:
    if isinstance(value, _NATIVE):
        return False
    return bool(adapter_of(value)) or producers.is_producer(value)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller, which must then stay out of our internals."""
    try:
        return sys.modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):  # torch is absent, or another thread is still importing it
        return False


def records_ops(value: Any) -> bool:
    adapter = adapter_of(value)
    return adapter is not None and adapter.records_ops(value)


def borrow(array: Any, where: str) -> Loan:
    adapter = adapter_of(array)
    if adapter is None:
        return producers.borrow(array, where)
    loan = adapter.borrow(array, where)
    if not adapter.records_ops(array):  # or else this is a computed copy
        loan.tensor._lender = Lender(adapter, array)
    return loan


def deciding_adapter(operands: Iterable[Any]) -> Adapter | None:
    """That of the first operand on the result's device, NumPy aside. None means Tensors."""
    arrays = [value for value in operands if isinstance(value, Tensor) or is_foreign(value)]
    if len(set(map(adapter_of, arrays))) > 1:
        arrays.sort(key=is_on_host)
    return adapter_of(arrays[0])


def is_on_host(array: Any) -> bool:
    if isinstance(array, Tensor):
        return array.device == HOST
    adapter = adapter_of(array)
    return adapter.is_on_host(array) if adapter else producers.is_on_host(array)
