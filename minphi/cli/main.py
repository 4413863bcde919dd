"""Argument parsing. Each command is imported only when it runs."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Sequence

from minphi.core.errors import DeviceError, KernelNotFoundError


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count; use 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="minphi", description="Inspect and measure minphi.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    kernels = command("kernels", "list the registered kernels")
    kernels.add_argument("op", nargs="?", help="only this op's")
    for field in ("backend", "layout", "dtype"):
        kernels.add_argument(f"--{field}", help=f"only those for this {field}")
    kernels.add_argument("--json", action="store_true", help="print a JSON list of records")

    command("info", "show versions, devices and settings")

    demo = command("demo", "run, check and time lerp, its gradient and kthvalue")
    bench = command("bench", "time minphi beside the peers that are installed")
    for timed in (demo, bench):
        timed.add_argument("--device", default="auto", help="cpu, gpu, or auto (the default)")
    bench.add_argument("rows", nargs="*", metavar="ROW", help="ids to run, such as 'lerp-*'")
    bench.add_argument(
        "--peers", help="comma-separated: torch, torch.compile, torch.topk, jax, numpy"
    )
    bench.add_argument("--rounds", type=_positive, default=15, help="batches behind each median")
    bench.add_argument("--graph", action="store_true", help="time the GPU by CUDA graph replay")
    bench.add_argument("--no-stress", action="store_true", help="skip kthvalue's awkward inputs")
    bench.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write the report; alone, print it"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(pkgutil.resolve_name(f"minphi.cli.{options.command}:run")(options))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ValueError, TypeError, OSError, MemoryError, DeviceError, KernelNotFoundError) as error:
        print(f"minphi {options.command}: {error}", file=sys.stderr)
        return 2
