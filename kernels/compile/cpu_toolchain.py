"""Numba, set up to compile the CPU kernels' helpers quickly."""

from collections.abc import Callable
from typing import Any

import numba
from numba import int64, types
from numba.extending import intrinsic


def jitted(function: Callable[..., Any], forceinline: bool = False) -> Any:
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(forceinline=forceinline, **options)(function)
    # Numba would compile it again for each constant that it is called with.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    return jitted(function, forceinline=True)


def _choice(test: str) -> Any:
    @intrinsic
    def choose(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.select(builder.icmp_signed(test, *args), *args)

        return int64(int64, int64), emit

    return choose


# `min` and `max` of two integers. The built-in ones each cost a compilation.
smaller, larger = _choice("<"), _choice(">")
