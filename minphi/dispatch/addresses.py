"""Lets a planned kernel, which takes addresses, be called with buffers."""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from minphi.backends.cpu import DATA_FIELDS
from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.core.meta import HOST, TensorMeta


def planned_launch(
    kernel: PlannedKernel, signature: Signature, unread: Collection[str] = ()
) -> Launch:
    """A function of buffers. Its `at` takes addresses instead, and its `fixed` binds buffers."""
    at = (planned := kernel.plan(signature)).run
    metas = [None if name in unread else meta for name, meta in signature.inputs.items()]
    over_buffers = _reader(tuple(map(_expression, [*metas, *signature.outputs])))
    launch: Any = over_buffers(at)
    launch.at, launch.fixed = at, over_buffers(planned.fixed)
    return launch  # type: ignore[no-any-return]


def _expression(meta: TensorMeta | None) -> str:
    if meta is None:
        return "None"
    if meta.is_number:
        return "{}"
    return "DATA_FIELDS[id({}) >> 3]" if meta.device == HOST else "{}.pointer"


@cache
def _reader(expressions: tuple[str, ...]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Written out as source, because a loop over the buffers would add a fifth to a small call."""
    names = [f"buffer{position}" for position in range(len(expressions))]
    addresses = ", ".join(map(str.format, expressions, names))
    source = f"lambda at: lambda {', '.join(names)}: at({addresses})"
    return eval(source, {"DATA_FIELDS": DATA_FIELDS, "__name__": __name__})  # type: ignore[no-any-return]
