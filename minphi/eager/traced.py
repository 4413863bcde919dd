"""What a traced function gets in an array's place."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np

from minphi.core.meta import HOST, NUMBERS, TensorMeta
from minphi.core.op import Array, Run
from minphi.core.regions import Region
from minphi.dispatch.arguments import Call, Target
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.libraries import ArrayLibrary, describe
from minphi.eager.tensor import Tensor, buffer_of, convert
from minphi.eager.tracing import Tracer, apply_traced


def _keeping_numbers(name: str) -> Callable[..., Tensor]:
    """Arithmetic among Python numbers gives a number, which yields in promotion."""

    def method(self: "Traced", other: Array) -> Array:
        is_number = type(other) in NUMBERS or (isinstance(other, Traced) and other._meta.is_number)
        if self._meta.is_number:  # which cannot be changed in place
            result = getattr(Tensor, name.replace("__i", "__"))(self, other)
            return convert(result, NUMBERS[float]) if is_number else result
        return getattr(Tensor, name)(self, other)

    return method


class Traced(Tensor, Tracer):
    __slots__ = ("_trace",)
    _why_hidden: str

    def _region(self) -> Region:
        raise NotImplementedError

    def _refuse(self, what: str) -> NoReturn:
        raise TypeError(
            f"{self._trace.name}: {what} needs the values of a traced {self._meta} tensor, "
            f"{self._why_hidden}"
        )

    def numpy(self) -> NoReturn:
        self._refuse("NumPy, or a comparison,")

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        self._refuse("NumPy")

    def __dlpack__(self, **_: object) -> NoReturn:
        self._refuse("DLPack")

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        if self.device == HOST:
            raise AttributeError("a Tensor on cpu has no __cuda_array_interface__")
        self._refuse("the CUDA array interface")

    def _item(self, kind: str) -> Array:
        self._refuse("a branch" if kind == "bool" else f"{kind}()")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(
                f"{self._trace.name}: len() of {self._meta}, which has no axes; use its .shape"
            )
        return self.shape[0]

    def __abs__(self) -> Array:
        result = super().__abs__()
        return convert(result, NUMBERS[float]) if self._meta.is_number else result

    def _with_kind_of(self, model: Array) -> Array:
        """This value, to be returned as the kind of array that `model` is."""
        return self

    def __repr__(self) -> str:
        return f"Traced({self._meta}, device={self.device!r})"


for _verb in ("add", "sub", "mul", "truediv", "pow"):
    for _name in (f"__{_verb}__", f"__r{_verb}__", f"__i{_verb}__"):
        if hasattr(Tensor, _name):
            setattr(Traced, _name, _keeping_numbers(_name))


class _TracedLibrary(ArrayLibrary):
    priority = 2

    def describe(self, array: Traced, where: str) -> TensorMeta:
        return array._meta

    def region(self, array: Traced) -> Region:
        return array._region()

    def intercept(self, call: Call) -> Run:
        return lambda operands, attributes: apply_traced(call)

    def check_target(self, array: Traced, target: Target) -> None:
        if array._meta.is_number:
            BUFFERS.check_target(0.0, target)


TRACED = _TracedLibrary()


def check_function(name: str, f: object) -> None:
    if not callable(f):
        raise TypeError(f"{name}: got {f!r:.60}; pass a function first")


def with_kind_of(result: Array, model: Array) -> Array:
    """A host result as a Tensor if `model` is one, and otherwise as a NumPy array."""
    if isinstance(result, Traced):
        return result._with_kind_of(model)
    if isinstance(model, Tensor):
        return Tensor(describe(result), result) if isinstance(result, np.ndarray) else result
    return buffer_of(result)
