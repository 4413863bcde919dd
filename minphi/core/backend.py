"""The interface between the dispatcher and a device."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minphi.core.errors import DeviceError
from minphi.core.meta import TensorMeta

# A tensor's data: a NumPy array on the CPU and a `Memory` on any other device.
Buffer: TypeAlias = Any


class UnfitDeviceError(DeviceError):
    """One device cannot be used, though the next of its backend may be."""


class DeviceModel(NamedTuple):
    """A device, as a kernel's conditions see it. Tuning holds for devices of one name."""

    name: str
    multiprocessors: int  # on the CPU, threads


class Memory:
    """A device address, and the object whose life keeps it valid."""

    __slots__ = ("owner", "pointer")
    writeable = True

    def __init__(self, pointer: int, owner: object = None) -> None:
        self.pointer = pointer
        self.owner = owner


def is_writeable(buffer: Buffer) -> bool:
    return bool(buffer.flags.writeable if isinstance(buffer, np.ndarray) else buffer.writeable)


class Backend(ABC):
    """One device. The three abstract methods are enough to run every op, by CPU fallback."""

    def __init__(self, name: str, index: int = 0) -> None:
        self.name = name.upper()
        self.device = f"{name.lower()}:{index}" if index else name.lower()

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory:
        """Uninitialised memory, freed when the result is garbage. Raises MemoryError."""

    @abstractmethod
    def copy_to_device(self, pointer: int, source: NDArray[np.uint8]) -> None:
        """`source` may be changed or freed as soon as this returns."""

    @abstractmethod
    def copy_to_host(self, target: NDArray[np.uint8], pointer: int) -> None:
        """Returns once `target` holds the bytes."""

    def sibling(self, index: int) -> "Backend":
        """Another device of this backend, as in "gpu:1"."""
        raise DeviceError(f"{self.name} has no device {index}; use {self.device!r}")

    def allocator(self, meta: TensorMeta) -> Callable[[], Buffer]:
        """A function that makes an uninitialised buffer for a dense tensor."""
        return partial(self.allocate, meta.nbytes)

    def address(self, buffer: Buffer) -> int:
        pointer: int = buffer.pointer
        return pointer

    def expose(self, buffer: Buffer, meta: TensorMeta) -> Any:
        """The object that a plain kernel receives for a tensor."""
        return buffer

    def activated(self) -> AbstractContextManager[Any]:
        """Makes this the current device while a plain kernel runs."""
        return nullcontext()

    def current_stream(self) -> Any:
        return None

    def kernel_stream(self) -> Any:
        """What a plain kernel finds in `ctx.stream`."""
        return self.current_stream()

    def mark(self) -> Any:
        """The moment when the work queued so far is done, for `seconds_between`."""
        self.synchronize()
        return time.perf_counter()

    def seconds_between(self, start: Any, stop: Any) -> float:
        return float(stop - start)

    def precede(self, stream: int) -> None:
        """Makes another library's stream wait for the work queued so far."""
        self.synchronize()

    def is_capturing(self) -> bool:
        """Whether work is being recorded into a graph instead of run."""
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Waits for all work on the device."""

    def release_memory(self) -> None:  # noqa: B027
        """Gives cached, unused memory back to the system."""

    def describe(self) -> str:
        return type(self).__name__

    def device_model(self) -> DeviceModel:
        return DeviceModel(self.describe(), 1)
