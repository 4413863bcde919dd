"""Two ways to time the device apart from the host. A run uses one of them for every peer."""

import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.driver import cu
from minphi.backends.cuda.launch import launcher
from minphi.bench.peers import Peer, Step
from minphi.bench.timing import Timing, Trial
from minphi.kernels.compile.cuda import load_cubin


class QueuedTrial(Trial):
    """Queues the batch behind a delay, so that neither the device nor the host waits."""

    def __init__(self, peer: Peer, step: Step, input_sets: Sequence[Sequence[Any]]) -> None:
        super().__init__(peer, step, input_sets)
        self._hold_seconds = min(2 * self._rough_seconds * (self._calls + 1), 0.02)

    def sample(self) -> Timing:
        if self._calls > 1:
            self._wall(2 * self._calls)  # the other peers have had the host's caches meanwhile
        return self._time(self.peer.stream, lambda: self._call(1), lambda: self._call(self._calls))

    def _time(self, stream: int, warm_up: Callable[[], Any], batch: Callable[[], Any]) -> Timing:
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
            self.peer.wait(self._outputs)
            if was_held:
                device = call(cu.cuEventElapsedTime, start, stop) / 1e3
                return Timing(device / self._calls, host / self._calls)
            self._hold_seconds *= 2
        raise RuntimeError("it waits for the GPU during a call, so its device time cannot be told")


class GraphTrial(QueuedTrial):
    """Replays the batch as a CUDA graph. Host time is still that of ordinary calls."""

    def __init__(self, peer: Peer, step: Step, input_sets: Sequence[Sequence[Any]]) -> None:
        super().__init__(peer, step, input_sets)
        call, self._stream = self._backend.context.call, _capture_stream(self._backend, peer.name)
        with peer.use_stream(self._stream):
            # The stream's memory pool fills now: nothing may be allocated during the capture.
            self._wall(2 * len(input_sets) + 1)
            call(cu.cuStreamBeginCapture, self._stream, cu.CUstreamCaptureMode(0))
            try:
                self._call(self._calls)
            finally:
                graph = call(cu.cuStreamEndCapture, self._stream)
        self._graph = call(cu.cuGraphInstantiate, graph, 0)

    def sample(self) -> Timing:
        def replay() -> None:
            self._backend.context.call(cu.cuGraphLaunch, self._graph, self._stream)

        return Timing(self._time(self._stream, replay, replay).device, super().sample().host)


@cache
def _instruments(backend: CudaBackend) -> tuple[Callable[..., None], Any, Any]:
    cubin = load_cubin("minphi.bench.delay_code:build", None, backend.capability)
    start, stop = (backend.context.call(cu.cuEventCreate, 0) for _ in range(2))
    return launcher(backend, cubin, (1, 1), 1, "q", b""), start, stop


@cache
def _capture_stream(backend: CudaBackend, peer: str) -> int:
    return int(backend.context.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
