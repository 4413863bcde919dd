"""Whole functions by the wall clock: built, eager, and in PyTorch with autograd."""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minphi import api
from minphi.autodiff.transforms import vjp
from minphi.bench.peers import Minphi, Peer, Step, Torch
from minphi.bench.workloads import HostArray, WrongResultError
from minphi.core.devices import get_backend
from minphi.core.meta import Shape
from minphi.eager.spec import TensorSpec
from minphi.static.build import build

_ARGUMENT_SETS = 7
_BATCH_SECONDS = 0.02
_MOST_CALLS = 200
_LARGE = (1 << 20,)  # large enough for a buffer to come from a pool, which counts


@dataclass(frozen=True)
class ProgramWorkload:
    id: str
    shapes: tuple[Shape, ...]
    ours: Step
    in_torch: Callable[[Any], Step]  # takes the module

    def inputs(self, seed: int) -> list[HostArray]:
        random = np.random.default_rng(seed)
        return [random.random(shape, np.float32) for shape in self.shapes]


def _chain(library: Any) -> Step:
    """50 ops, each on the result of the last."""

    def chain(x: Any, y: Any) -> Sequence[Any]:
        for _ in range(10):
            x = library.subtract(library.multiply(library.add(x, y), 0.5), y)
            x = library.lerp(library.abs(x), y, 0.25)
        return (x,)

    return chain


def _lerp_step(x: Any, y: Any, out_grad: Any) -> Sequence[Any]:
    out, pullback = vjp(lambda x, y: api.lerp(x, y, 0.5), x, y)
    return (out, *pullback(out_grad))


def _torch_lerp_step(torch: Any) -> Step:
    def step(x: Any, y: Any, out_grad: Any) -> Sequence[Any]:
        out = torch.lerp(x.requires_grad_(), y.requires_grad_(), 0.5)
        return (out, *torch.autograd.grad(out, (x, y), out_grad))

    return step


_IMAGES = (16, 3, 224, 224)
PROGRAMS = (
    ProgramWorkload("program-chain", ((1024,), (1024,)), _chain(api), _chain),
    ProgramWorkload(
        "program-lerp", ((16, 1, 1, 1), _IMAGES, _IMAGES), _lerp_step, _torch_lerp_step
    ),
)


def measure_program(
    workload: ProgramWorkload, device: str, peers: Sequence[Peer], rounds: int
) -> dict[str, Any]:
    ours, backend = Minphi(device), get_backend(device)
    specs = [TensorSpec(shape, "float32", device) for shape in workload.shapes]
    runs: dict[str, tuple[Peer, Step]] = {"eager": (ours, workload.ours)}
    runs["built"] = ours, build(workload.ours, *specs)
    for peer in peers:
        if type(peer) is Torch:
            runs["torch"] = peer, workload.in_torch(peer.xp)

    inputs = [workload.inputs(seed) for seed in range(_ARGUMENT_SETS)]
    batches, expected = {}, None
    for name, (peer, step) in runs.items():
        sets = [list(map(peer.upload, arrays)) for arrays in inputs]
        results = [[peer.download(out) for out in step(*one)] for one in sets[:2]]
        expected = expected or results
        for got, want in zip(results[1], expected[1], strict=True):
            if not (
                np.allclose(got, want, 1e-4, 1e-5) if name == "torch" else np.array_equal(got, want)
            ):
                raise WrongResultError(f"{name} and eager minphi differ on {workload.id}")
        batches[name] = _batch(step, sets, backend.synchronize)

    samples = [{name: batch() for name, batch in batches.items()} for _ in range(rounds)]
    wall = {name: statistics.median(one[name] for one in samples) * 1e6 for name in runs}
    row: dict[str, Any] = {"id": workload.id, "wall_us": wall}
    if len(set(workload.shapes)) == 1:
        row["peak_buffers"] = _peak_buffers(workload, ours)
    return row


def _batch(step: Step, sets: list[list[Any]], wait: Callable[[], None]) -> Callable[[], float]:
    """No call has the last one's arguments, and the results are kept, so that they move too."""
    outputs: list[Any] = [None] * len(sets)

    def seconds(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for call in range(calls):
            outputs[call % len(sets)] = step(*sets[call % len(sets)])
        wait()
        return (time.perf_counter() - start) / calls

    seconds(2 * len(sets))
    rotations = min(int(_BATCH_SECONDS / seconds(len(sets))), _MOST_CALLS) // len(sets)
    return lambda: seconds(max(rotations, 1) * len(sets))


def _peak_buffers(workload: ProgramWorkload, ours: Minphi) -> float:
    """The most memory in use from building to the end of a second call, in tensors."""
    backend: Any = get_backend(ours.device)
    tensors = [ours.upload(np.ones(_LARGE, np.float32)) for _ in workload.shapes]
    gc.collect()
    backend.pool.reset_peak()
    before = backend.pool.usage().in_use
    program = build(workload.ours, *tensors)
    for _ in range(2):
        program(*tensors)
    return float((backend.pool.usage().peak - before) / tensors[0]._meta.nbytes)
