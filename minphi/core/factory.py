"""The registry of ops and kernels."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from minphi.core.errors import UnknownOpError, suggest
from minphi.core.kernel import Kernel, PlannedKernel
from minphi.core.keys import GENERIC_LAYOUTS, KernelKey
from minphi.core.opdef import OpDef

_MOST_CACHED = 2048
T = TypeVar("T")
# As codegen emits it: op, backend, layout, dtypes, import path.
KernelRow: TypeAlias = tuple[str, str, str, Iterable[str], str]


class Origin(NamedTuple):
    """Where an op was defined. Only the same file or module may define it again."""

    file: str
    line: int = 0
    module: str | None = None

    def matches(self, other: "Origin") -> bool:
        return self.file == other.file or (self.module is not None and self.module == other.module)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


BUILT_IN = Origin("the built-in ops.yaml")


class Factory(Mapping[str, Mapping[KernelKey, Kernel]]):
    """Op name -> KernelKey -> kernel. Read it as a mapping; change it by `register_kernel`."""

    def __init__(self) -> None:
        self._ops: dict[str, OpDef] = {}
        self._origins: dict[str, Origin] = {}
        # Oldest first, overridden ones included. Replaced whole, so readers need no lock.
        self._history: dict[str, tuple[Kernel, ...]] = {}
        self._lock = threading.Lock()
        # For whatever is derived from the registry. Each change swaps in an empty dict, so a
        # thread that was planning meanwhile stores its stale result in the abandoned one.
        self.cache: dict[Any, Any] = {}

    def __getitem__(self, name: str) -> Mapping[KernelKey, Kernel]:
        if name not in self._ops:
            raise KeyError(f"unknown op {name!r}; {suggest(str(name), self._ops)}")
        return {kernel.key: kernel for kernel in _newest(self._history[name]).values()}

    def __iter__(self) -> Iterator[str]:
        return iter(tuple(self._ops))

    def __len__(self) -> int:
        return len(self._ops)

    def __repr__(self) -> str:
        return f"<KernelFactory: {len(self)} ops, {sum(map(len, self.values()))} kernels>"

    def op(self, name: str) -> OpDef:
        try:
            return self._ops[name]
        except KeyError:
            raise UnknownOpError(f"unknown op {name!r}; {suggest(str(name), self._ops)}") from None

    def history(self, name: str) -> tuple[Kernel, ...]:
        return self._history[name]

    def origin(self, name: str) -> Origin:
        """Each definition has an object of its own."""
        return self._origins[name]

    def check_still_defined(self, name: str, origin: Origin, since: str) -> None:
        """For work that was put off, which must not run a later op of the same name."""
        if name not in self._ops or self._origins[name] is not origin:
            raise RuntimeError(
                f"{name}: the op was redefined after {since}; "
                "make the call again, or give each definition its own name"
            )

    def define(
        self,
        ops: Mapping[OpDef, Origin],
        kernels: Iterable[Kernel],
        replacing: Iterable[Origin] = (),
    ) -> None:
        """Adds all of the ops and their kernels, or none. An op replaces one of the same origin.

        Any other op from a file in `replacing` goes, as does the gradient of an op that goes.
        """
        files = {origin.file for origin in replacing}
        with self._lock:
            defined = {op.name: op for op in ops}
            for op, origin in ops.items():
                self._check_name(op, origin)
            gone = {
                name for name in self._ops if name in defined or self._origins[name].file in files
            }
            while gradients := {n for n, op in self._ops.items() if op.forward in gone} - gone:
                gone |= gradients
            history = {name: () for name in defined} | _by_op(kernels)
            for name, op in defined.items():
                history[name] = _stacked(name, self._inherited(op), history[name], False)

            self._history |= history
            self._origins |= {op.name: origin for op, origin in ops.items()}
            self._ops = {n: op for n, op in self._ops.items() if n not in gone} | defined
            self.invalidate()

    def adopt(self, ops: Mapping[OpDef, Origin], kernels: Iterable[Kernel]) -> None:
        """Takes another process's ops, and its kernels in place of those taken before."""
        added = _by_op(kernels)
        with self._lock:
            for op, origin in ops.items():
                if self._origins.get(op.name) == BUILT_IN:
                    self._check_name(op, origin)
            for op, origin in ops.items():
                own = self._history[op.name] if self._ops.get(op.name) == op else ()
                own = tuple(kernel for kernel in own if not kernel.inherited)
                self._history[op.name], self._origins[op.name] = (
                    own + added.get(op.name, ()),
                    origin,
                )
            self._ops = self._ops | {op.name: op for op in ops}
            self.invalidate()

    def link_gradient(self, name: str, backward: str) -> None:
        with self._lock:
            self._ops = self._ops | {name: replace(self._ops[name], backward=(backward,))}

    def add(self, name: str, kernels: Iterable[Kernel], override: bool = False) -> None:
        """Registers all of the kernels or none."""
        with self._lock:
            self._history[name] = _stacked(name, self._history[name], tuple(kernels), override)
            self.invalidate()

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        ops, history, origins = self._ops, dict(self._history), dict(self._origins)
        try:
            yield
        except BaseException:
            with self._lock:
                self._ops, self._history, self._origins = ops, self._history | history, origins
                self.invalidate()
            raise

    def remove(self, is_unwanted: Callable[[Kernel], bool]) -> int:
        """Drops those kernels, and says how many there were."""
        with self._lock:
            removed = 0
            for name in self._ops:
                kernels = self._history[name]
                self._history[name] = tuple(k for k in kernels if not is_unwanted(k))
                removed += len(kernels) - len(self._history[name])
            self.invalidate()
            return removed

    def invalidate(self) -> None:
        self.cache = {}

    def _check_name(self, op: OpDef, origin: Origin) -> None:
        holders = [op.name, *([f"{op.name}_"] if op.inplace else [])]
        if (stem := self._ops.get(op.name.removesuffix("_"))) and stem.inplace:
            holders.append(stem.name)
        for holder in holders:
            if holder in self._ops and not origin.matches(self._origins[holder]):
                raise ValueError(
                    f"{origin}: {op.name}: the name is taken by {holder}, "
                    f"from {self._origins[holder]}; choose another"
                )

    def _inherited(self, op: OpDef) -> tuple[Kernel, ...]:
        """What `register_kernel` added outlives a reload of the spec that keeps the signature."""
        old = self._ops.get(op.name)
        kernels = self._history[op.name] if old else ()
        is_formula = any(isinstance(kernel.function, PlannedKernel) for kernel in kernels)
        if old is None or is_formula or _calling_convention(old) != _calling_convention(op):
            return ()
        return tuple(replace(kernel, inherited=True) for kernel in kernels if kernel.function)


