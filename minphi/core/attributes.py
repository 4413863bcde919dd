"""An op's arguments that are not tensors, and the checking of their values."""

import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from minphi.core.dtypes import as_dtype
from minphi.core.meta import as_size

REQUIRED = inspect.Parameter.empty
# Each has the type that the spec gives it, which is known only at run time.
Attributes: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Attribute:
    name: str
    type: str
    default: object = REQUIRED

    @property
    def is_float(self) -> bool:
        return self.type in ("float", "double", "Scalar")

    def check(self, op: str, value: object) -> object:
        """The value in its canonical, hashable form."""
        if value is None and self.default is None:
            return None
        if self.type == "DataType":
            return as_dtype(value, op)
        convert, description = _CONVERTERS[self.type]
        try:
            return convert(value)
        except TypeError:
            kind = type(value).__name__
            if kind.endswith("Tracer"):
                description += ", and name it in jax.jit's static_argnames"
            elif hasattr(value, "__dlpack__"):
                description += ", such as from its .tolist()"
            raise TypeError(
                f"{op}: {self.name}={value!r} is a {kind}; pass {description}"
            ) from None


def _integer(value: object) -> int:
    if isinstance(value, bool):
        raise TypeError
    return as_size(value)


def _integers(value: Any) -> tuple[int, ...]:
    return tuple(map(_integer, value)) if np.iterable(value) else (_integer(value),)


def _real(value: object) -> float:
    if not isinstance(value, float | numbers.Real):
        raise TypeError
    return float(value)


def _reals(value: Any) -> tuple[float, ...]:
    return tuple(map(_real, value))


def _real_or_reals(value: Any) -> float | tuple[float, ...]:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    return _reals(value) if np.iterable(value) else _real(value)


def _scalar(value: object) -> float:
    return int(value) if isinstance(value, numbers.Integral) else _real(value)


def as_bool(value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError
    return bool(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


_CONVERTERS: dict[str, tuple[Callable[[object], object], str]] = {
    "int": (_integer, "an integer"),
    "int64_t": (_integer, "an integer"),
    "float": (_real, "a real number"),
    "double": (_real, "a real number"),
    "Scalar": (_scalar, "a real number"),
    "bool": (as_bool, "True or False"),
    "str": (_text, "a string"),
    "int[]": (_integers, "a sequence of integers"),
    "float[]": (_reals, "a sequence of real numbers"),
    "FloatArray": (_real_or_reals, "a real number or a sequence of them"),
    "IntArray": (_integers, "an integer or a sequence of integers"),
}
