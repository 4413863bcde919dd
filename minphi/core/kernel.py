"""A registered kernel, and the two forms that its code can take.

A plain kernel is a function of (context, arguments..., outputs...). A `PlannedKernel` does its
thinking once for each signature and returns a function of the addresses alone.
"""

import inspect
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from minphi.core.attributes import Attributes
from minphi.core.backend import Backend
from minphi.core.conditions import Condition
from minphi.core.dtypes import DType
from minphi.core.keys import KernelKey
from minphi.core.meta import TensorMeta
from minphi.core.text import printable

# As codegen emits it: op, backend, layout, dtypes, import path, and its name if it has one.
KernelRow: TypeAlias = tuple[str, str, str, Iterable[str], str, *tuple[str, ...]]


@dataclass(slots=True)
class Launch:
    """A kernel, ready to run for one signature.

    `run` takes an address or a number for each input, then an address for each output. An absent
    or unread input, and an unwanted output, are None.
    """

    run: Callable[..., None]
    # From a call's attributes, the numbers that `run` takes before all those.
    numbers: Callable[[Attributes], Attributes] | None = None


# It takes what `Launch.run` does, but each argument is one value for all items, or one for each.
ListLaunch: TypeAlias = Callable[[Sequence[object]], None]


class ListItem(NamedTuple):
    """One signature's part in a launch that serves a whole list."""

    bind: Callable[[Sequence["ListItem"]], ListLaunch]  # equal for items that can share a launch
    words: tuple[int, ...]  # what the kernel must know of the item, besides its addresses
    table: bytes = b""
    numbers: Callable[[Attributes], Attributes] | None = None  # as a `Launch` has them


@dataclass(frozen=True)
class Signature:
    """All that a planned kernel may depend on. Inputs and outputs are in the spec's order."""

    backend: Backend
    dtype: DType
    inputs: dict[str, TensorMeta | None]
    attributes: dict[str, Any]  # with NaN for a float, since each call may give another
    outputs: tuple[TensorMeta | None, ...]
    integers: frozenset[str] = frozenset()  # the inputs that keep their kind inside a formula


class Usage(NamedTuple):
    reads: frozenset[str]  # the inputs whose values a kernel needs
    gives: tuple[bool, ...]  # false for a gradient that is None
    shared: tuple[bool, ...] = ()  # of a row formula: whether each result is one value a row
    has_extreme: bool = False  # it takes a row's largest or smallest element


class Wiring(NamedTuple):
    """What a backward op calls each thing of its forward op's. None if it does not take it."""

    name: str
    forward: str
    arguments: Mapping[str, str | None]
    outputs: tuple[str | None, ...]
    out_grads: tuple[str | None, ...]
    gradients: tuple[str, ...]  # the forward op's input behind each of its own outputs
    unread: frozenset[str] = frozenset()  # its own inputs that come without values
    optional: frozenset[str] = frozenset()  # of the forward op's


class PlannedKernel(ABC):
    # True if it converts dtypes as it loads and stores, takes numbers by value, and lets an
    # output be the very tensor that an input is.
    elementwise = False
    keeps_kinds = False  # it takes bool and integer tensors as they are, with or without floats
    is_users = is_derived = False
    source: Callable[..., object] | None = None  # the Python formula that it runs
    # The conditions of one that its spec names. See `register_kernel`.
    when: Callable[..., object] | None = None
    default_when: Callable[..., object] | None = None

    @abstractmethod
    def plan(self, signature: Signature) -> Launch: ...

    def plan_item(self, signature: Signature, varying: Collection[str]) -> ListItem | None:
        """None if it is to run by itself. `varying` are the arguments that differ among items."""
        return None

    def fingerprint(self) -> str:
        """Equal for two users' kernels that compute the same, in any process."""
        return ""

    def keep_values(self) -> None:  # noqa: B027
        """Fixes whatever it captures, as a first call would."""

    def derivative(self, wiring: Wiring) -> "PlannedKernel | None":
        return None

    def usage(self, signature: Signature) -> Usage | None:
        """Where it knows better than its spec. It needs no backend, and no output's shape."""
        return None

    def listing(self, signature: Signature, kind: str) -> str | None:
        """Its "formula", "ptx" or "asm" as text. It needs no backend."""
        return None


