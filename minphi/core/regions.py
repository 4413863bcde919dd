"""Stretches of memory, and noticing when an op overwrites one that someone has put aside."""

import itertools
import weakref
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.meta import TensorMeta

clock = itertools.count()  # orders traces, and the watches made during them
_MOST_WORK = 1000  # of NumPy's exact test, beyond which two views are taken to overlap


class AddressSpace:
    """A device's memory, or a program's value that has none yet."""

    def __init__(self) -> None:
        # Empty unless a gradient is pending, so an in-place op usually does no more than test it.
        self.watches: dict[int, tuple[int, int, weakref.ref[Watch]]] = {}


@cache  # one for each device
def address_space(device: str) -> AddressSpace:
    return AddressSpace()


class Region(NamedTuple):
    space: AddressSpace
    low: int
    high: int
    buffer: Buffer = None

    def overlaps(self, other: "Region") -> bool:
        if self.space is not other.space or max(self.low, other.low) >= min(self.high, other.high):
            return False
        if isinstance(self.buffer, np.ndarray) and isinstance(other.buffer, np.ndarray):
            return np.may_share_memory(self.buffer, other.buffer, _MOST_WORK)  # type: ignore[arg-type]
        return True

    def note_write(self, writer: str, since: int = 0) -> None:
        """A write that is only being recorded concerns just the watches made `since` that began."""
        for made, (low, high, reference) in self.space.watches.copy().items():
            if low < self.high and self.low < high and made >= since:
                watch = reference()
                if watch and watch.region.overlaps(self):
                    watch.writer = watch.writer or writer


def region_at(meta: TensorMeta, buffer: Buffer) -> Region:
    if meta.is_number:
        return Region(address_space(meta.device), 0, 0)
    start, (low, high) = get_backend(meta.device).address(buffer), meta.byte_span()
    return Region(address_space(meta.device), start + low, start + high, buffer)


class Watch:
    def __init__(self, region: Region, version: Callable[[], int]) -> None:
        """`version` counts the writes that another library makes."""
        self.region, self._version, self._first_version = region, version, version()
        self.writer: str | None = None
        made, watches = next(clock), region.space.watches
        watches[made] = region.low, region.high, weakref.ref(self, lambda _: watches.pop(made, 0))

    @property
    def overwritten_by(self) -> str | None:
        return self.writer or (None if self._version() == self._first_version else "another op")
