"""Registering users' kernels."""

from collections.abc import Callable, Iterable
from enum import Enum
from functools import partial
from typing import TypeVar

from minphi.core.conditions import Condition
from minphi.core.devices import known_backend
from minphi.core.dtypes import HALVES, as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, PlannedKernel, function_name, source_line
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
    name: str | None = None,
    when: Callable[..., object] | None = None,
    default_when: Callable[..., object] | None = None,
) -> Callable[[Function], Function]:
    """Decorates a kernel: a function of (ctx, the op's arguments..., its preallocated outputs...).

    `capturable` declares a GPU kernel safe inside a CUDA graph. A kernel with a `name` or a
    condition stands beside its key's others: `when` says that it can run, and `default_when` that
    it should. Both take any of the op's arguments by name, and `device`.
    """
    backend = known_backend(backend, KernelFactory.op(op).name)
    if name is not None and not (isinstance(name, str) and name):
        raise TypeError(f"{op}: name={name!r} is no name; pass some text, or leave it out")
    conditions = [
        _condition(op, *pair) for pair in (("when", when), ("default_when", default_when))
    ]
    if not isinstance(dtypes, Iterable) or isinstance(dtypes, str | Enum):
        dtypes = [dtypes]
    order = as_layout(layout, op)
    keys = dict.fromkeys(KernelKey(backend, order, as_dtype(dtype, op)) for dtype in dtypes)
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
        label, source = name or function_name(function) * any(conditions), source_line(function)
        kernel = partial(Kernel, name=label, when=conditions[0], default_when=conditions[1])
        kernels = [kernel(op, key, source, function, capturable) for key in keys]
        KernelFactory.add(definition, kernels, override)
        return function

    return register


def _condition(op: str, role: str, function: object) -> Condition | None:
    if function is None:
        return None
    if not callable(function):
        raise TypeError(
            f"{op}: {role}={function!r} is not a function; write one, as in lambda x: x.ndim == 1"
        )
    (condition := Condition(function)).check(KernelFactory.op(op).arguments, f"{op}: `{role}`")
    return condition


def unregister_kernel(function: Callable[..., object]) -> None:
    """Removes a kernel from every key it holds, and restores whatever it overrode."""

    def is_unwanted(kernel: Kernel) -> bool:
        if isinstance(code := kernel.function, PlannedKernel):
            return code.source is function and code is not KernelFactory.op(kernel.op).formula
        return code == function

    if not callable(function) or not KernelFactory.remove(is_unwanted):
        raise ValueError(
            f"unregister_kernel: {function!r} is not registered; pass what register_kernel returned"
        )
