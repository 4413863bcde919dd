"""Checks a call's arguments against those for which a program was built."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from minphi.core.backend import Buffer, is_writeable
from minphi.core.devices import get_backend
from minphi.core.meta import HOST, TensorMeta
from minphi.core.op import Array
from minphi.dispatch.host_arrays import is_addressable
from minphi.dispatch.inplace import overlaps_itself
from minphi.dispatch.libraries import describe, is_operand, plain_operand
from minphi.dispatch.transforms import copier, same_bytes
from minphi.eager.tensor import Tensor, buffer_of
from minphi.static.replay import buffer_in
from minphi.static.steps import Value


class Parameter(NamedTuple):
    """One leaf of the arguments. With no value, it is fixed at `example`."""

    name: str
    value: Value | None
    example: Array = None
    is_written: bool = False


def described(meta: TensorMeta) -> str:
    return "a Python float" if meta.is_number else f"{meta} on {meta.device}"


def reader(
    program: str, parameter: Parameter
) -> Callable[[Array, list[Callable[[], None]]], Buffer]:
    """From an argument to its buffer. What must be done after the run is added to the list."""
    assert parameter.value
    meta = parameter.value.meta
    as_array = (meta.shape, meta.byte_strides(), meta.dtype) if meta.device == HOST else None
    is_read_only = not parameter.is_written

    def read(argument: Array, afterwards: list[Callable[[], None]]) -> Buffer:
        kind = type(argument)
        if (
            kind is Tensor
            and argument._meta == meta
            and (is_read_only or is_writeable(argument._buffer))
        ):
            return argument._buffer
        if kind is np.ndarray and is_read_only:
            if (argument.shape, argument.strides, argument.dtype) == as_array:
                return argument
        elif meta.is_number and _is_real(argument):
            return float(argument)
        check_fit(program, parameter, argument)
        return _adapted(f"{program}: {parameter.name}", parameter, argument, afterwards)

    return read


def check_fixed(program: str, parameters: Sequence[Parameter], arguments: Sequence[Array]) -> None:
    for parameter, argument in zip(parameters, arguments, strict=True):
        if parameter.value is None and not _is_same(argument, parameter.example):
            raise ValueError(
                f"{program}: {parameter.name} is {argument!r:.60}, but was built as the constant "
                f"{parameter.example!r:.60}; pass that, or build again"
            )


def check_fit(program: str, parameter: Parameter, argument: Array) -> None:
    if parameter.value is None or (parameter.value.meta.is_number and _is_real(argument)):
        return
    where, built = f"{program}: {parameter.name}", parameter.value.meta
    remedy = f"but was built as {described(built)}; pass that, or build again"
    if not is_operand(argument) or isinstance(argument, int):
        raise TypeError(f"{where} is the {type(argument).__name__} {argument!r:.40}, {remedy}")
    meta = describe(argument, where)
    if (meta.shape, meta.dtype, meta.device) != (built.shape, built.dtype, built.device):
        error = TypeError if meta.dtype != built.dtype else ValueError
        raise error(f"{where} is {described(meta)}, {remedy}")


def _is_real(value: Array) -> bool:
    return type(value) is float or (type(value) is int and abs(value) <= sys.float_info.max)


def _is_same(argument: Array, example: Array) -> bool:
    try:
        return argument is example or (
            type(argument) is type(example) and bool(argument == example)
        )
    except ValueError:  # it holds arrays
        return False


def relocated(buffer: Buffer, source: TensorMeta, target: TensorMeta) -> Buffer:
    copy = buffer_in(get_backend(target.device).allocate(target.span), target)
    copier(source, target)(buffer, copy)
    return copy


def _adapted(
    where: str, parameter: Parameter, argument: Array, afterwards: list[Callable[[], None]]
) -> Buffer:
    assert parameter.value
    built = parameter.value.meta
    operand = plain_operand(argument, where)
    meta, buffer = describe(operand, where), buffer_of(operand)
    if parameter.is_written and not _is_writable(argument, meta, buffer):
        raise ValueError(f"{where} is updated in place, but cannot be written to; pass a copy")
    if same_bytes(meta, built):
        return buffer
    copy = relocated(buffer, meta, built)
    if parameter.is_written:
        afterwards.append(lambda: copier(built, meta)(copy, buffer))
    return copy


def _is_writable(argument: Array, meta: TensorMeta, buffer: Buffer) -> bool:
    if not isinstance(argument, Tensor) and not (
        isinstance(argument, np.ndarray) and is_addressable(argument)
    ):
        return False
    return is_writeable(buffer) and not overlaps_itself(meta.shape, meta.strides, 1)
