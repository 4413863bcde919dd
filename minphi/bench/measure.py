"""Measures workloads, and gathers the figures into a report that is plain JSON."""

import importlib.metadata
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast
from unittest import mock

import numpy as np

from minphi.bench.calls import CallWorkload, measure_call
from minphi.bench.compiling import CompileWorkload, measure_compile
from minphi.bench.jitted import JittedWorkload, measure_jitted
from minphi.bench.jobs import JobWorkload, measure_job
from minphi.bench.peers import PEERS, Minphi, MinphiOnTorch, Peer, Torch, first_line
from minphi.bench.programs import ProgramWorkload, measure_program
from minphi.bench.schema import REPORT_FORMAT, BenchReport, KernelRow
from minphi.bench.startup import measure_startup
from minphi.bench.timing import Timing, Trial, medians, watch_memory
from minphi.bench.workloads import PATTERNS, Checker, HostArray, Workload, WrongResultError
from minphi.core.devices import get_backend, release_memory
from minphi.core.meta import HOST
from minphi.core.settings import thread_count
from minphi.dispatch.fallback import fallback

_ROTATED_BYTES = 256 << 20  # several times any last-level cache that one device can reach
_MOST_SETS = 14
_STREAMING = Workload("streaming", "add", "float32", (1 << 25,), (1 << 25,))
_GROWTH = 10

# None is the start-up.
AnyWorkload = (
    Workload
    | ProgramWorkload
    | CallWorkload
    | CompileWorkload
    | JobWorkload
    | JittedWorkload
    | None
)


