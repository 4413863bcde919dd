"""Times a batch of calls that rotate over several sets of inputs."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from minphi.bench.peers import Peer, Step
from minphi.core.devices import get_backend

# JAX blocks the host once 32 computations are queued, and a call can be two.
_MOST_CALLS = 14
_BATCH_SECONDS = 0.05


class Timing(NamedTuple):
    """Seconds a call."""

    device: float
    host: float


class Trial:
    """One peer on one workload, by the wall clock. Each set keeps its outputs, so those rotate."""

    def __init__(self, peer: Peer, step: Step, input_sets: Sequence[Sequence[Any]]) -> None:
        self.peer, self._step, self._input_sets = peer, step, input_sets
        self._outputs: list[Any] = [None] * len(input_sets)
        self._turn = 0
        self._backend: Any = get_backend(peer.device)
        self._wall(1)
        self._rough_seconds = self._wall(1)
        self._calls = max(min(int(_BATCH_SECONDS / self._rough_seconds), _MOST_CALLS), 1)
        if self._calls > 1:
            self._wall(len(input_sets) + 1)

    def sample(self) -> Timing:
        time.sleep(0.03)  # until the last library's threads stop spinning
        if self._calls > 1:
            self._wall(1)  # and this one's wake up
        seconds = self._wall(self._calls)
        return Timing(seconds, seconds)

    def _call(self, count: int) -> None:
        for _ in range(count):
            self._turn = turn = (self._turn + 1) % len(self._input_sets)
            self._outputs[turn] = self._step(*self._input_sets[turn])

    def _wall(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            self._call(1)
            self.peer.wait(self._outputs[self._turn])
        self._backend.synchronize()
        return (time.perf_counter() - start) / count
