"""A benchmark's report as tables."""

from typing import Any

from minphi.bench.goals import goals, meets_its_targets
from minphi.bench.measure import Row
from minphi.bench.peers import PEERS
from minphi.cli.output import console, print_table
from minphi.core.meta import HOST

_VERDICTS = {True: "met", False: "MISSED", None: ""}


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
    if sweep := report["sweep"]:
        say(f"\nRandom shapes from seed {report['seed']}, beside torch alone.\n")
        cells = [
            [
                f"{row['id']} {row['call']}",
                f"{row['device_us']['minphi']:.1f}",
                _ratio(row, "torch"),
            ]
            for row in sweep
        ]
        print_table(["row", "µs", "torch"], cells, numbers=True)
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
    if startup := report["startup"]:
        say(
            "\nStart-up: "
            + "; ".join(f"{name} {seconds:.2f} s" for name, seconds in startup.items())
        )
    if judged := goals(report):
        say()
        cells = [[g.name, f"{g.value:.3g}", f"{g.target:g}", _VERDICTS[g.is_met]] for g in judged]
        print_table(["goal", "measured", "target", ""], cells, numbers=True)
    for name, reason in report["skipped"].items():
        say(f"Skipped {name}: {reason}")
    for row in rows + sweep:
        for name, reason in row["failed"].items():
            say(f"{name} failed on {row['id']}: {reason}")


def _cells(row: Row, peers: list[str], on_gpu: bool) -> list[str]:
    host = row["host_us"]
    cells = [row["id"], f"{row['device_us']['minphi']:.1f}", f"{row['bandwidth_share']:.0%}"]
    cells += [_ratio(row, name) for name in peers]
    if on_gpu:
        cells += [f"{host[name]:.1f}" if name in host else "" for name in ("minphi", "torch")]
        cells += [f"{row['extra_bytes'] / 1024:.0f}", _VERDICTS[meets_its_targets(row)]]
    return cells


def _ratio(row: Row, peer: str) -> str:
    return f"{row['speedup'][peer]:.2f}" if peer in row["speedup"] else ""


def _program_cells(row: Row) -> list[str]:
    wall = row["wall_us"]
    ratios = [f"{wall[n] / wall['built']:.2f}" if n in wall else "" for n in ("eager", "torch")]
    peak = f"{row['peak_buffers']:.1f}" if "peak_buffers" in row else ""
    return [row["id"], f"{wall['built']:.1f}", *ratios, peak]
