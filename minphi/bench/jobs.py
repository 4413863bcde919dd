"""Whole jobs on torch tensors, by the wall clock: updates of a model, and fused programs."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

from minphi import api
from minphi.autodiff.transforms import vjp
from minphi.bench.compiling import in_fresh_process
from minphi.bench.expressions import ArrayFunction, PeerArray, PeerArrays, through_autograd
from minphi.bench.peers import Torch
from minphi.bench.schema import JobRow
from minphi.bench.timing import Trial, medians
from minphi.bench.workloads import WrongResultError
from minphi.core.meta import Shape
from minphi.lists.foreach import foreach
from minphi.static.build import build

Chain = Callable[[ModuleType, PeerArray, PeerArray], PeerArray]


class JobWorkload(NamedTuple):
    id: str
    shapes: tuple[Shape, ...]
    chain: Chain | None = None  # of a fused program


def _gpt2(width: int = 768, layers: int = 12) -> tuple[Shape, ...]:
    norm, sizes = [(width,)] * 2, [(1, 3), (1, 1), (1, 4), (4, 1)]
    linears: list[list[Shape]] = [[(a * width, b * width), (b * width,)] for a, b in sizes]
    block = [*norm, *linears[0], *linears[1], *norm, *linears[2], *linears[3]]
    return (50257, width), (1024, width), *block * layers, *norm


def _arithmetic(xp: ModuleType, x: PeerArray, y: PeerArray) -> PeerArray:
    for _ in range(2):
        x = xp.lerp(xp.abs((x + y) * 0.5 - y), y, 0.25)
    return x


def _activations(xp: ModuleType, x: PeerArray, y: PeerArray) -> PeerArray:
    gated = xp.sigmoid(x * y + 0.5) * x
    return (xp.tanh(gated - y) + x * 0.25) * y - x


JOBS = (
    JobWorkload("foreach-lerp", _gpt2()),
    JobWorkload("foreach-adamw", _gpt2()),
    JobWorkload("fused-arithmetic", ((1 << 24,),) * 3, _arithmetic),
    JobWorkload("fused-activations", ((1 << 24,),) * 3, _activations),
)


def measure_job(w: JobWorkload, device: str, with_compiler: bool, rounds: int) -> JobRow:
    if w.chain and with_compiler:
        return in_fresh_process(_measure_fused, w, device, True, rounds)
    return _measure_fused(w, device, False, rounds) if w.chain else _measure_list(w, device, rounds)


def _random(peer: Torch, shapes: Sequence[Shape], seed: int) -> list[PeerArray]:
    torch, device = peer.xp, peer.device.replace("gpu", "cuda")
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.randn(shape, generator=generator, device=device) for shape in shapes]


def _check(w: JobWorkload, peer: Torch, got: PeerArrays, want: PeerArrays) -> None:
    """By norms, since the gradient of `abs` may differ where its operand rounds to zero."""
    norm = peer.xp.linalg.vector_norm
    if not all(norm(a - b) <= 2e-3 * norm(b) for a, b in zip(got, want, strict=True)):
        raise WrongResultError(f"minphi and torch differ on {w.id}")


def _measure_list(w: JobWorkload, device: str, rounds: int) -> JobRow:
    torch = (peer := Torch(device)).xp
    ours, theirs, others = (_random(peer, w.shapes, seed) for seed in (0, 0, 1))
    if w.id.endswith("lerp"):
        updates: dict[str, ArrayFunction] = {
            "minphi": lambda: foreach(api.lerp_, ours, others, 0.01),
            "torch": lambda: torch._foreach_lerp_(theirs, others, 0.01),
        }
    else:
        moments = [list(map(torch.zeros_like, ours)) for _ in range(2)]
        steps = iter(range(1, 1 << 30))
        for parameter, gradient in zip(theirs, others, strict=True):
            parameter.grad = gradient
        updates = {
            "minphi": lambda: foreach(api.adamw_, ours, others, *moments, next(steps), 0.1),
            "torch": torch.optim.AdamW(theirs, 0.1, fused=True).step,
        }
    for update in [*updates.values()] * 2:
        update()
    _check(w, peer, ours, theirs)
    trials = {name: Trial(peer, update, [()]).sample for name, update in updates.items()}
    return {"id": w.id, "wall_us": medians(trials, rounds)[0]}


def _measure_fused(w: JobWorkload, device: str, with_compiler: bool, rounds: int) -> JobRow:
    torch = (peer := Torch(device)).xp

    def joint(vjp: ArrayFunction, chain: ArrayFunction, *arrays: PeerArray) -> PeerArrays:
        out, pullback = vjp(chain, *arrays[:2])
        return out, *pullback(arrays[2])

    def contenders(chain: Chain) -> dict[str, Callable[[], ArrayFunction]]:
        ours, theirs = partial(chain, api), partial(chain, torch)
        compiled = partial(torch.compile, dynamic=False, fullgraph=True)
        makers: dict[str, Callable[[], ArrayFunction]] = {
            "minphi": lambda: build(partial(joint, vjp, ours), *sets[0]),
            "torch": lambda: through_autograd(torch, lambda x, y: (theirs(x, y),)),
            "torch.compile": lambda: through_autograd(
                torch, compiled(lambda x, y: (theirs(x, y),))
            ),
            "torch.compile of vjp": lambda: compiled(
                lambda *arrays: joint(torch.func.vjp, theirs, *arrays)
            ),
        }
        return {name: make for name, make in makers.items() if with_compiler or "." not in name}

    def started(make: Callable[[], ArrayFunction], inputs: PeerArrays) -> tuple[PeerArray, ...]:
        start = time.perf_counter()
        results = (function := make())(*inputs)
        results[-1].cpu()
        return function, results, time.perf_counter() - start

    assert w.chain
    sets = [_random(peer, w.shapes, seed) for seed in range(2)]
    own = {n: [[t.detach() for t in arrays] for arrays in sets] for n in contenders(w.chain)}
    for name, make in contenders(lambda xp, x, y: xp.exp(x * -0.1) - y).items():
        started(make, own[name][0])  # which warms each compiler
    trials, seconds, expected = {}, {}, None
    for name, make in contenders(w.chain).items():
        function, results, seconds[name] = started(make, own[name][0])
        _check(w, peer, results, expected := expected or results)
        trials[name] = Trial(peer, function, own[name]).sample
    row: JobRow = {"id": w.id, "wall_us": medians(trials, rounds)[0]}
    if with_compiler:
        row["first_seconds"] = {name: took for name, took in seconds.items() if name != "torch"}
    return row
