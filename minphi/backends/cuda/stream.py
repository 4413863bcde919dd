"""A CUDA stream, with the memory that is only ever reused in its order."""

import sys
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property

from minphi.backends.cuda.driver import Context, DriverFunction, checked, cu
from minphi.backends.pool import Pool
from minphi.core.errors import DeviceError


class CudaEvent:
    """A point in a stream."""

    def __init__(self, context: Context, stream: int, flags: int = 0) -> None:
        self._context = context
        with context.current():
            self.handle = checked(cu.cuEventCreate, flags)
            weakref.finalize(self, cu.cuEventDestroy, self.handle).atexit = False
            checked(cu.cuEventRecord, self.handle, stream)

    def seconds_since(self, start: "CudaEvent") -> float:
        with self._context.current():
            checked(cu.cuEventSynchronize, start.handle)
            checked(cu.cuEventSynchronize, self.handle)
            return float(checked(cu.cuEventElapsedTime, start.handle, self.handle)) / 1e3


class Stream:
    """Its owner may destroy it at any time, so the handle is used only during that owner's call."""

    def __init__(self, context: Context, handle: int) -> None:
        self._context, self.handle = context, handle
        self.launch: DriverFunction = cu.cuLaunchKernelEx  # a graph's recorder puts its own here
        # A freed block goes straight to the next op on this stream, which runs after its last user.
        self.pool = Pool(self._acquire, self._release, precision=7)
        self._id: int | None = None
        self._released: list[int] = []  # by the pool, but not yet given to the driver

    def claim(self) -> bool:
        """Makes what is kept under this handle safe to use. False under capture, when none runs.

        CUDA gives a destroyed stream's handle to a new one, even while the old one has work left.
        """
        if not self.handle:
            return True
        if self.is_capturing():  # which asking for the id would break
            return False
        if (now := int(self._context.call(cu.cuStreamGetId, self.handle))) != self._id:
            if self._id is not None:
                self._context.synchronize()
            self._id = now
        return True

    def is_capturing(self) -> bool:
        return bool(self.handle and self._context.call(cu.cuStreamIsCapturing, self.handle))

    def synchronize(self) -> None:
        self._context.call(cu.cuStreamSynchronize, self.handle)

    def precede(self, other: int) -> None:
        event = CudaEvent(self._context, self.handle, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self._context.call(cu.cuStreamWaitEvent, other, event.handle, 0)

    @cached_property
    def for_numba(self) -> object:
        """Numba launches on 0, or on a stream object of its own."""
        if not self.handle:
            return 0
        from numba import cuda

        return cuda.external_stream(self.handle)

    def current_in_cupy(self) -> AbstractContextManager[object]:
        cupy = sys.modules.get("cupy")
        if cupy is None or cupy.cuda.get_current_stream().ptr == self.handle:
            return nullcontext()
        if not self.handle:
            return cupy.cuda.Stream.null  # type: ignore[no-any-return]
        if hasattr(cupy.cuda.Stream, "from_external"):
            return cupy.cuda.Stream.from_external(self)  # type: ignore[no-any-return]
        return cupy.cuda.ExternalStream(self.handle)  # type: ignore[no-any-return]

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def _acquire(self, size: int) -> int:
        if self.is_capturing():
            # The block would exist only while the graph runs, yet would end up in the pool.
            raise DeviceError("cannot allocate during graph capture; run the ops once before it")
        if size <= self._context.call(cu.cuDeviceTotalMem, self._context.device):
            for _attempt in range(2):
                self._free(self.take_released())
                try:
                    return int(self._context.call(cu.cuMemAllocAsync, size, self.handle))
                except MemoryError:
                    self._context.synchronize()
                    self.pool.trim()
                    self._free(self.take_released())
                    self.synchronize()
        raise MemoryError(f"cannot allocate {size:,} bytes on the GPU")

    def _release(self, pointer: int) -> None:
        if self.handle:  # which may be dead by now
            self._released.append(pointer)
        elif not sys.is_finalizing():
            self._free([pointer])

    def take_released(self) -> list[int]:
        pointers = []
        with suppress(IndexError):  # another thread was quicker
            while self._released:
                pointers.append(self._released.pop())
        return pointers

    def _free(self, pointers: list[int]) -> None:
        for pointer in pointers:
            self._context.call(cu.cuMemFreeAsync, pointer, self.handle)
