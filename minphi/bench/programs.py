"""Whole functions by the wall clock: built, eager, and in PyTorch with autograd."""

from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

from minphi import api
from minphi.autodiff.transforms import vjp
from minphi.bench.expressions import ArrayFunction, PeerArray, PeerArrays
from minphi.bench.peers import Minphi, Peer, Torch
from minphi.bench.schema import ProgramRow
from minphi.bench.timing import Rotation, medians, watch_memory
from minphi.bench.workloads import WrongResultError
from minphi.core.meta import Shape
from minphi.eager.spec import TensorSpec
from minphi.static.build import build

_ARGUMENT_SETS = 7
_BATCH_SECONDS = 0.02
_MOST_CALLS = 200
_LARGE = (1 << 20,)  # large enough for a buffer to come from a pool, which counts


class ProgramWorkload(NamedTuple):
    id: str
    shapes: tuple[Shape, ...]
    function: ArrayFunction  # of a library's module, and then the inputs


def _chain(xp: ModuleType, x: PeerArray, y: PeerArray) -> PeerArrays:
    """50 ops, each on the result of the last."""
    for _ in range(10):
        x = xp.subtract(xp.multiply(xp.add(x, y), 0.5), y)
        x = xp.lerp(xp.abs(x), y, 0.25)
    return (x,)


def _lerp_step(xp: ModuleType, x: PeerArray, y: PeerArray, out_grad: PeerArray) -> PeerArrays:
    if xp is api:
        out, pullback = vjp(lambda x, y: api.lerp(x, y, 0.5), x, y)
        return (out, *pullback(out_grad))
    out = xp.lerp(x.requires_grad_(), y.requires_grad_(), 0.5)
    return (out, *xp.autograd.grad(out, (x, y), out_grad))


_IMAGES = (16, 3, 224, 224)
PROGRAMS = (
    ProgramWorkload("program-chain", ((1024,), (1024,)), _chain),
    ProgramWorkload("program-lerp", ((16, 1, 1, 1), _IMAGES, _IMAGES), _lerp_step),
)


def measure_program(
    w: ProgramWorkload, device: str, torch: Torch | None, rounds: int
) -> ProgramRow:
    ours, eager = Minphi(device), partial(w.function, api)
    built = build(eager, *[TensorSpec(shape, "float32", device) for shape in w.shapes])
    runs: dict[str, tuple[Peer, ArrayFunction]] = {"eager": (ours, eager), "built": (ours, built)}
    if torch:
        runs["torch"] = torch, partial(w.function, torch.xp)

    random, batches, expected = np.random.default_rng(0), {}, None
    inputs = [[random.random(s, np.float32) for s in w.shapes] for _ in range(_ARGUMENT_SETS)]
    for name, (peer, function) in runs.items():
        sets = [list(map(peer.upload, arrays)) for arrays in inputs]
        # The second call is compared, since a program may keep something of its first.
        _, results = ([peer.download(out) for out in function(*one)] for one in sets[:2])
        expected = expected or results
        agree = np.array_equal if peer is ours else partial(np.allclose, rtol=1e-4, atol=1e-5)
        if not all(agree(*pair) for pair in zip(results, expected, strict=True)):
            raise WrongResultError(f"{name} and eager minphi differ on {w.id}")
        wall = Rotation(peer, function, sets).wall
        wall(2 * len(sets))
        turns = min(int(_BATCH_SECONDS / wall(len(sets)).device), _MOST_CALLS) // len(sets)
        batches[name] = partial(wall, max(turns, 1) * len(sets))

    row: ProgramRow = {"id": w.id, "wall_us": medians(batches, rounds)[0]}
    if len(set(w.shapes)) == 1:
        tensors = [ours.upload(np.ones(_LARGE, np.float32)) for _ in w.shapes]
        peak = watch_memory(device)  # from building to the end of a second call
        program = build(eager, *tensors)
        for _ in range(2):
            program(*tensors)
        row["peak_buffers"] = peak() / tensors[0]._meta.nbytes
    return row
