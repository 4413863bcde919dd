"""One NVIDIA GPU."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np
from numpy.typing import NDArray

from minphi.backends.cpu import address_of
from minphi.backends.cuda.array import DeviceArray
from minphi.backends.cuda.driver import Context, checked, cu
from minphi.backends.cuda.sharing import ExternalStream, SharedMemory
from minphi.backends.cuda.stream import CudaEvent, Stream
from minphi.backends.pool import Pool
from minphi.core.backend import Backend, DeviceModel, Memory, UnfitDeviceError
from minphi.core.errors import DeviceError
from minphi.core.meta import TensorMeta, device_index

OLDEST_CAPABILITY = (7, 5)
_MOST_RETIRED = 1024
_MOST_RETIRED_BYTES = 256 << 20
_LEGACY, _PER_THREAD = 1, 2  # CUDA's handles for stream 0, and for each thread's own default


def _key(handle: int) -> object:
    return (handle, threading.get_ident()) if handle == _PER_THREAD else handle


class _PerThread(threading.local):
    def __init__(self, stream: Stream) -> None:
        self.stream = stream


class CudaBackend(Backend):
    def __init__(self, index: int) -> None:
        super().__init__("GPU", index)
        self.context = context = Context(index)
        major, minor = (context.attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        self.capability = major, minor
        self.multiprocessors = context.attribute("MULTIPROCESSOR_COUNT")
        if self.capability < OLDEST_CAPABILITY or not context.attribute("MEMORY_POOLS_SUPPORTED"):
            raise UnfitDeviceError(
                f"{self.device} is unusable: minphi needs sm_75 or later with stream-ordered "
                f"memory, and this is {self.describe()}; use another GPU, or device='cpu'"
            )
        context.retain()
        # Stream 0 is also the default of PyTorch, CuPy and Numba, so their work stays in order.
        self._streams: dict[object, Stream] = dict.fromkeys((0, _LEGACY), Stream(context, 0))
        # Both tables are bounded because CUDA reuses handles; see `Stream.claim`.
        self._external: dict[object, Stream] = {}
        self.thread = _PerThread(self._streams[0])

    @property
    def pool(self) -> Pool:
        return self.thread.stream.pool

    def stream(self, handle: int) -> Stream:
        key = _key(handle)
        return self._streams.get(key) or self._streams.setdefault(key, Stream(self.context, handle))

    def external_stream(self, handle: int, allocate: Callable[[str, int], Memory]) -> Stream:
        """Another library's stream, whose memory comes from `allocate(device, nbytes)`."""
        key = _key(handle), allocate
        if (stream := self._external.get(key)) is None:
            stream = self._external[key] = ExternalStream(
                self.stream(handle), partial(allocate, self.device)
            )
        return stream

    def use_stream(self, handle: int) -> AbstractContextManager[Stream]:
        return self.using(self.stream(handle))

    @contextmanager
    def using(self, stream: Stream) -> Iterator[Stream]:
        """Runs this thread's ops on another stream. The caller orders it against the others."""
        stream.claim()
        previous, self.thread.stream = self.thread.stream, stream
        try:
            yield stream
        finally:
            self.thread.stream = previous

    def is_current(self, handle: int) -> bool:
        return (handle or _LEGACY) == (self.thread.stream.handle or _LEGACY)

    def follow(self, handle: int) -> None:
        """Makes our stream wait for the work queued so far on another."""
        self.stream(handle).precede(self.current_stream())

    def shared(
        self, memory: Memory, nbytes: int, writeable: bool = True, stream: int | None = None
    ) -> Memory:
        """`memory`, made safe to use on any stream until the result dies. `stream` is its own."""
        self.context.retire_dropped()
        count, held = len(self.context.retired), self.context.retired_bytes
        if (count > _MOST_RETIRED or held > _MOST_RETIRED_BYTES) and self._may_wait(stream):
            self.synchronize()
        if isinstance(memory, SharedMemory):
            return memory
        return SharedMemory(self.context, memory, nbytes, writeable and memory.writeable)

    def _may_wait(self, stream: int | None) -> bool:
        """A wait would break any capture, and the caller's stream may not be ours yet."""
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        handles, index = [self.current_stream(), stream], device_index(self.device)
        if torch and torch.cuda.is_initialized():
            handles.append(torch.cuda.current_stream(index).cuda_stream)
        if cupy:
            handles.append(cupy.cuda.get_current_stream(index).ptr)
        return not any(self.stream(handle).is_capturing() for handle in handles if handle)

    def sibling(self, index: int) -> Backend:
        return CudaBackend(index)

    def allocate(self, nbytes: int) -> Memory:
        return self.pool.take(self.pool.size_class(nbytes))

    def allocator(self, meta: TensorMeta) -> Callable[[], Memory]:
        size, thread = self.pool.size_class(meta.nbytes), self.thread
        return lambda: thread.stream.pool.take(size)

    def copy_to_device(self, pointer: int, source: NDArray[np.uint8]) -> None:
        if self.is_capturing():
            raise DeviceError("cannot copy from the host during graph capture; copy before it")
        host, stream = address_of(source), self.current_stream()
        self.context.call(cu.cuMemcpyHtoDAsync, pointer, host, source.nbytes, stream)
        # The driver stages pageable memory before it returns, but reads pinned memory later.
        memory_type = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
        if self.context.call(cu.cuPointerGetAttributes, 1, [memory_type], host)[0]:
            self.thread.stream.synchronize()

    def copy_to_host(self, target: NDArray[np.uint8], pointer: int) -> None:
        host, stream = address_of(target), self.current_stream()
        self.context.call(cu.cuMemcpyDtoHAsync, host, pointer, target.nbytes, stream)
        self.thread.stream.synchronize()

    def expose(self, buffer: Memory, meta: TensorMeta) -> DeviceArray:
        return DeviceArray(buffer, meta)

    @contextmanager
    def activated(self) -> Iterator[None]:
        with self.context.current(), self.thread.stream.current_in_cupy():
            yield

    def kernel_stream(self) -> object:
        return self.thread.stream.for_numba

    def mark(self) -> CudaEvent:
        return CudaEvent(self.context, self.current_stream())

    def seconds_between(self, start: CudaEvent, stop: CudaEvent) -> float:
        return stop.seconds_since(start)

    def current_stream(self) -> int:
        return self.thread.stream.handle

    def precede(self, stream: int) -> None:
        self.thread.stream.precede(stream)

    def is_capturing(self) -> bool:
        return self.thread.stream.is_capturing()

    def synchronize(self) -> None:
        self.context.synchronize()

    def release_memory(self) -> None:
        self.synchronize()
        released = []
        for stream in list(self._streams.values()):
            stream.pool.trim()
            released += stream.take_released()
        if released:  # their streams may be gone, so they are freed on ours once all work is done
            self.synchronize()
            for pointer in released:
                self.context.call(cu.cuMemFreeAsync, pointer, 0)
        self.synchronize()  # the driver hands freed blocks back to the system at this point

    def device_model(self) -> DeviceModel:
        name = checked(cu.cuDeviceGetName, 128, self.context.device).split(b"\0")[0].decode()
        return DeviceModel(name, self.multiprocessors)

    def describe(self) -> str:
        name = self.device_model().name
        gibibytes = checked(cu.cuDeviceTotalMem, self.context.device) / 2**30
        major, minor = divmod(checked(cu.cuDriverGetVersion) // 10, 100)
        architecture = "sm_{}{}".format(*self.capability)
        return f"{name}, {architecture}, {gibibytes:.0f} GiB, CUDA driver {major}.{minor}"
