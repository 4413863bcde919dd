"""A registered kernel, and the two forms that its code can take.

A plain kernel is a function of (context, arguments..., outputs...). A `PlannedKernel` does its
thinking once for each signature and returns a function of the buffers alone.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from minphi.core.backend import Backend
from minphi.core.dtypes import DType
from minphi.core.keys import KernelKey
from minphi.core.meta import TensorMeta

# Takes one buffer or number for each input, then one buffer for each output. An absent input and
# an unwanted output are None. A `no_need_buffer` input is left on whatever device it was on.
Launch: TypeAlias = Callable[..., None]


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
    function: Callable[..., Any] | None = field(default=None, repr=False)
    capturable: bool = True

    def load(self) -> PlannedKernel | Callable[..., Any]:
        """The kernel's code, imported on first use."""
        return self.function if self.function is not None else pkgutil.resolve_name(self.source)

    @property
    def is_elementwise(self) -> bool:
        code = self.load()
        return isinstance(code, PlannedKernel) and code.elementwise

    @property
    def record(self) -> KernelRecord:
        key = self.key
        return KernelRecord(self.op, key.backend, key.layout.value, key.dtype, self.source)
