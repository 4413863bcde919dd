"""`minphi bench`."""

import json
import sys
from argparse import Namespace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from minphi.bench.calls import CALLS, CallWorkload
from minphi.bench.measure import Benchmark, Row
from minphi.bench.peers import PEERS
from minphi.bench.programs import PROGRAMS, ProgramWorkload
from minphi.bench.workloads import Workload, WrongResultError, load_workloads
from minphi.cli.output import console, print_table
from minphi.core.devices import as_device, get_backend
from minphi.core.errors import suggest
from minphi.core.files import check_writable, write_text
from minphi.core.meta import HOST


def run(options: Namespace) -> int:
    device = get_backend(as_device(options.device, "--device")).device
    workloads, peers = _chosen_workloads(options.rows), _chosen_peers(options.peers)
    path = Path(options.json) if options.json not in (None, "-") else None
    if path:
        check_writable(path)
    if options.graph and device == HOST:
        raise ValueError("--graph times CUDA graphs; drop it, or use --device gpu")
    benchmark = Benchmark(device, options.rounds, not options.no_stress, options.graph)

    # It redraws only between rows: a refresh thread would disturb the timings.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("starting", total=len(workloads) + 1, completed=-1)

        def starting(name: str) -> None:
            progress.update(task, description=name, advance=1, refresh=True)

        try:
            report = benchmark.run(workloads, peers, starting)
        except WrongResultError as error:
            print(f"minphi bench: {error}", file=sys.stderr)
            return 1

    text = json.dumps(report, indent=1)
    if options.json == "-":
        print(text)
        return 0
    print_report(report)
    if path:
        write_text(path, text + "\n")
    return 0


def _chosen_workloads(patterns: list[str]) -> list[Workload | ProgramWorkload | CallWorkload]:
    workloads: list[Workload | ProgramWorkload | CallWorkload] = [
        *load_workloads(),
        *PROGRAMS,
        *CALLS,
    ]
    ids = [workload.id for workload in workloads]
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in ids):
            raise ValueError(f"no row matches {pattern!r}; {suggest(pattern, ids)}")
    return [w for w in workloads if any(fnmatch(w.id, pattern) for pattern in patterns or ["*"])]


def _chosen_peers(text: str | None) -> list[str]:
    names = list(PEERS) if text is None else [n.strip() for n in text.split(",") if n.strip()]
    for name in names:
        if name not in PEERS:
            raise ValueError(f"unknown peer {name!r}; {suggest(name, PEERS)}")
    return list(dict.fromkeys(names))


def print_report(report: dict[str, Any]) -> None:
    say, rows, on_gpu = console().print, report["rows"], report["device"] != HOST
    say(report["hardware"] + ("" if on_gpu else f", {report['threads']} threads"))
    say(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    gigabytes = report["bandwidth_bytes_per_second"] / 1e9
    say(f"Timed by {report['method']}. Streaming bandwidth: {gigabytes:,.0f} GB/s")
    say("A peer's column is its time over minphi's: above 1, minphi is faster.\n")

    peers = [name for name in PEERS if any(name in row["speedup"] for row in rows)]
    headers = ["row", "µs", "of bandwidth", *peers]
    headers += ["host µs", "torch host µs", "extra KB", "targets"] if on_gpu else []
    if rows:
        print_table(headers, [_cells(row, peers, on_gpu) for row in rows], numbers=True)
    if programs := report["programs"]:
        say("\nBuilt programs, by the wall clock, beside minphi's eager mode and torch's.\n")
        headers = ["row", "µs", "eager", "torch", "peak buffers"]
        print_table(headers, map(_program_cells, programs), numbers=True)
    if calls := report["calls"]:
        say("\nThe host's µs for a one-element call on each kind of array, and for torch.lerp.\n")
        cells = [[row["id"], *(f"{us:.2f}" for us in row["host_us"].values())] for row in calls]
        print_table(["row", *calls[0]["host_us"]], cells, numbers=True)

    if stressed := [row for row in rows if "stress" in row]:
        say("\nkthvalue: time an element, over that of random data at the row's own size.\n")
        cells = [[row["id"], *(f"{r:.2f}" for r in row["stress"].values())] for row in stressed]
        print_table(["row", *stressed[0]["stress"]], cells, numbers=True)
    for name, reason in report["skipped"].items():
        say(f"Skipped {name}: {reason}")
    for row in rows:
        for name, reason in row["failed"].items():
            say(f"{name} failed on {row['id']}: {reason}")


def _cells(row: Row, peers: list[str], on_gpu: bool) -> list[str]:
    speedup, host = row["speedup"], row["host_us"]
    cells = [row["id"], f"{row['device_us']['minphi']:.1f}", f"{row['bandwidth_share']:.0%}"]
    cells += [f"{speedup[name]:.2f}" if name in speedup else "" for name in peers]
    if on_gpu:
        cells += [f"{host[name]:.1f}" if name in host else "" for name in ("minphi", "torch")]
        cells += [f"{row['extra_bytes'] / 1024:.0f}", _verdict(row)]
    return cells


def _program_cells(row: Row) -> list[str]:
    wall = row["wall_us"]
    ratios = [f"{wall[n] / wall['built']:.2f}" if n in wall else "" for n in ("eager", "torch")]
    peak = f"{row['peak_buffers']:.1f}" if "peak_buffers" in row else ""
    return [row["id"], f"{wall['built']:.1f}", *ratios, peak]


def _verdict(row: Row) -> str:
    torch = {name: ratio for name, ratio in row["speedup"].items() if name.startswith("torch")}
    eager, best = row["targets"]["torch"], row["targets"]["best_torch"]
    if eager is None or "torch" not in torch or (best and len(torch) < 2):
        return ""
    return "met" if torch["torch"] >= eager and min(torch.values()) >= (best or 0) else "MISSED"
