"""What a program's fixed arguments held when it was built, since `==` tells too little.

An object equals itself however it has changed, and 0.0 equals -0.0.
"""

import array
import enum
import gc
import types
from collections.abc import Callable, Sequence

import numpy as np

from minphi.core.meta import HOST
from minphi.core.op import Array
from minphi.core.regions import Region
from minphi.dispatch.libraries import is_foreign, library_of
from minphi.eager.tensor import Tensor, external_of
from minphi.eager.traced import Traced
from minphi.static.constants import checksum

ATOMS = {int, bool, str, bytes, type(None)}
_NAMED = (type, types.ModuleType, types.BuiltinFunctionType, enum.Enum, np.dtype)
_CLOSED = "minphi", "logging"  # their objects change, but hold nothing that a result depends on
# Beyond these, comparing would take longer than the program saves.
_MOST_BYTES = 64 << 10
_MOST_PARTS, _PARTS_PER_STEP = 1000, 50


class Snapshot:
    def __init__(self, examples: Sequence[object]) -> None:
        """Taken before tracing, since the function itself may change them."""
        self._parts, self._seen, arrays = _walk(examples)
        self._contents = [(one, _contents(one)) for one in arrays]
        self._is_usable = True

    def settle(self, steps: int, is_captured: Callable[[Region], object]) -> None:
        """An array that ops use is read at each call. Of any other, Python may have read values."""
        self._contents = [
            (one, contents)
            for one, contents in self._contents
            if not ((region := _region(one)) and is_captured(region))
        ]
        is_small = len(self._parts) <= _MOST_PARTS + _PARTS_PER_STEP * steps
        self._is_usable = is_small and all(contents is not None for _, contents in self._contents)

    def matches(self, arguments: Sequence[object]) -> bool:
        if not self._is_usable or _walk(arguments)[0] != self._parts:
            return False
        return all(_contents(one) == contents for one, contents in self._contents)


def _walk(roots: Sequence[object]) -> tuple[list[object], object, list[Array]]:
    """All that they hold as a flat list; what keeps the ids in that valid; and their arrays."""
    parts: list[object] = []
    seen: dict[int, tuple[int, object]] = {}
    arrays, pending = [], list[Array](roots)
    while pending:
        item = pending.pop()
        if (kind := type(item)) in ATOMS:
            parts += kind, item
            continue
        if kind is float:
            parts.append(item.hex())
            continue
        if kind is not np.ndarray and issubclass(kind, Traced):
            kind = type(item := getattr(item, "_origin", item))
        if (earlier := seen.get(id(item))) is not None:
            parts.append(earlier[0])
            continue
        seen[id(item)] = len(seen), item
        if issubclass(kind, np.ndarray):
            parts += id(item), item.shape, item.strides, id(item.dtype)
            arrays.append(item)
        elif kind is Tensor or (hasattr(kind, "__dlpack__") and is_foreign(item)):
            parts.append(id(item))
            arrays.append(item)
        elif issubclass(kind, _NAMED) or str(kind.__module__).partition(".")[0] in _CLOSED:
            parts.append(id(item))
        else:
            held = _held(item)
            parts += kind, len(held)
            pending += held
    return parts, seen, arrays


def _held(item: Array) -> list[object]:
    kind = type(item)
    if kind is dict:
        return [*item, *item.values()]
    if kind is types.FunctionType:  # its globals are not its own
        return [id(item), item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
    attributes = getattr(item, "__dict__", None)  # first, since reading it changes the referents
    held = [one for one in gc.get_referents(item) if one is not kind and one is not attributes]
    if attributes is not None:
        held.append(attributes)
    if issubclass(kind, dict):
        held += item
    elif issubclass(kind, bytearray | array.array | np.generic):
        held.append(np.asarray(item).tobytes())
    elif issubclass(kind, int | float | str | bytes) or not (held or isinstance(item, tuple)):
        held.append(repr(item))  # all that shows of a state which is kept in C
    return held


def _region(one: Array) -> Region | None:
    """None if its memory cannot be read."""
    library, external = library_of(one), external_of(one)
    try:
        if (external and external.has_moved()) or library.key(one) is None:
            return None
        return library.region(one)
    except (TypeError, ValueError, RuntimeError, NotImplementedError):
        return None


def _contents(one: Array) -> object:
    """What changes with an array's values; None if that cannot be had quickly."""
    if not isinstance(one, np.ndarray):
        region = _region(one)
        if region is None or library_of(one).describe(one, "").device != HOST:
            return None
        one = region.buffer
    return checksum(one) if one.nbytes <= _MOST_BYTES and not one.dtype.hasobject else None
