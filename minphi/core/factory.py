"""The registry of ops and kernels."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from minphi.core.errors import UnknownOpError, suggest
from minphi.core.kernel import Kernel
from minphi.core.keys import GENERIC_LAYOUTS, KernelKey
from minphi.core.opdef import OpDef


class Factory(Mapping[str, Mapping[KernelKey, Kernel]]):
    """Op name -> KernelKey -> kernel. Read it as a mapping; change it by `register_kernel`."""

    def __init__(self) -> None:
        self._ops: dict[str, OpDef] = {}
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

    def load_table(
        self, ops: Iterable[OpDef], rows: Iterable[tuple[str, str, str, Iterable[str], str]]
    ) -> None:
        """Takes what codegen emits; a row is (op, backend, layout, dtypes, import path)."""
        for op in ops:
            self._history[op.name] = ()
            self._ops[op.name] = op
        for name, backend, layout, dtypes, path in rows:
            self.add(name, [Kernel(name, KernelKey(backend, layout, d), path) for d in dtypes])

    def add(self, name: str, kernels: Iterable[Kernel], override: bool = False) -> None:
        """Registers all of the kernels or none."""
        with self._lock:
            taken, added = _newest(self._history[name]), tuple(kernels)
            for kernel in added:
                holder = taken.get(_slot(kernel.key))
                if holder and not override:
                    raise ValueError(
                        f"{name}: cannot register {kernel.source} for {kernel.key}, because "
                        f"{holder.source} holds {holder.key}; pass override=True to replace it"
                    )
            self._history[name] += added
            self.invalidate()

    def remove(self, function: Callable[..., Any]) -> int:
        """Drops every registration of `function`, and says how many there were."""
        with self._lock:
            removed = 0
            for name, kernels in self._history.items():
                self._history[name] = tuple(k for k in kernels if k.function != function)
                removed += len(kernels) - len(self._history[name])
            self.invalidate()
            return removed

    def invalidate(self) -> None:
        self.cache = {}


def _slot(key: KernelKey) -> tuple[str, str, str]:
    """ALL_LAYOUT and STRIDED are two forms of one generic kernel, so they share a slot."""
    return key.backend, "" if key.layout in GENERIC_LAYOUTS else key.layout, key.dtype


def _newest(kernels: Iterable[Kernel]) -> dict[tuple[str, str, str], Kernel]:
    return {_slot(kernel.key): kernel for kernel in kernels}


KernelFactory = Factory()
