"""An op as the spec defines it, and the checking of its attributes."""

import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from minphi.core.dtypes import as_dtype
from minphi.core.meta import as_size

REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Attribute:
    """An argument that is not a tensor."""

    name: str
    type: str
    default: Any = REQUIRED

    def check(self, op: str, value: Any) -> Any:
        """The value in its canonical, hashable form."""
        if value is None and self.default is None:
            return None
        if self.type == "DataType":
            return as_dtype(value, op)
        convert, description = _CONVERTERS[self.type]
        try:
            return convert(value)
        except TypeError:
            raise TypeError(
                f"{op}: {self.name}={value!r} is a {type(value).__name__}; pass {description}"
            ) from None


@dataclass(frozen=True, kw_only=True)
class OpDef:
    name: str
    inputs: tuple[str, ...]
    attributes: tuple[Attribute, ...] = ()
    outputs: tuple[str, ...]
    infer_meta: str
    infer_meta_params: tuple[str, ...]
    dtype_from: tuple[str, ...]
    kernel_params: tuple[str, ...] | None = None  # what a plain kernel receives; by default, all
    forward: str | None = None
    # A backward op's own name for an argument or output of its forward op -> the forward op's name.
    forward_names: tuple[tuple[str, str], ...] = ()
    backward: tuple[str, ...] = ()
    inplace: str | None = None
    optional: tuple[str, ...] = ()
    no_need_buffer: tuple[str, ...] = ()

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        return self.inputs + tuple(attribute.name for attribute in self.attributes)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """How an error names each input."""
        return tuple(f"{self.name}: {name}" for name in self.inputs)

    @property
    def kernel_arguments(self) -> tuple[str, ...]:
        return self.arguments if self.kernel_params is None else self.kernel_params

    def source_of(self, name: str, forward: "OpDef") -> tuple[str, bool]:
        """For a name of this backward op: the forward op's name, and whether it is its gradient.

        An attribute that the forward op lacks has the empty name.
        """
        names = dict(self.forward_names) or {n: n for n in forward.arguments + forward.outputs}
        if name in names and name not in self.outputs:
            return names[name], False
        return names.get(name.removesuffix("_grad"), ""), True

    def check_count(self, given: int, expected: int) -> None:
        if given != expected:
            raise TypeError(
                f"{self.name}: the op was redefined as {self.name}({', '.join(self.arguments)}); "
                "call it through its new function"
            )

    def check_attributes(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        self.check_count(len(values), len(self.attributes))
        pairs = zip(self.attributes, values, strict=True)
        return tuple([attribute.check(self.name, value) for attribute, value in pairs])

    def check_wanted(self, wanted: Any) -> tuple[bool, ...]:
        remedy = f"pass one bool for each of {', '.join(self.outputs)}"
        try:
            flags = tuple(map(_boolean, wanted))
        except TypeError:
            raise TypeError(f"{self.name}: wanted={wanted!r} is not bools; {remedy}") from None
        if len(flags) != len(self.outputs):
            raise ValueError(f"{self.name}: wanted={wanted!r} has length {len(flags)}; {remedy}")
        return flags


def _integer(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError
    return as_size(value)  # type: ignore[no-any-return]


def _integers(value: Any) -> tuple[int, ...]:
    return tuple(map(_integer, value)) if np.iterable(value) else (_integer(value),)


def _real(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


def _scalar(value: Any) -> float:
    return int(value) if isinstance(value, numbers.Integral) else _real(value)


def _boolean(value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError
    return bool(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


_CONVERTERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "int": (_integer, "an integer"),
    "int64_t": (_integer, "an integer"),
    "float": (_real, "a real number"),
    "double": (_real, "a real number"),
    "Scalar": (_scalar, "a real number"),
    "bool": (_boolean, "True or False"),
    "str": (_text, "a string"),
    "int[]": (_integers, "a sequence of integers"),
    "IntArray": (_integers, "an integer or a sequence of integers"),
}
