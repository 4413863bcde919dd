"""Registering users' kernels."""

import inspect
from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any, TypeVar

from minphi.core.devices import known_backend
from minphi.core.dtypes import as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel
from minphi.core.keys import KernelKey, as_layout
from minphi.core.opdef import OpDef

Function = TypeVar("Function", bound=Callable[..., Any])


def register_kernel(
    op: str,
    backend: object = "CPU",
    layout: object = "ALL_LAYOUT",
    *,
    dtypes: Any,
    override: bool = False,
    capturable: bool = False,
) -> Callable[[Function], Function]:
    """Decorates a kernel: a function of (ctx, the op's arguments..., its preallocated outputs...).

    `capturable` declares a GPU kernel safe inside a CUDA graph.
    """
    definition, name = KernelFactory.op(op), known_backend(backend, op)
    several = isinstance(dtypes, Iterable) and not isinstance(dtypes, str | Enum)
    keys = dict.fromkeys(
        KernelKey(name, as_layout(layout, op), as_dtype(dtype, op))
        for dtype in (dtypes if several else [dtypes])
    )
    if not keys:
        raise ValueError(f"{op}: dtypes={dtypes!r} is empty; name at least one")

    def register(function: Function) -> Function:
        _check_signature(definition, function)
        kernels = [Kernel(op, key, _source(function), function, capturable) for key in keys]
        KernelFactory.add(op, kernels, override)
        return function

    return register


def unregister_kernel(function: Callable[..., Any]) -> None:
    """Removes a kernel from every key it holds, and restores whatever it overrode."""
    if not callable(function) or not KernelFactory.remove(function):
        raise ValueError(
            f"unregister_kernel: {function!r} is not registered; pass what register_kernel returned"
        )


def _python_function(function: Any) -> Any:
    return inspect.unwrap(getattr(function, "py_func", function))  # py_func: behind Numba's jit


def _source(function: Callable[..., Any]) -> str:
    code = getattr(_python_function(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno} ({code.co_name})" if code else repr(function)


def _check_signature(op: OpDef, function: Callable[..., Any]) -> None:
    names = ("ctx", *op.arguments, *op.outputs)
    remedy = f"give it the parameters ({', '.join(names)})"
    if not callable(function):
        raise TypeError(f"{op.name}: {function!r} is not a function; write one and {remedy}")
    signature = inspect.signature(getattr(function, "py_func", function))
    try:
        given = signature.bind(*names).arguments
    except TypeError:
        given = None
    # Parameters may have any names, but one of the spec's in another's place is surely a slip.
    if given is None or any(name in names and name != meant for name, meant in given.items()):
        raise TypeError(f"{op.name}: {_source(function)} takes {signature}; {remedy}")
