"""`minphi bench`."""

import io
import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from rich.console import Console
from rich.progress import Progress

from minphi.bench.calls import CALLS
from minphi.bench.compiling import COMPILES
from minphi.bench.jitted import JITTED
from minphi.bench.jobs import JOBS
from minphi.bench.measure import AnyWorkload, Benchmark
from minphi.bench.peers import PEERS
from minphi.bench.programs import PROGRAMS
from minphi.bench.schema import REPORT_FORMAT, BenchReport
from minphi.bench.sweep import sweep
from minphi.bench.workloads import WrongResultError, load_workloads, math_workloads
from minphi.cli.report import print_report
from minphi.core.devices import as_device, get_backend
from minphi.core.errors import suggest
from minphi.core.files import check_writable, write_text
from minphi.core.meta import HOST


def run(options: Namespace) -> int:
    json_path = Path(options.json) if options.json not in (None, "-") else None
    for path in filter(None, (json_path, options.chart)):
        check_writable(path)
    if options.chart and options.chart.suffix != ".svg":
        raise ValueError(f"--chart {options.chart} is not an SVG file; end its name with .svg")
    if options.chart and not find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib; install minphi with its chart extra")
    if options.report and options.peers is not None:
        raise ValueError("--report shows every peer of a saved run; drop --peers")
    try:
        report = _saved(options.report) if options.report else _measured(options)
    except WrongResultError as error:
        print(f"minphi bench: {error}", file=sys.stderr)
        return 1
    if options.report and options.rows:
        report = _only(report, options.rows)

    text = json.dumps(report, indent=1)
    if json_path:
        write_text(json_path, text + "\n")
    if options.json == "-":
        print(text)
    else:
        print_report(report)
    if options.chart:
        from minphi.bench.chart import chart

        write_text(options.chart, chart(report))
    return 0


def _saved(path: Path) -> BenchReport:
    try:
        report: BenchReport = json.loads(path.read_text(encoding="utf-8"))
        if report["format"] <= REPORT_FORMAT:
            with redirect_stdout(io.StringIO()):
                print_report(report)  # so that a damaged one prints nothing
            return report
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a report; name a file that --json wrote") from None
    raise ValueError(f"{path} is in format {report['format']}; upgrade minphi")


def _only(report: BenchReport, patterns: list[str]) -> BenchReport:
    tables = {key: rows for key, rows in report.items() if isinstance(rows, list)}
    names = [row["id"] for rows in tables.values() for row in rows]
    chosen = _matching(names + ["start-up"] * bool(report["startup"]), patterns)
    kept = {key: [row for row in rows if row["id"] in chosen] for key, rows in tables.items()}
    startup = report["startup"] if "start-up" in chosen else {}
    return cast(BenchReport, {**report, **kept, "startup": startup})


def _measured(options: Namespace) -> BenchReport:
    device = get_backend(as_device(options.device, "--device")).device
    rows, peers = _chosen_rows(options.rows, options.seed), _chosen_peers(options.peers)
    if (options.graph or options.queued) and device == HOST:
        flag = "--graph" if options.graph else "--queued"
        raise ValueError(f"{flag} is a way to time the GPU; drop it, or use --device gpu")
    benchmark = Benchmark(device, options.rounds, not options.no_stress, not options.queued)

    # It redraws only between rows: a refresh thread would disturb the timings.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("starting", total=len(rows) + 1, completed=-1)

        def starting(name: str) -> None:
            progress.update(task, description=name, advance=1, refresh=True)

        return {**benchmark.run(rows, peers, starting), "seed": options.seed}


def _chosen_rows(patterns: list[str], seed: int) -> dict[str, AnyWorkload]:
    kernels = load_workloads(), math_workloads(), sweep(seed)
    tables = *kernels, PROGRAMS, JOBS, JITTED, CALLS, COMPILES
    rows = {row.id: row for table in tables for row in table} | {"start-up": None}
    return {name: rows[name] for name in _matching(list(rows), patterns or ["*"])}


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            raise ValueError(f"no row matches {pattern!r}; {suggest(pattern, names)}")
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]


def _chosen_peers(text: str | None) -> list[str]:
    names = list(PEERS) if text is None else [n.strip() for n in text.split(",") if n.strip()]
    for name in names:
        if name not in PEERS:
            raise ValueError(f"unknown peer {name!r}; {suggest(name, PEERS)}")
    return list(dict.fromkeys(names))
