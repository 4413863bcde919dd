"""Choosing kernels by name."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from minphi.core.devices import backend_names, import_plugin
from minphi.core.errors import suggest
from minphi.core.modes import Mode, current_mode, using
from minphi.eager.by_name import op_named


def prefer(**kernels: str) -> AbstractContextManager[None]:
    """`with prefer(op="name"):` runs that kernel wherever it can, for this thread or task."""
    chosen = {}
    for name, label in kernels.items():
        op = op_named(name)[0]
        if not any(kernel.label == label for kernel in op.kernels):
            list(map(import_plugin, backend_names()))
        if label not in (labels := sorted({kernel.label for kernel in op.kernels})):
            hint = suggest(str(label), labels) if labels else "register one first"
            raise ValueError(f"prefer: {op.name} has no kernel named {label!r}; {hint}")
        chosen[op.name] = label
    return _preferring(chosen)


@contextmanager
def _preferring(chosen: dict[str, str]) -> Iterator[None]:
    outer = current_mode() or Mode()
    with using(outer._replace(preferred=tuple(sorted((dict(outer.preferred) | chosen).items())))):
        yield
