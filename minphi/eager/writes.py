"""Notices when one of our in-place ops overwrites memory that someone has put aside."""

import weakref
from typing import Any, NamedTuple

import numpy as np

from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.meta import TensorMeta
from minphi.eager.foreign import lender_of
from minphi.eager.tracing import Traced, buffer_of, clock, meta_of

# Empty unless a gradient is pending, so an in-place op usually does no more than test it.
WATCHES: dict[int, tuple[int, int, "weakref.ref[Watch]"]] = {}
_MOST_WORK = 1000  # of NumPy's exact test, beyond which two views are taken to overlap


class Region(NamedTuple):
    space: object  # a device, or a value of a program that has no memory yet
    low: int
    high: int
    buffer: Buffer = None

    def overlaps(self, other: "Region") -> bool:
        if self.space != other.space or max(self.low, other.low) >= min(self.high, other.high):
            return False
        if isinstance(self.buffer, np.ndarray):
            return np.may_share_memory(self.buffer, other.buffer, _MOST_WORK)  # type: ignore[arg-type]
        return True


def region_at(meta: TensorMeta, buffer: Buffer) -> Region:
    if meta.is_number:
        return Region(None, 0, 0)
    start, (low, high) = get_backend(meta.device).address(buffer), meta.byte_span()
    return Region(meta.device, start + low, start + high, buffer)


def region_of(operand: Any) -> Region:
    if isinstance(operand, Traced):
        region: Region = operand._region()  # type: ignore[attr-defined]
        return region
    return region_at(meta_of(operand), buffer_of(operand))


class Watch:
    def __init__(self, operand: Any) -> None:
        self.region = region_of(operand)
        self.writer: str | None = None
        self._lender = lender_of(operand)
        self._version = self._lenders_version()
        made, watches = next(clock), WATCHES
        reference = weakref.ref(self, lambda _: watches.pop(made, None))
        watches[made] = self.region.low, self.region.high, reference

    @property
    def overwritten_by(self) -> str | None:
        return self.writer or (None if self._version == self._lenders_version() else "another op")

    def _lenders_version(self) -> int:
        return self._lender.adapter.version(self._lender.array) if self._lender else 0


def note_write(region: Region, writer: str, since: int = 0) -> None:
    """A write that is only being recorded concerns just the watches made `since` that began."""
    _, start, stop, _ = region
    for made, (low, high, reference) in WATCHES.copy().items():
        if low < stop and start < high and made >= since:
            watch = reference()
            if watch and watch.region.overlaps(region):
                watch.writer = watch.writer or writer
