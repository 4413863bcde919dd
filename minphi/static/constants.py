"""Arrays that a traced function uses without being given them.

A program reads and writes a captured array where it lies, as the function would. But an array that
the function made for itself is new at every call, so the program must restore it each time.
"""

import gc
import sys
import zlib
from collections.abc import Collection

import numpy as np

from minphi.backends.cpu import address_of, array_over
from minphi.core.backend import Buffer, Memory
from minphi.core.devices import get_backend
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.core.regions import Region, RegionIndex
from minphi.dispatch.host_arrays import host_meta
from minphi.dispatch.libraries import ExternalArray
from minphi.static.steps import Role, Step, Value

_CHUNK = 1 << 16  # elements of a strided array that are gathered at a time


class Constants:
    def __init__(self) -> None:
        self._by_place: dict[tuple[TensorMeta, int], Value] = {}
        self._index = RegionIndex[Value]()
        # The other libraries' arrays that each value is, by their ids.
        self.externals: dict[Value, dict[int, ExternalArray]] = {}
        # Each host value's owning array, in a one-item list that is our only reference to it.
        self._owners: dict[Value, list[Buffer]] = {}
        self._boxes: dict[int, list[Buffer]] = {}
        self._checksums: dict[Value, int] = {}
        self.written_as_arrays: set[Value] = set()  # not as Tensors, whose reads would be noticed

    def value(
        self, meta: TensorMeta, buffer: Buffer, external: ExternalArray | None = None
    ) -> Value:
        if meta.is_number:
            return Value(meta, Role.CONSTANT, buffer)
        place = meta, get_backend(meta.device).address(buffer)
        if (value := self._by_place.get(place)) is None:
            is_host = meta.device == HOST
            value = (
                self._host_value(meta, buffer) if is_host else Value(meta, Role.CONSTANT, buffer)
            )
            self._by_place[place] = value
            self._index.add(value.region, value)
        if external:
            check_in_place(external, "build: a tensor")
            self.externals.setdefault(value, {}).setdefault(id(external.array), external)
        self._check_unchanged(value)
        return value

    def overlapping(self, region: Region) -> list[Value]:
        return [value for value in self._index.near(region) if value.region.overlaps(region)]

    def _check_unchanged(self, value: Value) -> None:
        array, meta = value.data, value.meta
        if meta.device != HOST:
            if value not in self.externals or get_backend(meta.device).is_capturing():
                return
            array = _downloaded(array, meta)
        if self._checksums.setdefault(value, now := checksum(array)) != now:
            raise TypeError(
                f"build: {'its library' if value in self.externals else 'NumPy'} changed a {meta} "
                "array after an op had used it, which a program cannot repeat; make a new array "
                "instead, or use minphi's in-place ops"
            )

    def renew_private(
        self, steps: list[Step], results: Collection[Value]
    ) -> tuple[list[Step], dict[Value, Value]]:
        """Restores those that are written, and gives a fresh copy for each that is a result."""
        for value, externals in self.externals.items():
            for external in externals.values():
                check_in_place(external, f"build: a {value.meta} array that an op used")
        for value in self._checksums:
            self._check_unchanged(value)
        written = {value for step in steps for value in step.writes} & self._owners.keys()
        returned = [value for value in results if value in self._owners]
        if written or returned:
            gc.collect()
        boxes = {id(box): box for value in written if _is_private(box := self._owners[value])}
        for value in self.written_as_arrays:
            if _is_unreferenced(self._owners[value]):
                raise TypeError(
                    f"build: the function updates a {value.meta} NumPy array of its own in place, "
                    "and NumPy would go on seeing the old values; wrap it with minphi.to_tensor"
                )
        restoring = []
        for (array,) in boxes.values():
            meta = host_meta(array, "build")
            initial = Value(meta, Role.CONSTANT, array.copy("K"))
            restoring.append(Step((initial,), (self.value(meta, array),)))
            del array
        copies = {
            value: Value(dense_meta(value.meta.shape, value.meta.dtype, HOST, value.meta.layout))
            for value in returned
            if _is_private(self._owners[value])
        }
        copying = [Step((value,), (copy,)) for value, copy in copies.items()]
        return restoring + steps + copying, copies

    def _host_value(self, meta: TensorMeta, array: Buffer) -> Value:
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        box = self._boxes.setdefault(id(owner), [owner])
        view = array_over(Memory(address_of(array), box), meta)
        view.flags.writeable = array.flags.writeable
        value = Value(meta, Role.CONSTANT, view)
        self._owners[value] = box
        return value


def check_in_place(external: ExternalArray, where: str) -> None:
    if external.has_moved():
        raise RuntimeError(
            f"{where} now has other memory, or none; pass the array itself as an argument, "
            "or build again"
        )


def checksum(array: Buffer) -> int:
    """Of every element of a host array. A broadcast one is read once."""
    if not array.flags.c_contiguous:
        array = array[tuple([slice(None if step else 1) for step in array.strides])]
    if array.flags.forc:
        return zlib.crc32(array.ravel("K").view(np.uint8))
    total, flags = 0, ["external_loop", "buffered"]
    for chunk in np.nditer(array.view(f"V{array.itemsize}"), flags, buffersize=_CHUNK):  # type: ignore[arg-type]
        total = zlib.crc32(np.ascontiguousarray(chunk).view(np.uint8).data, total)
    return total


def _downloaded(buffer: Buffer, meta: TensorMeta) -> Buffer:
    """With the same strides, so that no kernel runs."""
    backend, low, copy = get_backend(meta.device), meta.byte_span()[0], np.empty(meta.span, "u1")
    if meta.size:
        backend.synchronize()  # its library may have written it on any stream
        backend.copy_to_host(copy, backend.address(buffer) + low)
    return array_over(Memory(address_of(copy) - low, copy), meta)


def _is_private(box: list[Buffer]) -> bool:
    return bool(box[0].flags.owndata) and _is_unreferenced(box)


def _is_unreferenced(box: list[Buffer]) -> bool:
    """Whether nothing but `box` has kept the array since the function returned."""
    alone = [np.empty(0)]
    return sys.getrefcount(box[0]) == sys.getrefcount(alone[0])
