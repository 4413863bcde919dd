"""The host's time for a one-element lerp, on each kind of array, beside `torch.lerp`."""

import statistics
import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minphi import api
from minphi.bench.peers import Minphi, Peer, Torch
from minphi.bench.workloads import WrongResultError
from minphi.core.devices import get_backend
from minphi.core.meta import HOST

_CALLS = 200  # too few to fill the GPU's queue, which would stop the host


@dataclass(frozen=True)
class CallWorkload:
    id: str
    statement: str


CALLS = (
    CallWorkload("call-lerp", "out = lerp(x, y, 0.5)"),
    CallWorkload("call-lerp-tensor-weight", "out = lerp(x, y, weight)"),
)


def measure_call(
    workload: CallWorkload, device: str, peers: Sequence[Peer], rounds: int
) -> dict[str, Any]:
    kinds: dict[str, tuple[Any, Any]] = {"Tensor": (api.lerp, Minphi(device).upload)}
    if device == HOST:
        kinds["NumPy"] = api.lerp, np.array
    for peer in peers:
        if type(peer) is Torch:
            kinds |= {"torch": (api.lerp, peer.upload), "torch.lerp": (peer.xp.lerp, peer.upload)}

    timers = {}
    for kind, (lerp, upload) in kinds.items():
        values = {"x": 1, "y": 3, "weight": 0.5}
        names = {name: upload(np.full(1, value, np.float32)) for name, value in values.items()}
        exec(workload.statement, names := names | {"lerp": lerp})
        if float(names["out"].item() if kind == "NumPy" else names["out"]) != 2:
            raise WrongResultError(f"{kind} gave a wrong result on {workload.id}")
        timers[kind] = timeit.Timer(workload.statement, globals=names)

    def sample(timer: timeit.Timer) -> float:
        get_backend(device).synchronize()
        timer.timeit(_CALLS // 10)
        return timer.timeit(_CALLS) / _CALLS * 1e6

    samples = [{kind: sample(timer) for kind, timer in timers.items()} for _ in range(3 * rounds)]
    host = {kind: statistics.median(one[kind] for one in samples) for kind in kinds}
    return {"id": workload.id, "host_us": host}
