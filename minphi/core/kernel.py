"""A registered kernel, and the two forms that its code can take.

A plain kernel is a function of (context, arguments..., outputs...). A `PlannedKernel` does its
thinking once for each signature and returns a function of the addresses alone.
"""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from minphi.core.backend import Backend
from minphi.core.dtypes import DType
from minphi.core.keys import KernelKey
from minphi.core.meta import TensorMeta
from minphi.core.opdef import OpDef


@dataclass(slots=True)
class Launch:
    """A kernel, ready to run for one signature.

    `run` takes an address or a number for each input, then an address for each output. An absent
    or `no_need_buffer` input, and an unwanted output, are None.
    """

    run: Callable[..., None]
    # From `run`'s arguments to a function of nothing, for a kernel that can pack them in advance.
    prepack: Callable[..., Callable[[], None]] | None = None

    def fixed(self, *addresses: object) -> Callable[[], None]:
        return self.prepack(*addresses) if self.prepack else partial(self.run, *addresses)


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
    function: PlannedKernel | Callable[..., Any] | None = field(default=None, repr=False)
    capturable: bool = False  # of a plain kernel; a planned one always is
    # From an earlier definition of its op or another process, so a new kernel replaces it unasked.
    inherited: bool = False

    def load(self) -> PlannedKernel | Callable[..., Any]:
        """The kernel's code, imported on first use."""
        if self.function is not None:
            return self.function
        try:
            code: PlannedKernel | Callable[..., Any] = pkgutil.resolve_name(self.source)
        except (ImportError, AttributeError) as error:
            raise ImportError(
                f"{self.op}: cannot import the kernel {self.source!r} for {self.key}: {error}; "
                "correct the spec's `impl`, or put its module on the Python path"
            ) from error
        return code

    @property
    def is_planned(self) -> bool:
        return isinstance(self.load(), PlannedKernel)

    @property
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


def check_plain_kernel(op: OpDef, function: Any) -> None:
    names = ("ctx", *op.kernel_arguments, *op.outputs)
    remedy = f"give it the parameters ({', '.join(names)})"
    if not callable(function):
        raise TypeError(f"{op.name}: {function!r} is not a function; write one and {remedy}")
    if hasattr(function, "forall"):
        raise TypeError(
            f"{op.name}: {source_line(function)} is a cuda.jit kernel, which has no grid; register "
            f"a function ({', '.join(names)}) that launches it as kernel[grid, block, ctx.stream]"
        )
    signature = inspect.signature(getattr(function, "py_func", function))  # behind Numba's jit
    try:
        given = signature.bind(*names).arguments
    except TypeError:
        given = None
    # Parameters may have any names, but one of the spec's in another's place is surely a slip.
    if given is None or any(name in names and name != meant for name, meant in given.items()):
        raise TypeError(f"{op.name}: {source_line(function)} takes {signature}; {remedy}")
