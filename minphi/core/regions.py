"""Stretches of memory, and noticing when an op overwrites one that someone has put aside."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.locks import module_lock
from minphi.core.meta import TensorMeta

clock = itertools.count()  # orders traces, and the watches made during them
_MOST_WORK = 1000  # of NumPy's exact test, beyond which two views are taken to overlap
MOST_SCANNED = 8  # regions; an index pays only for more
Key = TypeVar("Key")

_indexing = module_lock(fork_waits=True)


class AddressSpace:
    """A device's memory, or a program's value that has none yet."""

    def __init__(self) -> None:
        # Empty unless a gradient is pending, so an in-place op usually does no more than test it.
        self.watches: dict[int, tuple[int, int, weakref.ref[Watch]]] = {}
        # A watch may die on any thread at any time, so only a write touches the index.
        self._unindexed: dict[int, None] = {}
        self._index: RegionIndex[int] | None = None

    def _forget(self, made: int) -> None:
        self.watches.pop(made, None)
        self._unindexed.pop(made, None)

    def _watches_near(self, region: "Region") -> list[int]:
        if len(self.watches) <= MOST_SCANNED:
            return list(self.watches)
        with _indexing:
            index, self._index = self._index, None  # so that an interruption leaves none half made
            fresh = list(self._unindexed)
            if index is None or index.added > 2 * len(self.watches):
                index, fresh = RegionIndex(), list(self.watches)
            for made in fresh:
                self._unindexed.pop(made, None)
                if (entry := self.watches.get(made)) and (watch := entry[2]()):
                    index.add(watch.region, made)
            near = index.near(region, self.watches.__contains__)
            self._index = index
        return near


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
        space = self.space
        for made in space._watches_near(self):
            entry = space.watches.get(made)
            if entry and entry[0] < self.high and self.low < entry[1] and made >= since:
                watch = entry[2]()
                if watch and watch.region.overlaps(self):
                    watch.writer = watch.writer or writer
                    space._forget(made)

    def _stripes(self) -> tuple[int, int, int]:
        """A period, and the range within each period outside which it has no bytes."""
        array = self.buffer
        if not isinstance(array, np.ndarray) or array.flags.forc:
            return 1, 0, 1
        period, width = 0, array.itemsize
        for step, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
            if step <= width:
                width += step * (size - 1)
            elif size > 1:
                period = math.gcd(period, step)
        return (period, self.low % period, self.low % period + width) if period else (1, 0, 1)


class _Grid(dict[int, dict[int, Any]]):
    """Files a range by its length's power of two, in cells of that size."""

    def cell(self, low: int, high: int, empty: Any) -> Any:
        bits = (high - low - 1).bit_length()
        return self.setdefault(bits, {}).setdefault(low >> bits, empty)

    def near(self, low: int, high: int) -> Iterator[Any]:
        for bits, cells in self.items():
            span = range((low >> bits) - 1, ((high - 1) >> bits) + 1)
            for at in span if len(span) < len(cells) else cells:
                if at in span and at in cells:
                    yield cells[at]


class RegionIndex(Generic[Key]):
    """Finds the regions that may overlap one, without visiting the rest. It keeps no buffer.

    Views that interleave, as a matrix's columns do, are told apart by their stripes.
    """

    def __init__(self) -> None:
        self._grids: dict[AddressSpace, _Grid] = {}
        self.added = 0

    def add(self, region: Region, key: Key) -> None:
        period, start, stop = region._stripes()
        periods = self._grids.setdefault(region.space, _Grid()).cell(region.low, region.high, {})
        periods.setdefault(period, _Grid()).cell(start, stop, []).append(key)
        self.added += 1

    def near(self, region: Region, keep: Callable[[Key], bool] | None = None) -> list[Key]:
        """Those that it meets are dropped, if `keep` refuses them."""
        found: list[Key] = []
        own, start, stop = region._stripes()
        for periods in self._grids.get(region.space, _Grid()).near(region.low, region.high):
            for period, grid in periods.items():
                ranges = [(0, period)]
                if period == own > 1:
                    ranges = [(start + shift, stop + shift) for shift in (-period, 0, period)]
                for keys in itertools.chain.from_iterable(itertools.starmap(grid.near, ranges)):
                    if keep:
                        keys[:] = filter(keep, keys)
                    found += keys
        return found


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
        made, space = next(clock), region.space
        reference = weakref.ref(self, lambda _: space._forget(made))
        space.watches[made] = region.low, region.high, reference
        space._unindexed[made] = None

    @property
    def overwritten_by(self) -> str | None:
        return self.writer or (None if self._version() == self._first_version else "another op")
