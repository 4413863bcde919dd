"""A registered kernel, and the two forms that its code can take.

A plain kernel is a function of (context, arguments..., outputs...). A `PlannedKernel` does its
thinking once for each signature and returns a function of the addresses alone.
"""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from minphi.core.backend import Backend
from minphi.core.dtypes import DType
from minphi.core.keys import KernelKey
from minphi.core.meta import TensorMeta

# As codegen emits it: op, backend, layout, dtypes, import path, and its name if it has one.
KernelRow: TypeAlias = tuple[str, str, str, Iterable[str], str, *tuple[str, ...]]


@dataclass(slots=True)
class Launch:
    """A kernel, ready to run for one signature.

    `run` takes an address or a number for each input, then an address for each output. An absent
    or `no_need_buffer` input, and an unwanted output, are None.
    """

    run: Callable[..., None]


@dataclass(frozen=True)
class Signature:
    """All that a planned kernel may depend on. Inputs and outputs are in the spec's order."""

    backend: Backend
    dtype: DType
    inputs: dict[str, TensorMeta | None]
    attributes: dict[str, Any]
    outputs: tuple[TensorMeta | None, ...]


class PlannedKernel(ABC):
    # True if it converts dtypes as it loads and stores, takes numbers by value, and lets an
    # output be the very tensor that an input is.
    elementwise = False

    @abstractmethod
    def plan(self, signature: Signature) -> Launch: ...

    def fingerprint(self) -> str:
        """Equal for two users' kernels that compute the same, in any process."""
        return ""


@dataclass(frozen=True)
class KernelRecord:
    """One row of the registry."""

    op: str
    backend: str
    layout: str
    dtype: str
    source: str


@dataclass(frozen=True, eq=False)
class Kernel:
    op: str
    key: KernelKey
    source: str  # an import path, or the file and line of `function`
    function: PlannedKernel | Callable[..., object] | None = field(default=None, repr=False)
    capturable: bool = False  # of a plain kernel; a planned one always is
    # It outlived a reload or came from another process, so a new kernel replaces it unasked.
    replaceable: bool = False
    name: str = ""  # of one that stands beside its key's others

    def load(self) -> PlannedKernel | Callable[..., object]:
        """The kernel's code, imported on first use."""
        return self._imported if self.function is None else self.function

    @cached_property
    def _imported(self) -> PlannedKernel | Callable[..., object]:
        try:
            code: PlannedKernel | Callable[..., object] = pkgutil.resolve_name(self.source)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"{self.op}: cannot import the kernel {self.source!r} for {self.key}: {error}; "
                "correct the spec's `impl`, or put its module on the Python path"
            ) from error
        return code

    @cached_property
    def is_planned(self) -> bool:
        return isinstance(self.load(), PlannedKernel)

    @cached_property
    def is_elementwise(self) -> bool:
        code = self.load()
        return isinstance(code, PlannedKernel) and code.elementwise

    @property
    def record(self) -> KernelRecord:
        key = self.key
        return KernelRecord(self.op, key.backend, key.layout.value, key.dtype, self.source)


def source_line(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "py_func", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno} ({code.co_name})" if code else repr(function)


def kernels_of(rows: Iterable[KernelRow]) -> list[Kernel]:
    return [
        Kernel(op, KernelKey(backend, layout, dtype), path, name="".join(name))
        for op, backend, layout, dtypes, path, *name in rows
        for dtype in dtypes
    ]


def newest(kernels: Iterable[Kernel]) -> dict[tuple[str, str, str], Kernel]:
    return {kernel.key.slot: kernel for kernel in kernels}


def stacked(older: Iterable[Kernel], added: Sequence[Kernel], override: bool) -> tuple[Kernel, ...]:
    slots = newest(added)
    older = tuple(k for k in older if not (k.replaceable and k.key.slot in slots))
    taken = newest(older)
    for kernel in added:
        if (holder := taken.get(kernel.key.slot)) and not override:
            raise ValueError(
                f"{kernel.op}: cannot register {kernel.source} for {kernel.key}, because "
                f"{holder.source} holds {holder.key}; pass override=True to replace it"
            )
    return *older, *added
