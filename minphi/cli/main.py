"""Argument parsing. Each command is imported only when it runs."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

from minphi.cli.inputs import load
from minphi.cli.streams import standard_streams
from minphi.core.errors import DeviceError, KernelNotFoundError

_BAD_INPUT = ValueError, TypeError, IndexError, ImportError, OSError, MemoryError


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
    kernels.add_argument(
        "--matrix", action="store_true", help="show native, fallback or missing, by op and dtype"
    )

    explain = command("explain", "show which kernel a call would run, and why")
    kinds = ["formula", "ptx", "asm"]
    explain.add_argument("--code", choices=kinds, help="print the kernel in this form instead")
    tune = command("tune", "time the kernels that can serve a call, and choose the fastest")
    tune.add_argument("-o", "--output", metavar="FILE", help="add the choice to this tuning file")
    for described in (explain, tune):
        described.add_argument("op")
        described.add_argument("--device", default="cpu", help="of the tensors that name none")
        described.add_argument("--dtype", default="float32", help="of the tensors that name none")
    check = command("check", "test the kernels of one op, or of every op")
    check.add_argument("op", nargs="?")
    check.add_argument("--backend", help="only this backend's kernels, and its copies")
    forms = "a tensor like [2,3] or float16[8,3,4,4]@gpu:NHWC, a value, or name=value"
    for calling in (explain, tune, check):
        calling.add_argument("arguments", nargs="*", metavar="ARG", help=forms)

    codegen = command("codegen", "turn a spec into a module of typed functions")
    codegen.add_argument("specs", nargs="+", metavar="SPEC", help="YAML files, read as one spec")
    codegen.add_argument("-o", "--output", metavar="FILE", help="write here instead of printing")
    codegen.add_argument("--check", action="store_true", help="only test that FILE is current")
    names = "take these forward ops, with commas between, and their backward ops; may be repeated"
    codegen.add_argument("--only", action="extend", nargs="+", metavar="OPS", help=names)
    codegen.add_argument("--prefix", default="", help="put this before every op's name")

    info = command("info", "show versions, devices and settings")
    sources = "first load a .yaml spec, a .py file or a module; may be repeated"
    for loading in (kernels, explain, tune, check, codegen, info):
        loading.add_argument("--load", action="append", metavar="SOURCE", help=sources)

    cache = command("cache", "show or clear the compile cache")
    cache.add_argument("action", nargs="?", choices=["clear"], help="remove every entry")
    cache.add_argument("--clear", action="store_true", help="the same as clear")
    cache.add_argument("--json", action="store_true", help="print a JSON object")

    demo = command("demo", "run, check and time lerp, its gradient and kthvalue")
    bench = command("bench", "time minphi beside the peers that are installed")
    for timed in (demo, bench):
        timed.add_argument("--device", default="auto", help="cpu, gpu, or auto (the default)")
    bench.add_argument("rows", nargs="*", metavar="ROW", help="ids to run, such as 'lerp-*'")
    peers = "torch, torch.compile, torch.topk, torch.contiguous, jax, numpy, formula, liger"
    bench.add_argument("--peers", help=f"comma-separated: {peers}")
    bench.add_argument("--rounds", type=_positive, default=15, help="batches behind each median")
    method = bench.add_mutually_exclusive_group()
    method.add_argument("--graph", action="store_true", help="time the GPU by replay (the default)")
    method.add_argument("--queued", action="store_true", help="time queued launches, and JAX too")
    bench.add_argument("--no-stress", action="store_true", help="skip selection's awkward inputs")
    bench.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write the report; alone, print it"
    )
    bench.add_argument("--seed", type=int, default=0, help="of the sweep's random shapes")
    bench.add_argument("--chart", type=Path, metavar="FILE", help="draw the ratios as an SVG file")
    bench.add_argument("--report", type=Path, metavar="FILE", help="show a saved report instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    with standard_streams():
        return _run(argv)


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    # argparse leaves over the arguments of a call that come after an option.
    options, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(options, "arguments") or any(word.startswith("--") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.arguments = [*options.arguments, *rest]
    try:
        for source in getattr(options, "load", None) or ():
            load(source)
        status = int(pkgutil.resolve_name(f"minphi.cli.{options.command}:run")(options))
        sys.stdout.flush()  # so that a full disk is reported
        return status
    except (*_BAD_INPUT, DeviceError, KernelNotFoundError) as error:
        print(f"minphi {options.command}: {error}", file=sys.stderr)
        return 2
