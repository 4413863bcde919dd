"""Measures workloads, and gathers the figures into a report that is plain JSON."""

import gc
import importlib.metadata
import platform
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from minphi.bench.calls import CallWorkload, measure_call
from minphi.bench.peers import PEERS, Minphi, Peer, Step
from minphi.bench.programs import ProgramWorkload, measure_program
from minphi.bench.startup import StartupWorkload, measure_startup
from minphi.bench.timing import Timing, Trial
from minphi.bench.workloads import PATTERNS, HostArray, Workload, WrongResultError
from minphi.core.devices import get_backend, release_memory
from minphi.core.meta import HOST
from minphi.dispatch.fallback import fallback
from minphi.kernels.cpu.threads import thread_count

REPORT_FORMAT = 1
_ROTATED_BYTES = 256 << 20  # several times any last-level cache that one device can reach
_MOST_SETS = 14
_STREAMING = Workload("streaming", "add", "float32", (1 << 25,), (1 << 25,))
_GROWTH = 10
_SLOW_SECONDS = 0.05  # a call this slow is sampled only three times

Row = dict[str, Any]
AnyWorkload = Workload | ProgramWorkload | CallWorkload | StartupWorkload


@dataclass(frozen=True)
class Benchmark:
    device: str
    rounds: int = 15
    stress: bool = True  # also kthvalue's awkward inputs and larger sizes
    graph: bool = False  # time the GPU by graph replay

    def run(
        self,
        workloads: Sequence[AnyWorkload],
        peer_names: Sequence[str],
        starting: Callable[[str], None],
    ) -> dict[str, Any]:
        """`starting` is told each workload's id, and first that of the bandwidth measurement."""
        device, skipped = self.device, {}
        peers: list[Peer] = [Minphi(device)]
        for name in peer_names:
            try:
                peer = PEERS[name](device)
                if self.graph:
                    peer.use_stream(0)
                peers.append(peer)
            except (ImportError, RuntimeError) as error:
                skipped[name] = _first_line(error)

        with fallback("error"):
            starting(_STREAMING.id)
            eager = [peer for peer in peers if peer.name in ("minphi", "torch")]
            streaming = self.measure(_STREAMING, eager)["device_us"]
            bandwidth = _STREAMING.bytes_moved / min(streaming.values()) * 1e6
            rows, sweep, programs, calls, startup = [], [], [], [], {}
            for workload in workloads:
                starting(workload.id)
                if isinstance(workload, StartupWorkload):
                    startup = measure_startup(device, self.rounds)
                elif isinstance(workload, ProgramWorkload):
                    programs.append(measure_program(workload, device, peers, self.rounds))
                elif isinstance(workload, CallWorkload):
                    calls.append(measure_call(workload, device, peers, self.rounds))
                elif workload.id.startswith("sweep"):
                    sweep.append(self.measure(workload, eager) | {"call": str(workload)})
                else:
                    rows.append(row := self.measure(workload, peers))
                    row["bandwidth_share"] = (
                        row["bytes"] / bandwidth / row["device_us"]["minphi"] * 1e6
                    )
                    if self.stress and workload.op == "kthvalue":
                        row["stress"] = self.measure_stress(workload)
                release_memory(device)

        versions = {"python": platform.python_version(), "numpy": np.__version__}
        versions |= {"numba": importlib.metadata.version("numba")}
        return {
            "format": REPORT_FORMAT,
            "device": device,
            "hardware": get_backend(device).describe(),
            "threads": thread_count() if device == HOST else None,
            "method": "wall clock"
            if device == HOST
            else "graph replay"
            if self.graph
            else "queued launches",
            "versions": versions
            | {p.name.partition(".")[0]: p.version for p in peers if p.version},
            "skipped": skipped,
            "bandwidth_bytes_per_second": bandwidth,
            "rows": rows,
            "programs": programs,
            "calls": calls,
            "sweep": sweep,
            "startup": startup,
        }

    def measure(self, workload: Workload, peers: Sequence[Peer]) -> Row:
        inputs, trials, failed = workload.inputs(), {}, {}
        is_right = workload.checker(inputs)
        for peer in peers:
            try:
                if step := peer.step(workload):
                    trials[peer.name] = self._trial(
                        workload, peer, step, inputs, is_right, vary=True
                    )
            except Exception as error:  # a peer that breaks loses its column, not the whole run
                if peer.name == "minphi":
                    raise
                failed[peer.name] = _first_line(error)
        timings = self._medians(trials)
        ours = timings["minphi"].device
        row = {
            "id": workload.id,
            "op": workload.op,
            "bytes": workload.bytes_moved,
            "device_us": {name: timing.device * 1e6 for name, timing in timings.items()},
            "host_us": {name: timing.host * 1e6 for name, timing in timings.items()},
            "speedup": {name: t.device / ours for name, t in timings.items() if name != "minphi"},
            "failed": failed,
        }
        if self.device != HOST:
            row |= self._footprint(workload, inputs)
            row["targets"] = {"torch": workload.gpu_vs_eager, "best_torch": workload.gpu_vs_best}
        return row

    def measure_stress(self, workload: Workload) -> dict[str, float]:
        """Time an element for each awkward input and larger size, over random data's."""
        ours = Minphi(self.device)

        def trial(shape: Workload, x: HostArray) -> Trial:
            return self._trial(
                shape, ours, ours.selection(shape), [x], shape.checker([x]), vary=False
            )

        (x,) = workload.inputs()
        baseline = trial(workload, x)

        def ratio(other: Trial) -> float:
            timings = self._medians({"random": baseline, "other": other})
            return timings["other"].device / timings["random"].device

        ratios = {name: ratio(trial(workload, f(x, workload.axis))) for name, f in PATTERNS.items()}
        for name, along_axis in ((f"{_GROWTH}x length", True), (f"{_GROWTH}x rows", False)):
            larger = workload.scaled(_GROWTH, along_axis)
            ratios[name] = ratio(trial(larger, *larger.inputs())) / _GROWTH
        return ratios

    def _trial(
        self,
        workload: Workload,
        peer: Peer,
        step: Step,
        inputs: list[HostArray],
        is_right: Callable[..., bool],
        vary: bool,
    ) -> Trial:
        count = min(max(_ROTATED_BYTES // workload.bytes_moved, 2), _MOST_SETS)
        upload = partial(peer.upload_as, workload)
        # On the CPU the copies are shifted, so that the branch predictor cannot learn them.
        shift = 37 * (vary and self.device == HOST)
        sets = [
            [upload(np.roll(a, shift * n) if shift else a) for a in inputs] for n in range(count)
        ]
        if not is_right([peer.download(out) for out in step(*sets[0])], peer.name == "minphi"):
            raise WrongResultError(f"{peer.name} gave a wrong result on {workload.id}")
        if self.device == HOST:
            return Trial(peer, step, sets)
        from minphi.bench.gpu_timing import GraphTrial, QueuedTrial

        return (GraphTrial if self.graph else QueuedTrial)(peer, step, sets)

    def _medians(self, trials: dict[str, Trial]) -> dict[str, Timing]:
        """The trials take turns, so that a busy spell on the machine falls on all of them."""
        samples: dict[str, list[Timing]] = {name: [] for name in trials}
        for turn in range(self.rounds):
            for name, trial in trials.items():
                if turn < 3 or samples[name][0].device < _SLOW_SECONDS:
                    samples[name].append(trial.sample())
        return {
            name: Timing(*map(statistics.median, zip(*timings, strict=True)))
            for name, timings in samples.items()
        }

    def _footprint(self, workload: Workload, inputs: list[HostArray]) -> dict[str, int]:
        """A call's launches, and the most GPU memory in use beyond its inputs and outputs."""
        backend: Any = get_backend(self.device)
        ours, stream = Minphi(self.device), backend.thread.stream
        tensors, step = [ours.upload_as(workload, array) for array in inputs], ours.step(workload)
        assert step
        gc.collect()
        stream.pool.reset_peak()
        before = stream.pool.usage().in_use
        with mock.patch.object(stream, "launch", wraps=stream.launch) as launch:
            output_bytes = sum(out._meta.nbytes for out in step(*tensors))
        extra = stream.pool.usage().peak - before - output_bytes
        return {"launches": launch.call_count, "extra_bytes": extra}


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
