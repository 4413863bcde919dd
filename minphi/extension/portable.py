"""The functions of users' ops, which pickle along with what defines them.

Stored pickles name `restore_op` and `restore_module`, so those keep their place and arguments.
"""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any, Self

from minphi.core.factory import KernelFactory, Origin
from minphi.eager.by_name import call, op_named
from minphi.eager.foreign import is_compiling
from minphi.eager.shipping import pack, unpack, was_unpacked

_newest: dict[str, "OpFunction"] = {}


class OpFunction(partial[Any]):
    """Pickle can only name a plain function, and another process may not know the name."""

    __name__: str

    @classmethod
    def of(cls, function: Callable[..., Any], like: Callable[..., Any] | None = None) -> Self:
        """`like` lends its signature and docstring."""
        update_wrapper(self := cls(function), like or function)
        _newest[self.__name__] = self
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        op = op_named(self.__name__)[0].name
        origin = KernelFactory.origin(op)
        is_importable = origin.module not in ("__main__", "__mp_main__") and getattr(
            sys.modules.get(origin.module or ""), "__spec__", None
        )
        return restore_op, (self.__name__, op, tuple(origin), bool(is_importable), pack(op))

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<minphi op {self.__name__}>"


class OpModule(ModuleType):
    """What `load_ops` returns."""

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_module, (self.__name__, {name: getattr(self, name) for name in self.__all__})

    def __deepcopy__(self, _: Any) -> Self:
        return self


def restore_op(
    function: str, op: str, where: tuple[Any, ...], is_importable: bool, packed: bytes
) -> OpFunction:
    """A main process keeps its own definition, as it would a function's. A worker follows."""
    origin = Origin(*where)
    if is_importable and origin.module:
        with suppress(ImportError):
            importlib.import_module(origin.module)
    if op not in KernelFactory or was_unpacked(op) or multiprocessing.parent_process():
        unpack(op, packed)
    elif not _is_same_source(origin, holder := KernelFactory.origin(op)):
        raise ValueError(
            f"{op}: the pickled op is from {origin}, but here the name is taken by one from "
            f"{holder}; load it before that is defined, or rename one"
        )
    elif function in _newest:
        return _newest[function]

    def call_as_pickled(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and was_unpacked(op):  # perhaps from another pickle since
            unpack(op, packed)
        return call(function, *args, **kwargs)

    restored = OpFunction(call_as_pickled)
    restored.__name__ = function
    return restored


def restore_module(name: str, functions: dict[str, OpFunction]) -> OpModule:
    module = OpModule(name)
    vars(module).update(functions, __all__=list(functions))
    return module


def _is_same_source(pickled: Origin, ours: Origin) -> bool:
    """A spec's folder may have moved since."""
    names = {os.path.basename(origin.file) for origin in (pickled, ours)}
    return pickled.matches(ours) or (len(names) == 1 and not (pickled.module or ours.module))
