"""`minphi codegen`."""

import sys
from argparse import Namespace
from pathlib import Path

from minphi.core.files import write_text
from minphi.extension.specs import generate_module


def run(options: Namespace) -> int:
    only = options.only and [name.strip() for item in options.only for name in item.split(",")]
    source = generate_module(options.specs, only, options.prefix)
    if options.output is None:
        if options.check:
            raise ValueError("--check compares a file with the spec; name it with -o")
        print(source, end="")
        return 0
    path = Path(options.output)
    present = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    if options.check:
        if present != source:
            print(f"minphi codegen: {path} is stale; run again without --check", file=sys.stderr)
        return int(present != source)
    if present and not present.startswith(source.partition("\n")[0]):
        raise ValueError(f"{path} was not written by this command; remove it, or choose another")
    write_text(path, source)
    return 0
