"""A benchmark's report as tables."""

from itertools import groupby
from statistics import geometric_mean

from minphi.bench.goals import formula_speedups, goals, meets_its_targets
from minphi.bench.peers import PEERS
from minphi.bench.schema import BenchReport, CallRow, CompileRow, JobRow, KernelRow, ProgramRow
from minphi.cli.output import console, print_table
from minphi.core.meta import HOST

_VERDICTS = {True: "met", False: "MISSED", None: ""}


def print_report(report: BenchReport) -> None:
    say, rows, on_gpu = console().print, report["rows"], report["device"] != HOST
    say(report["hardware"] + ("" if on_gpu else f", {report['threads']} threads"))
    say(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    gigabytes = report["bandwidth_bytes_per_second"] / 1e9
    say(f"Timed by {report['method']}. Streaming bandwidth: {gigabytes:,.0f} GB/s")
    say("A peer's column is its time over minphi's: above 1, minphi is faster.")

    peers = [name for name in PEERS if any(name in row["speedup"] for row in rows)]
    headers = ["row", "µs", "of bandwidth", *peers]
    headers += ["host µs", "torch host µs", "extra KB", "targets"] if on_gpu else []
    _section("", headers, [_cells(row, peers, on_gpu) for row in rows])
    if len(formulas := formula_speedups(report)) > 1:
        mean = geometric_mean(formulas.values())
        say(f"\nAll {len(formulas)} formula rows: geometric mean against torch {mean:.2f}")
    if sweep := report["sweep"]:
        title = f"Random shapes from seed {report['seed']}, beside torch alone."
        _section(title, ["row", "µs", "torch"], [_cells(row, ["torch"], False) for row in sweep])
    title = "Built programs, by the wall clock, beside minphi's eager mode and torch's."
    cells = list(map(_program_cells, report["programs"]))
    _section(title, ["row", "µs", "eager", "torch", "peak buffers"], cells)
    title = "Whole jobs, by the wall clock; in brackets, to the end of a first call."
    jobs = report.get("jobs", [])
    rivals = list({name: 0 for job in jobs for name in job["wall_us"] if name != "minphi"})
    _section(title, ["row", "µs", *rivals], [_job_cells(job, rivals) for job in jobs])
    title = "The host's µs an op on tiny arrays; in brackets, over the row's baseline."
    for n, (columns, calls) in enumerate(groupby(report["calls"], lambda r: list(r["host_us"]))):
        _section("" if n else title, ["row", *columns], list(map(_call_cells, calls)))
    title = "A new formula's definition, first forward and first backward, by the wall clock."
    compiles = report.get("compiles", [])
    _section(title, ["row", "seconds", "torch.compile"], list(map(_compile_cells, compiles)))
    if stressed := [row for row in rows if "stress" in row]:
        title = "Selection: time an element, over that of random data at the row's own size."
        cases = list({case: 0 for row in stressed for case in row["stress"]})
        cells = [[row["id"], *(f"{r:.2f}" for r in row["stress"].values())] for row in stressed]
        _section(title, ["row", *cases], cells)
    if times := [f"{name} {seconds:.2f} s" for name, seconds in report["startup"].items()]:
        say("\nStart-up: " + "; ".join(times))
    judged = goals(report)
    cells = [[g.name, f"{g.value:.3g}", f"{g.target:g}", _VERDICTS[g.is_met]] for g in judged]
    _section("", ["goal", "measured", "target", ""], cells)
    for name, reason in report["skipped"].items():
        say(f"Skipped {name}: {reason}")
    for row in (*rows, *sweep, *compiles):
        for name, reason in row["failed"].items():
            say(f"{name} failed on {row['id']}: {reason}")


def _section(title: str, headers: list[str], cells: list[list[str]]) -> None:
    if cells:
        console().print(f"\n{title}\n" if title else "")
        print_table(headers, cells, numbers=True)


def _call_cells(row: CallRow) -> list[str]:
    ratios = {name: f" ({ratio:.2f})" for name, ratio in row.get("ratios", {}).items()}
    return [row["id"], *(f"{us:.2f}{ratios.get(name, '')}" for name, us in row["host_us"].items())]


def _compile_cells(row: CompileRow) -> list[str]:
    ours, theirs = row["seconds"]["minphi"], row["seconds"].get("torch.compile")
    return [row["id"], f"{ours:.3f}", f"{theirs / ours:.2f}" if theirs else ""]


def _cells(row: KernelRow, peers: list[str], on_gpu: bool) -> list[str]:
    host, speedup = row["host_us"], row["speedup"]
    cells = [f"{row['id']} {row.get('call', '')}".rstrip(), f"{row['device_us']['minphi']:.1f}"]
    cells += [] if "call" in row else [f"{row['bandwidth_share']:.0%}"]
    cells += [f"{speedup[name]:.2f}" if name in speedup else "" for name in peers]
    if on_gpu:
        cells += [f"{host[name]:.1f}" if name in host else "" for name in ("minphi", "torch")]
        cells += [f"{row['extra_bytes'] / 1024:.0f}" if "extra_bytes" in row else ""]
        cells += [_VERDICTS[meets_its_targets(row)]]
    return cells


def _job_cells(row: JobRow, rivals: list[str]) -> list[str]:
    wall, first = row["wall_us"], row.get("first_seconds", {})
    cells = {name: f"{us / wall['minphi']:.2f}" for name, us in wall.items()}
    cells["minphi"] = f"{wall['minphi']:,.0f}"
    for name, seconds in first.items():
        cells[name] += f" ({seconds:.2f} s)"
    return [row["id"], *[cells.get(name, "") for name in ("minphi", *rivals)]]


def _program_cells(row: ProgramRow) -> list[str]:
    wall = row["wall_us"]
    ratios = [f"{wall[n] / wall['built']:.2f}" if n in wall else "" for n in ("eager", "torch")]
    peak = f"{row['peak_buffers']:.1f}" if "peak_buffers" in row else ""
    return [row["id"], f"{wall['built']:.1f}", *ratios, peak]
