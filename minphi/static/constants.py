"""Arrays that a traced function uses without being given them.

A program reads and writes a captured array where it lies, as the function would. But an array that
the function made for itself is new at every call, so the program must restore it each time.
"""

import gc
import sys
from collections.abc import Collection

import numpy as np

from minphi.backends.cpu import address_of, array_over
from minphi.core.backend import Buffer, Memory
from minphi.core.devices import get_backend
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.dispatch.host_arrays import host_meta
from minphi.static.steps import Role, Step, Value

_SAMPLED = 4096  # elements of a constant that are compared, to notice a change


class Constants:
    def __init__(self) -> None:
        self.by_place: dict[tuple[TensorMeta, int], Value] = {}
        # Each host value's owning array, in a one-item list that is our only reference to it.
        self._owners: dict[Value, list[Buffer]] = {}
        self._boxes: dict[int, list[Buffer]] = {}
        self._samples: dict[Value, bytes] = {}
        self.written_as_arrays: set[Value] = set()  # not as Tensors, whose reads would be noticed

    def value(self, meta: TensorMeta, buffer: Buffer) -> Value:
        if meta.is_number:
            return Value(meta, Role.CONSTANT, buffer)
        place = meta, get_backend(meta.device).address(buffer)
        if meta.device != HOST:
            return self.by_place.setdefault(place, Value(meta, Role.CONSTANT, buffer))
        if place not in self.by_place:
            self.by_place[place] = self._host_value(meta, buffer)
        self._check_unchanged(self.by_place[place])
        return self.by_place[place]

    def _check_unchanged(self, value: Value) -> None:
        sample = value.data.flat[:: value.meta.size // _SAMPLED + 1].tobytes()
        if self._samples.setdefault(value, sample) != sample:
            raise TypeError(
                f"build: NumPy changed a {value.meta} array after an op had used it, which a "
                "program cannot repeat; make a new array instead, or use minphi's in-place ops"
            )

    def renew_private(
        self, steps: list[Step], results: Collection[Value]
    ) -> tuple[list[Step], dict[Value, Value]]:
        """Restores those that are written, and gives a fresh copy for each that is a result."""
        for value in self._owners:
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


def _is_private(box: list[Buffer]) -> bool:
    return bool(box[0].flags.owndata) and _is_unreferenced(box)


def _is_unreferenced(box: list[Buffer]) -> bool:
    """Whether nothing but `box` has kept the array since the function returned."""
    alone = [np.empty(0)]
    return sys.getrefcount(box[0]) == sys.getrefcount(alone[0])
