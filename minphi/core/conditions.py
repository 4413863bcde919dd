"""A kernel's `when` and `default_when`: functions of a call's signature, never of its values."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from minphi.core.backend import DeviceModel
from minphi.core.cache import Cache
from minphi.core.dtypes import DType
from minphi.core.errors import suggest
from minphi.core.meta import Shape, TensorMeta

_MOST_VERDICTS = 4096
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor as a condition sees it. A Python number has the shape ()."""

    shape: Shape
    strides: Shape  # in elements
    dtype: DType
    ndim: int
    size: int


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A device as a condition sees it. Only reading its model opens it."""

    _device: str
    _model_of: Callable[[str], DeviceModel] = field(repr=False)

    @property
    def name(self) -> str:
        return self._model_of(self._device).name

    @property
    def multiprocessors(self) -> int:
        return self._model_of(self._device).multiprocessors


class Condition:
    def __init__(self, function: Callable[..., object]) -> None:
        self.function, self._parameters = function, inspect.signature(function).parameters
        self._verdicts = Cache[Hashable, bool](_MOST_VERDICTS)

    def reads(self, arguments: Sequence[str]) -> list[str]:
        """Which of an op's arguments it takes."""
        takes_all = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        return [name for name in arguments if takes_all or name in self._parameters]

    def check(self, arguments: Sequence[str], where: str) -> None:
        known = [*arguments, "device"]
        for name, p in self._parameters.items():
            if name in known and p.kind not in _BY_NAME:
                raise TypeError(
                    f"{where} cannot be given {name} by name; make it a plain parameter"
                )
            if name not in known and p.default is p.empty and p.kind is not p.VAR_KEYWORD:
                raise TypeError(
                    f"{where} takes {name!r}, which is no argument; {suggest(name, known)}"
                )

    def holds(self, arguments: Mapping[str, object], device: DeviceInfo) -> bool:
        """A tensor's argument is its meta."""
        given = {name: arguments[name] for name in self.reads(list(arguments))}
        if "device" in self._parameters and "device" not in given:
            given["device"] = device
        # By its text, a number differs from its negative zero and equals its NaN.
        key = None if is_symbolic(given) else repr([*given.values()])
        if (verdict := self._verdicts.get(key)) is not None:
            return verdict
        for name, meta in given.items():
            if isinstance(meta, TensorMeta):
                given[name] = TensorInfo(*meta[:3], len(meta.shape), meta.size)
        verdict = bool(self.function(**given))
        return self._verdicts.add(key, verdict) if key else verdict


def is_symbolic(arguments: Mapping[str, object]) -> bool:
    """Whether torch is tracing the call with symbols for some sizes, which have no hash."""
    try:
        hash(tuple(arguments.values()))
    except TypeError:
        return True
    return False
