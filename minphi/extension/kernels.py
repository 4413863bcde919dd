"""Registering users' kernels."""

from collections.abc import Callable, Iterable
from enum import Enum
from typing import TypeVar

from minphi.core.devices import known_backend
from minphi.core.dtypes import HALVES, as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, source_line
from minphi.core.keys import KernelKey, as_layout
from minphi.dispatch.plain import check_plain_kernel

Function = TypeVar("Function", bound=Callable[..., object])


def register_kernel(
    op: str,
    backend: object = "CPU",
    layout: object = "ALL_LAYOUT",
    *,
    dtypes: object,
    override: bool = False,
    capturable: bool = False,
) -> Callable[[Function], Function]:
    """Decorates a kernel: a function of (ctx, the op's arguments..., its preallocated outputs...).

    `capturable` declares a GPU kernel safe inside a CUDA graph.
    """
    name = known_backend(backend, KernelFactory.op(op).name)
    if not isinstance(dtypes, Iterable) or isinstance(dtypes, str | Enum):
        dtypes = [dtypes]
    order = as_layout(layout, op)
    keys = dict.fromkeys(KernelKey(name, order, as_dtype(dtype, op)) for dtype in dtypes)
    if not keys:
        raise ValueError(f"{op}: dtypes={dtypes!r} is empty; name at least one")

    def register(function: Function) -> Function:
        definition = KernelFactory.op(op)
        check_plain_kernel(definition, function)
        halves = [key.dtype for key in keys if as_dtype(key.dtype, op) in HALVES]
        if halves and hasattr(function, "py_func"):
            raise TypeError(
                f"{op}: Numba cannot take {halves[0]} arrays; register a plain function that "
                f"calls {source_line(function)} on minphi.half.view(tensor)"
            )
        kernels = [Kernel(op, key, source_line(function), function, capturable) for key in keys]
        KernelFactory.add(definition, kernels, override)
        return function

    return register


def unregister_kernel(function: Callable[..., object]) -> None:
    """Removes a kernel from every key it holds, and restores whatever it overrode."""
    if not callable(function) or not KernelFactory.remove(lambda k: k.function == function):
        raise ValueError(
            f"unregister_kernel: {function!r} is not registered; pass what register_kernel returned"
        )
