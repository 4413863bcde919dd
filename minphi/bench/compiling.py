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
from functools import partial
from types import ModuleType
from typing import NamedTuple, TypeVar, cast

import numpy as np

from minphi.bench.expressions import ArrayFunction, PeerArray, PeerArrays, through_autograd
from minphi.bench.formulas import define
from minphi.bench.peers import Torch, first_line
from minphi.bench.schema import CompileRow
from minphi.bench.workloads import WrongResultError
from minphi.core.meta import HOST

T = TypeVar("T")
_CACHES = "MINPHI_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"
_SHAPES = (64, 1024), (1024,), (64, 1024)  # x, y and out_grad


class CompileWorkload(NamedTuple):
    """Source text, where `m` is math or torch. Each sample has another number for `{c}`."""

    id: str
    formula: str


COMPILES = (
    CompileWorkload("compile-arithmetic", "x * y + {c} * x * x"),
    CompileWorkload("compile-math", "m.erf(x) * m.tanh({c} * y)"),
)
_WARM_UP = CompileWorkload("the warm-up", "m.exp(-x * x) - {c} * y")


def measure_compile(w: CompileWorkload, device: str, with_peer: bool, rounds: int) -> CompileRow:
    return in_fresh_process(_measure, w, device, with_peer, min(rounds, 3))


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    """Its compilers have empty caches."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(_in_child, caches, partial(function, *arguments)).result()


def _in_child(caches: str, function: Callable[[], T]) -> T:
    os.environ.update({name: os.path.join(caches, name) for name in _CACHES})
    with redirect_stderr(io.StringIO()):  # the parent draws its progress there
        return function()


def _measure(w: CompileWorkload, device: str, with_peer: bool, samples: int) -> CompileRow:
    return time_compilers(w, Torch(device), with_peer, samples)


def time_compilers(w: CompileWorkload, peer: Torch, with_peer: bool, samples: int) -> CompileRow:
    def ours(w: CompileWorkload, c: float) -> ArrayFunction:
        return define("new", _function(w.formula, c, math))

    def eager(w: CompileWorkload, c: float) -> ArrayFunction:
        return _function(f"{w.formula},", c, torch)  # a tuple, as `define` gives

    def theirs(w: CompileWorkload, c: float) -> PeerArray:
        return torch.compile(eager(w, c), dynamic=False, fullgraph=True)

    def step(forward: ArrayFunction, *inputs: PeerArray) -> PeerArrays:
        results = through_autograd(torch, forward)(*inputs)
        if peer.device != HOST:
            torch.cuda.synchronize(results[0].device)
        return results

    def sample(name: str, w: CompileWorkload, c: float) -> float:
        expected = step(eager(w, c), *[t.double() for t in inputs])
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


def _function(text: str, c: float, m: ModuleType) -> Callable[..., PeerArray]:
    """From source, since torch.compile treats a known code object as a recompilation."""
    source = f"lambda x, y: ({text.format(c=c)})"
    return cast(Callable[..., PeerArray], eval(source, {"__name__": __name__, "m": m}))
