"""NumPy's arrays, Python's numbers, and whatever NumPy can read."""

import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.dtypes import DTYPES, FLOAT64, FLOATS, DType, as_dtype
from minphi.core.meta import HOST, NUMBERS, TensorMeta
from minphi.core.op import Array
from minphi.dispatch.arguments import Target
from minphi.dispatch.labels import check_labels, is_labelled
from minphi.dispatch.libraries import ArrayLibrary, Imported

_LEAVES = frozenset({bool, int, float, np.ndarray, *(dtype.type for dtype in DTYPES.values())})


class Buffers(ArrayLibrary):
    """Arrays that are their own buffers. Inside minphi, a device's `Memory` is one too."""

    array_type: type = np.ndarray
    keys = {  # noqa: RUF012
        np.ndarray: attrgetter("shape", "strides", "dtype"),
        **dict.fromkeys((*NUMBERS, type(None)), type),
    }
    priority = 0

    def describe(self, array: Array, where: str) -> TensorMeta:
        array = self.plain(array, where)
        return NUMBERS.get(type(array)) or host_meta(array, where)

    def address(self, meta: TensorMeta) -> str:
        if meta.is_number:
            return "{}"
        return "DATA_FIELDS[id({}) >> 3]" if meta.device == HOST else "{}.pointer"

    def allocator(self, meta: TensorMeta) -> Callable[[], Buffer]:
        return get_backend(meta.device).allocator(meta)

    def buffer_reader(self, meta: TensorMeta) -> Callable[[Array], Buffer]:
        return lambda array: array

    def imported(self, array: Array, where: str) -> Imported:
        return Imported(self.plain(array, where))

    def plain(self, array: Array, where: str) -> Array:
        if self.is_plain(array):
            return array
        if isinstance(array, int | float) and not isinstance(array, np.generic):
            return int(array) if isinstance(array, int) else float(array)
        return host_array(array, where)

    def key(self, array: Array) -> object:
        return super().key(array) or (None if is_labelled(array) else type(array))

    def is_plain(self, array: Array) -> bool:
        if type(array) is np.ndarray:
            return array.dtype.kind not in "OSU" and is_addressable(array)
        return type(array) in self.keys

    def check_target(self, array: Array, target: Target) -> None:
        if not isinstance(array, np.ndarray):
            problem = f"is a {type(array).__name__}, which cannot be written to"
            if isinstance(array, list | tuple) and any(hasattr(one, "shape") for one in array):
                remedy = f"call {target.caller} on each of its arrays in a loop, or by foreach"
                raise TypeError(f"{target.caller}: {target.name} {problem}; {remedy}")
            raise target.error(TypeError, problem, "pass an array")
        if not array.flags.writeable:
            raise target.error(ValueError, "is read-only", "copy it")


BUFFERS = Buffers()


def host_array(value: object, where: str) -> NDArray[Any]:
    """`value` as an array that kernels can address; a copy only if it has to be."""
    check_nested(value, where)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{where} is not rectangular; pass an array ({error})") from None
    except (RuntimeError, TypeError) as error:
        if not isinstance(value, list | tuple):
            raise
        raise TypeError(
            f"{where} holds arrays that NumPy cannot read ({error}); stack them first"
        ) from error
    check_nested(array, where)  # which another library's `__array__` may have given
    array = np.asarray(array)
    if array.dtype.kind in "OSU":
        raise TypeError(
            f"{where} is {value!r:.60}, which is not numeric; pass an array or a number"
        )
    dtype = as_dtype(array.dtype, where)
    return array if is_addressable(array) else array.astype(dtype, order="C")


def check_nested(value: object, where: str) -> None:
    """Refuses what NumPy would drop in silence: a mask, or the labels of rows that differ."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{where} is a masked array, whose mask would be lost; pass its .filled()")
    if isinstance(value, list | tuple | deque) and not _LEAVES.issuperset(map(type, value)):
        first: tuple[str, object] | None = None
        for i, item in enumerate(value):
            if is_labelled(item):
                first = first or (f"item {i}", item)
                check_labels(where, [first, (f"item {i}", item)], broadcasts=True)
            check_nested(item, f"{where}[{i}]")


def exact_integers(data: Array, dtype: DType, where: str) -> Array:
    """Python ints as an array for `dtype`, neither wrapped nor rounded. Other data as it is."""
    if not all(type(leaf) is int for leaf in np.asarray(data, object).flat):
        return data
    try:
        return np.asarray(data, FLOAT64 if dtype in FLOATS else dtype)
    except OverflowError as error:
        raise ValueError(f"{where}: {error}; choose a wider dtype than {dtype}") from None


def is_addressable(array: NDArray[Any]) -> bool:
    """False for swapped bytes, and for a field of a packed record."""
    return array.dtype.isnative and not math.gcd(*array.strides) % (array.itemsize or 1)


def host_meta(array: NDArray[Any], where: str) -> TensorMeta:
    dtype = as_dtype(array.dtype, where)
    strides = [step // dtype.itemsize for step in array.strides]
    return TensorMeta(array.shape, tuple(strides), dtype, HOST)
