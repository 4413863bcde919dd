"""Seconds from a new formula's definition to the end of its first backward, under torch's autograd.

A row runs in a process of its own, whose compilers have empty caches and are then warmed up.
"""

import io
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from types import ModuleType
from typing import NamedTuple, cast

import numpy as np

from minphi.bench.expressions import PeerArray, PeerArrays
from minphi.bench.formulas import define
from minphi.bench.peers import Torch, first_line
from minphi.bench.schema import CompileRow
from minphi.bench.workloads import WrongResultError
from minphi.core.meta import HOST

_CACHES = "MINPHI_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
_SHAPES = (64, 1024), (1024,), (64, 1024)  # x, y and out_grad


class CompileWorkload(NamedTuple):
    """Source text, where `m` is math or torch. Each sample has another number for `{c}`."""

    id: str
    formula: str
    gradient: str


COMPILES = (
    CompileWorkload(
        "compile-arithmetic",
        "x * y + {c} * x * x",
        "out_grad * (y + 2 * {c} * x), out_grad * x",
    ),
    CompileWorkload(
        "compile-math",
        "m.erf(x) * m.tanh({c} * y)",
        "out_grad * 1.1283791671 * m.exp(-x * x) * m.tanh({c} * y),"
        "out_grad * m.erf(x) * {c} * (1 - m.tanh({c} * y) ** 2)",
    ),
)
_WARM_UP = CompileWorkload(
    "the warm-up", "m.exp(-x * x) - {c} * y", "-2 * out_grad * x * m.exp(-x * x), -{c} * out_grad"
)


def measure_compile(w: CompileWorkload, device: str, with_peer: bool, rounds: int) -> CompileRow:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(_in_child, caches, w, device, with_peer, min(rounds, 3)).result()


def _in_child(
    caches: str, w: CompileWorkload, device: str, with_peer: bool, samples: int
) -> CompileRow:
    os.environ.update({name: os.path.join(caches, name) for name in _CACHES})
    with redirect_stderr(io.StringIO()):  # the parent draws its progress there
        return time_compilers(w, Torch(device), with_peer, samples)


def time_compilers(w: CompileWorkload, peer: Torch, with_peer: bool, samples: int) -> CompileRow:
    def ours(w: CompileWorkload, c: float) -> Callable[..., PeerArray]:
        gradient = _function("x, y, out_grad", w.gradient, c, math)
        return define("new", _function("x, y", w.formula, c, math), gradient)[0]

    def theirs(w: CompileWorkload, c: float) -> PeerArray:
        return torch.compile(_function("x, y", w.formula, c, torch), dynamic=False, fullgraph=True)

    def step(function: Callable[..., PeerArray], *inputs: PeerArray) -> PeerArrays:
        out = function(*(leaves := [one.detach().requires_grad_() for one in inputs[:2]]))
        results = out, *torch.autograd.grad(out, leaves, inputs[2])
        if peer.device != HOST:
            torch.cuda.synchronize(out.device)
        return results

    def sample(name: str, w: CompileWorkload, c: float) -> float:
        expected = step(_function("x, y", w.formula, c, torch), *[t.double() for t in inputs])
        start = time.perf_counter()
        results = step(compilers[name](w, c), *inputs)
        seconds = time.perf_counter() - start
        for got, want in zip(results, expected, strict=True):
            if got.shape != want.shape or not torch.allclose(got.double(), want, 1e-4, 1e-4):
                raise WrongResultError(f"{name} gave a wrong result on {w.id}")
        return seconds

    torch, random, failed = peer.xp, np.random.default_rng(0), {}
    inputs = [peer.upload(random.standard_normal(shape, np.float32)) for shape in _SHAPES]
    compilers = {"minphi": ours, "torch.compile": theirs} if with_peer else {"minphi": ours}
    taken: dict[str, list[float]] = {name: [] for name in compilers}
    for turn, formula in enumerate([_WARM_UP, *[w] * samples]):
        for name in list(taken):
            try:
                taken[name].append(sample(name, formula, 0.3 + turn / 8))
            except Exception as error:  # a peer that breaks loses its column, not the whole run
                if name == "minphi":
                    raise
                failed[name] = first_line(error)
                del taken[name]
    seconds = {name: statistics.median(times[1:]) for name, times in taken.items()}
    return {"id": w.id, "seconds": seconds, "failed": failed}


def _function(parameters: str, text: str, c: float, m: ModuleType) -> Callable[..., PeerArray]:
    """From source, since torch.compile treats a known code object as a recompilation."""
    source = f"lambda {parameters}: ({text.format(c=c)})"
    return cast(Callable[..., PeerArray], eval(source, {"__name__": __name__, "m": m}))
