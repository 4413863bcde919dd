"""The functions of users' ops, which pickle along with what defines them.

Stored pickles name `restore_op` and `restore_module`, so those keep their place and arguments.
"""

import importlib
import multiprocessing
import os
import sys
from contextlib import suppress
from functools import partial, update_wrapper
from types import FunctionType, ModuleType
from typing import Any, Self

from minphi.core.factory import KernelFactory
from minphi.core.op import Array, Function, Op, Origin
from minphi.eager.by_name import apply_visible, bind_arguments, op_named
from minphi.extension.shipping import pack, unpack


class OpFunction:
    """Pickle can only name a plain function, and another process may not know the name.

    It is no `partial`, whose attributes `torch.compile` cannot see.
    """

    __name__: str
    op: Op | None  # None for one that an op's own kernel held when it was pickled

    def __init__(self, function: Function) -> None:
        self.func = function

    def __call__(self, /, *args: Array, **kwargs: Array) -> Array:
        return self.func(*args, **kwargs)

    @classmethod
    def of(cls, op: Op, function: Function) -> Self:
        update_wrapper(self := cls(function), function)
        self.attach_to(op)
        return self

    def attach_to(self, op: Op) -> None:
        self.op, op.functions = op, op.functions | {self.__name__: self}

    def __reduce__(self) -> tuple[object, ...]:
        op = self.op or op_named(self.__name__)[0]
        op.check_callable()
        module = None if op.origin.module in ("__main__", "__mp_main__") else op.origin.module
        is_importable = getattr(sys.modules.get(module or ""), "__spec__", None)
        return restore_op, (self.__name__, op.name, tuple(op.origin), bool(is_importable), pack(op))

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<minphi op {self.__name__}>"


def check_op_function(caller: str, op: object) -> None:
    """It must be an op's name or its function. Any other function might do more than call it."""
    function = op
    while isinstance(function, partial):
        function = function.func
    names = function.__globals__ if isinstance(function, FunctionType) else {}
    is_generated = names.get("__name__") == "minphi.api" or "_MINPHI_FORMAT" in names
    if not (isinstance(op, str) or isinstance(function, OpFunction) or is_generated):
        raise TypeError(
            f"{caller}: {op!r:.80} is not an op; pass one such as minphi.lerp, or make a formula "
            "one with @minphi.elementwise"
        )


class OpModule(ModuleType):
    """What `load_ops` returns."""

    def __reduce__(self) -> tuple[object, ...]:
        return restore_module, (self.__name__, {name: getattr(self, name) for name in self.__all__})

    def __deepcopy__(self, _: object) -> Self:
        return self


def restore_op(
    function: str, op: str, where: tuple[Any, ...], is_importable: bool, packed: bytes
) -> Function:
    """A main process keeps its own definition, as it would a function's. A worker follows."""
    origin = Origin(*where)
    if is_importable and origin.module:
        with suppress(ImportError):
            importlib.import_module(origin.module)
    holder = KernelFactory.op(op) if op in KernelFactory else None
    if not packed:  # its op is being unpacked around it, and will then hold the name
        holder = None
    elif holder is None or holder.yields or holder.packed or multiprocessing.parent_process():
        holder = unpack(op, packed)
    elif not _is_same_source(origin, holder.origin):
        raise ValueError(
            f"{op}: the pickled op is from {origin}, but here the name is taken by one from "
            f"{holder.origin}; load it before that is defined, or rename one"
        )
    if holder and function in holder.functions:
        return holder.functions[function]
    restored = _restored(function, op, holder)
    if function == op and (holder is None or holder.is_formula):
        vars(restored).update(inplace=_restored(f"{op}_", op, holder))
        if holder and (code := holder.formula):
            vars(restored).update(formula=code.source)
    return restored


def _restored(function: str, op: str, holder: Op | None) -> OpFunction:
    def call(*args: Array, **kwargs: Array) -> Array:
        own = KernelFactory.op(op) if holder is None else holder
        return apply_visible(*bind_arguments(own, function != op, args, kwargs))

    restored = OpFunction(call)
    restored.__name__, restored.op = function, holder
    return restored


def restore_module(name: str, functions: dict[str, OpFunction]) -> OpModule:
    module = OpModule(name)
    vars(module).update(functions, __all__=list(functions))
    return module


def _is_same_source(pickled: Origin, ours: Origin) -> bool:
    """A spec's folder may have moved since."""
    names = {os.path.basename(origin.file) for origin in (pickled, ours)}
    return pickled.matches(ours) or (len(names) == 1 and not (pickled.module or ours.module))
