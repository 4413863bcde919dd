"""An op inside `jax.jit`, against the same op on torch tensors, by the wall clock."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from minphi import api
from minphi.bench.expressions import ArrayFunction, PeerArray, PeerArrays
from minphi.bench.peers import Jax, Peer, Torch
from minphi.bench.schema import JobRow
from minphi.bench.timing import Timing, Trial, medians
from minphi.bench.workloads import WrongResultError
from minphi.core.devices import get_backend
from minphi.core.meta import Shape
from minphi.interop.jax import for_jax

ON_TORCH = "on torch tensors"
_CALLS = 40  # in one jitted function, so that its own start and end count for little


class JittedWorkload(NamedTuple):
    id: str
    op: Callable[..., PeerArray]
    shapes: tuple[Shape, Shape]
    number: float


JITTED = (
    JittedWorkload("jax-lerp", api.lerp, ((1 << 24,), (1 << 24,)), 0.01),
    JittedWorkload("jax-rms-norm", api.rms_norm, ((4096, 4096), (4096,)), 1e-6),
)


def measure_jitted(w: JittedWorkload, device: str, rounds: int) -> JobRow:
    def chain(op: Callable[..., PeerArray], x: PeerArray, y: PeerArray) -> PeerArrays:
        for _ in range(_CALLS):
            x = op(x, y, w.number)
        return (x,)

    def on_torch(x: PeerArray, y: PeerArray) -> PeerArrays:
        results = chain(w.op, x, y)
        get_backend(device).synchronize()  # as JAX's results are waited for
        return results

    def sample(trial: Trial) -> Timing:
        return Timing(seconds := trial.sample().device / _CALLS, seconds)

    jax, torch, random = Jax(device), Torch(device), np.random.default_rng(0)
    inputs = [1 + random.random(shape, np.float32) / 8 for shape in w.shapes]
    runs: dict[str, tuple[Peer, ArrayFunction]] = {
        "minphi": (jax, jax.compiled(partial(chain, for_jax(w.op)))),
        ON_TORCH: (torch, on_torch),
    }
    trials, results = {}, []
    for name, (peer, function) in runs.items():
        arrays = list(map(peer.upload, inputs))
        results.append(peer.download(*function(*arrays)))
        trials[name] = partial(sample, Trial(peer, function, [arrays]))
    if not np.array_equal(results[0], results[1]):
        raise WrongResultError(f"JAX's arrays and torch's give different results on {w.id}")
    return {"id": w.id, "wall_us": medians(trials, rounds)[0]}
