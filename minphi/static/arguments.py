"""A program's parameters, which check each call's arguments against the examples."""

import inspect
import sys
from collections.abc import Iterator

import numpy as np

from minphi.core.backend import Buffer, is_writeable
from minphi.core.devices import get_backend
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.core.op import Array, Arrays, Function
from minphi.core.trees import leaves
from minphi.dispatch.host_arrays import is_addressable
from minphi.dispatch.inplace import overlaps_itself
from minphi.dispatch.libraries import describe, is_operand, plain_operand
from minphi.dispatch.transforms import copier, same_bytes
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import Tensor, buffer_of
from minphi.static.replay import Action, buffer_in
from minphi.static.steps import Role, Value


class Parameter:
    """One leaf of the arguments. An array or a Python float has a value; all else is fixed."""

    def __init__(self, program: str, name: str, example: Array) -> None:
        self.name, self.where, self.is_written = name, f"{program}: {name}", False
        meta = example._meta if isinstance(example, TensorSpec) else None
        if is_operand(example) and not isinstance(example, int):
            meta = describe(example, f"build: {name}")
            if overlaps_itself(meta.shape, meta.strides, 1):  # it could hold no other argument
                meta = dense_meta(meta.shape, meta.dtype, meta.device)
        self.value = Value(meta, Role.ARGUMENT) if meta else None
        self.fixed = None if meta else example
        self._meta, self._is_number = meta, meta and meta.is_number
        self._as_array = None
        if meta and meta.device == HOST:
            self._as_array = meta.shape, meta.byte_strides(), meta.dtype

    def __str__(self) -> str:
        if self._meta is None:
            return f"{self.name}={self.fixed!r:.60}"
        return f"{self.name}: {_described(self._meta)}"

    def check(self, argument: Array) -> None:
        where, built = self.where, self._meta
        if built is None:
            if not _is_same(argument, self.fixed):
                raise ValueError(
                    f"{where} is {argument!r:.60}, but was built as the constant "
                    f"{self.fixed!r:.60}; pass that, or build again"
                )
        elif not (built.is_number and _is_real(argument)):
            remedy = f"but was built as {_described(built)}; pass that, or build again"
            if not is_operand(argument) or isinstance(argument, int):
                kind = type(argument).__name__
                raise TypeError(f"{where} is the {kind} {argument!r:.40}, {remedy}")
            meta = describe(argument, where)
            if (meta.shape, meta.dtype, meta.device) != (built.shape, built.dtype, built.device):
                error = TypeError if meta.dtype != built.dtype else ValueError
                raise error(f"{where} is {_described(meta)}, {remedy}")

    def read(self, argument: Array, afterwards: list[Action]) -> Buffer:
        """The argument's buffer. If that is a copy, an action is added to `afterwards`."""
        kind, built = type(argument), self._meta
        if kind is Tensor:
            argument._check_alive(self.where)
            if argument._meta == built and (not self.is_written or is_writeable(argument._buffer)):
                return argument._buffer
        elif kind is np.ndarray:
            is_alike = (argument.shape, argument.strides, argument.dtype) == self._as_array
            if is_alike and (not self.is_written or argument.flags.writeable):
                return argument
        elif self._is_number and _is_real(argument):
            return float(argument)
        self.check(argument)
        return built and self._adapted(argument, built, afterwards)

    def _adapted(self, argument: Array, built: TensorMeta, afterwards: list[Action]) -> Buffer:
        operand = plain_operand(argument, self.where)
        meta, buffer = describe(operand), buffer_of(operand)
        if self.is_written and not _is_writable(argument, meta, buffer):
            raise ValueError(
                f"{self.where} is updated in place, but cannot be written to; pass a copy"
            )
        if same_bytes(meta, built):
            return buffer
        copy = relocated(buffer, meta, built)
        afterwards.append(lambda: self.is_written and copier(built, meta)(copy, buffer))
        return copy


def named_leaves(f: Function, examples: Arrays) -> Iterator[tuple[str, Array]]:
    try:
        signature = inspect.signature(f).parameters.values()
        names = [p.name for p in signature if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    for position, example in enumerate(examples):
        stem = names[position] if position < len(names) else f"arg{position}"
        for number, leaf in enumerate(leaves(example)):
            yield stem if leaf is example else f"{stem}[{number}]", leaf


def relocated(buffer: Buffer, source: TensorMeta, target: TensorMeta) -> Buffer:
    copy = buffer_in(get_backend(target.device).allocate(target.span), target)
    copier(source, target)(buffer, copy)
    return copy


def _described(meta: TensorMeta) -> str:
    return "a Python float" if meta.is_number else f"{meta} on {meta.device}"


def _is_real(value: object) -> bool:
    return type(value) is float or (type(value) is int and abs(value) <= sys.float_info.max)


def _is_same(argument: object, example: object) -> bool:
    try:
        is_alike = type(argument) is type(example)
        return argument is example or (is_alike and bool(argument == example))
    except (ValueError, RuntimeError):  # it holds arrays
        return False


def _is_writable(argument: Array, meta: TensorMeta, buffer: Buffer) -> bool:
    is_array = isinstance(argument, np.ndarray) and is_addressable(argument)
    if not is_array and not isinstance(argument, Tensor):  # then `buffer` is a copy
        return False
    return is_writeable(buffer) and not overlaps_itself(meta.shape, meta.strides, 1)
