"""Times a batch of calls that rotate over several sets of inputs, and counts their memory."""

import gc
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice, product
from statistics import median
from typing import NamedTuple

from minphi.bench.expressions import ArrayFunction, PeerArrays
from minphi.bench.peers import Peer
from minphi.core.devices import get_backend

# JAX blocks the host once 32 computations are queued, and a call can be two.
_MOST_CALLS = 14
_BATCH_SECONDS = 0.05
_SETTLE_SECONDS = 0.03  # until the last library's threads stop spinning
_SLOW_SECONDS = 0.05  # a call this slow is sampled only three times
Figures = dict[str, float]


class Timing(NamedTuple):
    device: float  # both in seconds a call
    host: float


class Rotation:
    """No call has the last one's inputs. Each set keeps its outputs, so those rotate too."""

    def __init__(self, peer: Peer, function: ArrayFunction, sets: Sequence[PeerArrays]) -> None:
        self.peer, self._function, self._sets = peer, function, cycle(sets)
        self._outputs: deque[PeerArrays] = deque(maxlen=len(sets))

    def call(self, count: int) -> None:
        for inputs in islice(self._sets, count):
            self._outputs.append(self._function(*inputs))

    def wall(self, count: int) -> Timing:
        """By the wall clock, with one wait for the device at the end."""
        start = time.perf_counter()
        for inputs in islice(self._sets, count):
            self._outputs.append(outputs := self._function(*inputs))
            self.peer.wait(outputs)
        get_backend(self.peer.device).synchronize()
        return Timing(seconds := (time.perf_counter() - start) / count, seconds)


class Trial(Rotation):
    """One peer on one workload, by the wall clock."""

    def __init__(self, peer: Peer, function: ArrayFunction, sets: Sequence[PeerArrays]) -> None:
        super().__init__(peer, function, sets)
        self.wall(1)
        self._rough_seconds = self.wall(1).device
        self._calls = max(min(int(_BATCH_SECONDS / self._rough_seconds), _MOST_CALLS), 1)
        if self._calls > 1:
            self.wall(len(sets) + 1)

    def sample(self) -> Timing:
        time.sleep(_SETTLE_SECONDS)
        if self._calls > 1:
            self.wall(1)  # wakes this library's threads
        return self.wall(self._calls)


def medians(samplers: Mapping[str, Callable[[], Timing]], rounds: int) -> tuple[Figures, Figures]:
    """Device and host µs. The samplers take turns, so that a busy spell falls on all of them."""
    samples: dict[str, list[Timing]] = {name: [] for name in samplers}
    for turn, (name, sample) in product(range(rounds), samplers.items()):
        if turn < 3 or min(samples[name]).device < _SLOW_SECONDS:
            samples[name].append(sample())
    device = {name: median(t.device for t in taken) * 1e6 for name, taken in samples.items()}
    return device, {name: median(t.host for t in taken) * 1e6 for name, taken in samples.items()}


def watch_memory(device: str) -> Callable[[], int]:
    """A function that gives the most bytes taken from the device's pool from now on."""
    pool = get_backend(device).pool  # type: ignore[attr-defined]
    gc.collect()
    pool.reset_peak()
    before = pool.usage().in_use
    return lambda: pool.usage().peak - before