def remember(cache: dict[Any, Any], key: Any, value: T) -> T:
    """`cache` is `KernelFactory.cache` as it was before `value` was derived."""
    if len(cache) >= _MOST_CACHED:
        cache.clear()
    cache[key] = value
    return value


def origin_of(function: Callable[..., Any]) -> Origin:
    code = function.__code__
    return Origin(code.co_filename, code.co_firstlineno, function.__module__)


def check_distinct(kernels: Iterable[Kernel]) -> None:
    holders: dict[tuple[str, str, str], Kernel] = {}
    for kernel in kernels:
        if (holder := holders.setdefault(_slot(kernel.key), kernel)) is not kernel:
            raise ValueError(
                f"{holder.source} and {kernel.source} both serve {kernel.key}; keep one"
            )


def kernels_of(rows: Iterable[KernelRow]) -> list[Kernel]:
    return [
        Kernel(name, KernelKey(backend, layout, dtype), path)
        for name, backend, layout, dtypes, path in rows
        for dtype in dtypes
    ]


def _calling_convention(op: OpDef) -> tuple[Any, ...]:
    return op.inputs, op.kernel_arguments, [a.type for a in op.attributes], op.outputs


def _by_op(kernels: Iterable[Kernel]) -> dict[str, tuple[Kernel, ...]]:
    groups: dict[str, tuple[Kernel, ...]] = {}
    for kernel in kernels:
        groups[kernel.op] = (*groups.get(kernel.op, ()), kernel)
    return groups


def _stacked(
    name: str, history: tuple[Kernel, ...], added: tuple[Kernel, ...], override: bool
) -> tuple[Kernel, ...]:
    slots = {_slot(kernel.key) for kernel in added}
    history = tuple(k for k in history if not (k.inherited and _slot(k.key) in slots))
    taken = _newest(history)
    for kernel in added:
        if (holder := taken.get(_slot(kernel.key))) and not override:
            raise ValueError(
                f"{name}: cannot register {kernel.source} for {kernel.key}, because "
                f"{holder.source} holds {holder.key}; pass override=True to replace it"
            )
    return history + added


def _slot(key: KernelKey) -> tuple[str, str, str]:
    """ALL_LAYOUT and STRIDED are two forms of one generic kernel, so they share a slot."""
    return key.backend, "" if key.layout in GENERIC_LAYOUTS else key.layout, key.dtype


def _newest(kernels: Iterable[Kernel]) -> dict[tuple[str, str, str], Kernel]:
    return {_slot(kernel.key): kernel for kernel in kernels}


KernelFactory = Factory()