@dataclass(frozen=True)
class KernelRecord:
    """One row of the registry."""

    op: str
    backend: str
    layout: str
    dtype: str
    source: str
    name: str = ""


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
    when: Condition | None = None
    default_when: Condition | None = None
    yields: bool = False  # a user's kernel takes its key with no `override`

    @property
    def is_ours(self) -> bool:
        """Whether it runs on minphi's engines."""
        if self.function is None:
            return self.source.startswith("minphi.kernels.")
        return isinstance(self.function, PlannedKernel)

    @property
    def is_derived(self) -> bool:
        return isinstance(self.function, PlannedKernel) and self.function.is_derived

    @property
    def is_users_formula(self) -> bool:
        return isinstance(self.function, PlannedKernel) and not self.is_derived

    @property
    def holds_key(self) -> bool:
        """Whether a plain kernel needs `override` to take its key."""
        return not self.name or self.function is None

    @cached_property
    def label(self) -> str:
        """The name by which it is listed, preferred and tuned."""
        if self.name:
            return self.name
        if self.function is None:
            return "built-in" if self.is_ours else self.source.partition(":")[2]
        if self.is_ours:
            return "derived" if self.is_derived else "formula"
        return function_name(self.function)

    @property
    def title(self) -> str:
        return f"{self.key} {printable(self.name)}".rstrip()

    @cached_property
    def conditions(self) -> tuple[Condition | None, Condition | None]:
        """`when` and `default_when`. One that a spec names is imported to find them."""
        if self.function or not self.name or not isinstance(code := self.load(), PlannedKernel):
            return self.when, self.default_when
        when, default_when = (f and Condition(f) for f in (code.when, code.default_when))
        return when, default_when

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
        return KernelRecord(
            self.op, key.backend, key.layout.value, key.dtype, self.source, self.label
        )


def source_line(function: Any) -> str:
    code = getattr(inspect.unwrap(getattr(function, "py_func", function)), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno} ({code.co_name})" if code else repr(function)


def function_name(function: object) -> str:
    inner = getattr(function, "func", function)  # behind a partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def kernels_of(rows: Iterable[KernelRow]) -> list[Kernel]:
    return [
        Kernel(op, KernelKey(backend, layout, dtype), path, name="".join(name))
        for op, backend, layout, dtypes, path, *name in rows
        for dtype in dtypes
    ]


def live(kernels: Sequence[Kernel]) -> list[Kernel]:
    """All but those that are overridden, in the order in which their keys were first taken."""
    slots: dict[object, list[Kernel]] = {}
    for kernel in kernels:
        kept = [k for k in slots.get(kernel.key.slot, ()) if kernel.name or not k.holds_key]
        slots[kernel.key.slot] = [*kept, kernel]
    return [kernel for alike in slots.values() for kernel in alike]


def by_key(kernels: Sequence[Kernel]) -> dict[KernelKey, Kernel]:
    """For each key: its plain kernel, or else its oldest named one."""
    slots: dict[object, Kernel] = {}
    for kernel in kernels:
        if not kernel.name or kernel.key.slot not in slots:
            slots[kernel.key.slot] = kernel
    return {kernel.key: kernel for kernel in slots.values()}


def stacked(older: Iterable[Kernel], added: Sequence[Kernel], override: bool) -> tuple[Kernel, ...]:
    """A named kernel takes the place of the user's earlier one of its name."""
    claims = {(kernel.key.slot, kernel.name) for kernel in added}
    older = [
        k
        for k in older
        if (k.key.slot, k.name) not in claims or (k.holds_key and not k.replaceable)
    ]
    taking = {kernel.key.slot: kernel for kernel in added if kernel.holds_key and not override}
    for holder in reversed(older):
        if holder.holds_key and not holder.yields and (kernel := taking.get(holder.key.slot)):
            raise ValueError(
                f"{kernel.op}: cannot register {kernel.source} for {kernel.key}, because "
                f"{holder.source} holds {holder.key}; pass override=True to replace it, or give "
                "it a name to stand beside it"
            )
    # A key's first plain kernel goes beneath the conditional ones, or they would never run.
    above = [kernel for kernel in older if kernel.key.slot in taking and not kernel.yields]
    return *[kernel for kernel in older if kernel not in above], *added, *above
