"""A CUDA stream, with the memory that is only ever reused in its order."""

import sys
from functools import cached_property

from minphi.backends.cuda.driver import Context, cu
from minphi.backends.pool import Pool
from minphi.core.backend import Memory
from minphi.core.errors import DeviceError

# 32-bit words in `Stream.counters`.
COUNTERS = 1 << 16


class Stream:
    def __init__(self, context: Context, handle: int) -> None:
        self._context, self.handle = context, handle
        # A freed block goes straight to the next op on this stream, which runs after its last user.
        self.pool = Pool(self._acquire, self._release, precision=7)

    @cached_property
    def counters(self) -> Memory:
        """Words that are zero between kernels: a kernel that counts in them resets them."""
        memory = self.pool.take(COUNTERS * 4)
        self._context.call(cu.cuMemsetD32Async, memory.pointer, 0, COUNTERS, self.handle)
        return memory

    def is_capturing(self) -> bool:
        return bool(self.handle and self._context.call(cu.cuStreamIsCapturing, self.handle))

    def synchronize(self) -> None:
        self._context.call(cu.cuStreamSynchronize, self.handle)

    def precede(self, other: int) -> None:
        call = self._context.call
        event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            call(cu.cuEventRecord, event, self.handle)
            call(cu.cuStreamWaitEvent, other, event, 0)
        finally:
            call(cu.cuEventDestroy, event)

    def _acquire(self, size: int) -> int:
        if self.is_capturing():
            # The block would exist only while the graph runs, yet would end up in the pool.
            raise DeviceError("cannot allocate during graph capture; run the ops once before it")
        if size <= self._context.call(cu.cuDeviceTotalMem, self._context.device):
            for _attempt in range(2):
                try:
                    return int(self._context.call(cu.cuMemAllocAsync, size, self.handle))
                except MemoryError:
                    self.pool.trim()
                    self.synchronize()
        raise MemoryError(f"cannot allocate {size:,} bytes on the GPU")

    def _release(self, pointer: int) -> None:
        if not sys.is_finalizing():
            self._context.call(cu.cuMemFreeAsync, pointer, self.handle)