@dataclass(frozen=True)
class Benchmark:
    device: str
    rounds: int = 15
    stress: bool = True  # also selection's awkward inputs and larger sizes
    graph: bool = True  # time the GPU by graph replay, as opposed to queued launches

    def run(
        self, rows: dict[str, AnyWorkload], peer_names: list[str], starting: Callable[[str], None]
    ) -> BenchReport:
        """`starting` is told each row's id, and first that of the bandwidth measurement."""
        device, skipped = self.device, {}
        peers: list[Peer] = [Minphi(device)]
        for name in peer_names:
            try:
                peer = PEERS[name](device)
                if self.graph and device != HOST:
                    peer.use_stream(0)
                peers.append(peer)
            except (ImportError, RuntimeError) as error:
                skipped[name] = first_line(error)
        torch = next((peer for peer in peers if type(peer) is Torch), None)
        eager = [peers[0], torch] if torch else peers[:1]
        rivals = [peer.name for peer in peers if peer.name in ("torch", "torch.compile")]
        versions = {"python": platform.python_version(), "numpy": np.__version__}
        versions |= {"numba": importlib.metadata.version("numba")}
        versions |= {peer.name.partition(".")[0]: peer.version for peer in peers if peer.version}
        gpu_method = "graph replay" if self.graph else "queued launches"

        with fallback("error"):
            starting(_STREAMING.id)
            streaming = self.measure(_STREAMING, eager)["device_us"]
            bandwidth = _STREAMING.bytes_moved / min(streaming.values()) * 1e6
            report: BenchReport = {
                "format": REPORT_FORMAT,
                "device": device,
                "hardware": get_backend(device).describe(),
                "threads": thread_count() if device == HOST else None,
                "method": "wall clock" if device == HOST else gpu_method,
                "versions": versions,
                "skipped": skipped,
                "bandwidth_bytes_per_second": bandwidth,
                "rows": [],
                "programs": [],
                "calls": [],
                "sweep": [],
                "startup": {},
            }
            for name, w in rows.items():
                starting(name)
                if isinstance(w, ProgramWorkload):
                    report["programs"].append(measure_program(w, device, torch, self.rounds))
                elif isinstance(w, CallWorkload):
                    if (calls := measure_call(w, device, torch, self.rounds))["host_us"]:
                        report["calls"].append(calls)
                    else:
                        skipped[name] = "it needs the torch peer"
                elif not rivals and _needs_torch(w):
                    skipped[name] = "it needs the torch or torch.compile peer"
                elif isinstance(w, CompileWorkload):
                    timed = measure_compile(w, device, "torch.compile" in rivals, self.rounds)
                    report.setdefault("compiles", []).append(timed)
                elif isinstance(w, JobWorkload):
                    job = measure_job(w, device, "torch.compile" in rivals, self.rounds)
                    report.setdefault("jobs", []).append(job)
                elif isinstance(w, JittedWorkload):
                    try:
                        report.setdefault("jobs", []).append(measure_jitted(w, device, self.rounds))
                    except ImportError as error:
                        skipped[name] = first_line(error)
                elif w is None:
                    report["startup"] = measure_startup(device, self.rounds)
                elif name.startswith("math") and device != HOST:
                    skipped["math-*"] = "these rows are for the CPU; use --device cpu"
                elif name.startswith("sweep"):
                    report["sweep"].append(self.measure(w, eager) | {"call": str(w)})
                else:
                    report["rows"].append(row := self.measure(w.sized_for(device), peers))
                    seconds = row["device_us"]["minphi"] / 1e6
                    row["bandwidth_share"] = row["bytes"] / bandwidth / seconds
                    if self.stress and w.is_selection and "grad" not in w.op:
                        row["stress"] = self.measure_stress(w)
                release_memory(device)
        return report

    def measure(self, w: Workload, peers: Sequence[Peer]) -> KernelRow:
        if w.uses_autograd:
            peers = [MinphiOnTorch(self.device), *peers[1:]]
        inputs, trials, failed = w.inputs(), {}, {}
        is_right = w.checker(inputs)
        for peer in (p for p in peers if not w.peers or p.name in ("minphi", *w.peers)):
            try:
                if trial := self._trial(w, peer, inputs, is_right, vary=True):
                    trials[peer.name] = trial.sample
            except Exception as error:  # a peer that breaks loses its column, not the whole run
                if peer.name == "minphi":
                    raise
                failed[peer.name] = first_line(error)
        us, host_us = medians(trials, self.rounds)
        row: KernelRow = {
            "id": w.id,
            "op": w.op,
            "bytes": w.bytes_moved,
            "device_us": us,
            "host_us": host_us,
            "speedup": {name: us[name] / us["minphi"] for name in us if name != "minphi"},
            "failed": failed,
        }
        if self.device != HOST:
            row["targets"] = {"torch": w.gpu_vs_eager, "best_torch": w.gpu_vs_best}
            if w.uses_autograd:  # on torch's stream and memory, which `_footprint` cannot see
                row["targets"]["torch.compile"] = w.gpu_vs_compile
            else:
                row["launches"], row["extra_bytes"] = _footprint(w, peers[0], inputs)
        return row

    def measure_stress(self, w: Workload) -> dict[str, float]:
        """Time an element for each awkward input and larger size, over random data's."""

        def sampler(case: Workload, x: HostArray) -> Callable[[], Timing]:
            trial = self._trial(case, Minphi(self.device), [x], case.checker([x]), vary=False)
            return cast(Trial, trial).sample

        def ratio(case: Workload, x: HostArray) -> float:
            us, _ = medians({"random": baseline, "case": sampler(case, x)}, self.rounds)
            return us["case"] / us["random"]

        (x,) = w.inputs()
        baseline = sampler(w, x)
        ratios = {name: ratio(w, pattern(x, w.axis)) for name, pattern in PATTERNS.items()}
        growths = ("length", w.axis, w.k * _GROWTH), ("rows", w.axis - 1, w.k)
        for name, axis, k in growths if w.op == "kthvalue" else ():
            shape = tuple(n * _GROWTH if i == axis % len(w.x) else n for i, n in enumerate(w.x))
            larger = replace(w, x=shape, k=k)
            ratios[f"{_GROWTH}x {name}"] = ratio(larger, *larger.inputs()) / _GROWTH
        return ratios

    def _trial(
        self, w: Workload, peer: Peer, inputs: list[HostArray], is_right: Checker, vary: bool
    ) -> Trial | None:
        if not (function := peer.function(w)):
            return None
        count = min(max(_ROTATED_BYTES // w.bytes_moved, 2), _MOST_SETS)
        # On the CPU the copies are shifted, so that the branch predictor cannot learn them.
        shift = 37 * (vary and self.device == HOST)
        copies = ([np.roll(a, shift * n) if shift else a for a in inputs] for n in range(count))
        sets = [[peer.upload_as(w, array) for array in arrays] for arrays in copies]
        if not is_right([peer.download(out) for out in function(*sets[0])], peer.name == "minphi"):
            raise WrongResultError(f"{peer.name} gave a wrong result on {w.id}")
        if self.device == HOST:
            return Trial(peer, function, sets)
        from minphi.bench.gpu_timing import GraphTrial, QueuedTrial

        return (GraphTrial if self.graph else QueuedTrial)(peer, function, sets)


def _needs_torch(w: AnyWorkload) -> bool:
    return w.uses_autograd if isinstance(w, Workload) else w is not None


def _footprint(w: Workload, ours: Peer, inputs: list[HostArray]) -> tuple[int, int]:
    """A call's launches, and the most GPU memory in use beyond its inputs and outputs."""
    stream = get_backend(ours.device).thread.stream  # type: ignore[attr-defined]
    tensors, function = [ours.upload_as(w, array) for array in inputs], ours.function(w)
    assert function
    peak = watch_memory(ours.device)
    with mock.patch.object(stream, "launch", wraps=stream.launch) as launch:
        output_bytes = sum(out._meta.nbytes for out in function(*tensors))
    return launch.call_count, peak() - output_bytes
