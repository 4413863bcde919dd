"""Two ways to time the device apart from the host. A run uses one of them for every peer."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import cast

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.driver import cu
from minphi.backends.cuda.launch import launcher
from minphi.bench.expressions import ArrayFunction, PeerArrays
from minphi.bench.peers import Peer
from minphi.bench.timing import Timing, Trial
from minphi.core.devices import get_backend
from minphi.kernels.compile.cuda import load_cubin


class QueuedTrial(Trial):
    """Queues the batch behind a delay, so that neither the device nor the host waits."""

    def __init__(self, peer: Peer, function: ArrayFunction, sets: Sequence[PeerArrays]) -> None:
        super().__init__(peer, function, sets)
        self._backend = cast(CudaBackend, get_backend(peer.device))
        self._hold_seconds = min(2 * self._rough_seconds * (self._calls + 1), 0.02)

    def sample(self) -> Timing:
        if self._calls > 1:
            self.wall(2 * self._calls)  # the other peers have had the host's caches meanwhile
        return self._time(self.peer.stream, lambda: self.call(1), lambda: self.call(self._calls))

    def _time(self, stream: int, warm_up: Callable[[], None], batch: Callable[[], None]) -> Timing:
        backend, call = self._backend, self._backend.context.call
        delay, start, stop = _instruments(backend)
        for _attempt in range(6):
            with backend.use_stream(stream):
                delay([int(self._hold_seconds * 1e9)])
            warm_up()
            call(cu.cuEventRecord, start, stream)
            began = time.perf_counter()
            batch()
            host = time.perf_counter() - began
            call(cu.cuEventRecord, stop, stream)
            was_held = cu.cuEventQuery(start)[0] == cu.CUresult.CUDA_ERROR_NOT_READY
            backend.synchronize()
            self.peer.wait(list(self._outputs))
            if was_held:
                device = call(cu.cuEventElapsedTime, start, stop) / 1e3
                return Timing(device / self._calls, host / self._calls)
            self._hold_seconds *= 2
        raise RuntimeError("it waits for the GPU during a call, so its device time cannot be told")


class GraphTrial(QueuedTrial):
    """Replays the batch as a CUDA graph. Host time is still that of ordinary calls."""

    def __init__(self, peer: Peer, function: ArrayFunction, sets: Sequence[PeerArrays]) -> None:
        super().__init__(peer, function, sets)
        call, self._stream = self._backend.context.call, _capture_stream(self._backend, peer.name)
        with peer.use_stream(self._stream):
            # The stream's memory pool fills now: nothing may be allocated during the capture.
            self.wall(2 * len(sets) + 1)
            call(cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode(0))
            try:
                self.call(self._calls)
            finally:
                graph = call(cu.cuStreamEndCapture, self._stream)
        executable = call(cu.cuGraphInstantiate, graph, 0)
        self._replay = partial(call, cu.cuGraphLaunch, executable, self._stream)

    def sample(self) -> Timing:
        replayed = self._time(self._stream, self._replay, self._replay)
        return Timing(replayed.device, super().sample().host)


@lru_cache(maxsize=16)
def _instruments(backend: CudaBackend) -> tuple[Callable[..., None], object, object]:
    cubin = load_cubin("minphi.bench.delay_code:build", None, backend.capability)
    start, stop = (backend.context.call(cu.cuEventCreate, 0) for _ in range(2))
    return launcher(backend, cubin, (1, 1), 1, "q", b""), start, stop


@lru_cache(maxsize=16)
def _capture_stream(backend: CudaBackend, peer: str) -> int:
    return int(backend.context.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
