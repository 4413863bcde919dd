"""The arguments of a call on lists."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Arrays, Op
from minphi.dispatch.arguments import Call, Options, checked_call, outs_of


class Each(list[Array]):
    """An argument that has a value for each item."""


class ListCall(NamedTuple):
    """A `Call`, any of whose operands and attributes may be an `Each`."""

    op: Op
    operands: Arrays
    attributes: Arrays
    options: Options
    length: int

    @property
    def varying(self) -> frozenset[str]:
        op = self.op
        pairs = zip(op.arguments, self.operands[: len(op.inputs)] + self.attributes, strict=True)
        return frozenset([name for name, value in pairs if type(value) is Each])

    def attributes_of(self, i: int) -> Attributes:
        return _at(self.attributes, i)

    def item(self, i: int) -> Call:
        operands, count = _at(self.operands, i), len(self.op.inputs)
        if len(operands) > count and all([out is None for out in operands[count:]]):
            operands = operands[:count]
        return Call(self.op, operands, _at(self.attributes, i), self.options)


def _at(values: Arrays, i: int) -> Arrays:
    return tuple([value[i] if type(value) is Each else value for value in values])


def values_of(argument: Array) -> Sequence[Array]:
    """One for each item, or else the one that serves them all."""
    return argument if type(argument) is Each else (argument,)


def checked_list_call(
    length: int, op: Op, operands: Arrays, attributes: Arrays, out: Array, *keywords: Array
) -> ListCall:
    """From the arguments of `apply`."""
    checked = []
    for attribute, value in zip(op.attributes, attributes, strict=True):
        own = Each()
        for i, one in enumerate(values_of(value)):
            try:
                own.append(attribute.check(op.name, one))
            except (TypeError, ValueError):
                with blaming(i if type(value) is Each else None):
                    raise
        checked.append(own if type(value) is Each else own[0])
    if type(out) is Each:
        rows = [(None,) * len(op.outputs) if one is None else outs_of(op, one) for one in out]
        operands += tuple(map(Each, zip(*rows, strict=True)))
    elif out is not None:
        operands += outs_of(op, out)
    options = checked_call(op, (), (), None, *keywords).options
    return ListCall(op, operands, tuple(checked), options, length)


@contextmanager
def blaming(item: int | None) -> Iterator[None]:
    """An error that is raised inside says which item it is about."""
    try:
        yield
    except Exception as error:
        if item is not None and error.args == (str(error),):
            error.args = (f"foreach: item {item}: {error}",)
        elif item is not None:
            error.add_note(f"foreach: raised for item {item}")
        raise
