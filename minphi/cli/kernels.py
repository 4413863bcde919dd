"""`minphi kernels`."""

import json
from argparse import Namespace
from dataclasses import asdict

from minphi.cli.output import console, print_table
from minphi.core.listing import list_kernels
from minphi.inspection.coverage import coverage

_MARKS = {"native": "N", "fallback": "F", "missing": "-"}


def run(options: Namespace) -> int:
    records = list_kernels(options.op, options.backend, options.layout, options.dtype)
    if options.matrix and options.layout:
        raise ValueError("--matrix covers every layout; drop --layout")
    matrices = coverage(options.op, options.backend, options.dtype) if options.matrix else {}
    if options.json:
        print(json.dumps(matrices if options.matrix else list(map(asdict, records)), indent=1))
    elif options.matrix:
        for backend, matrix in matrices.items():
            dtypes = list(next(iter(matrix.values())))
            cells = [(op, *(_MARKS[row[name]] for name in dtypes)) for op, row in matrix.items()]
            print_table((backend, *map(_short, dtypes)), cells)
            console().print()
        console().print(", ".join(f"{mark}: {status}" for status, mark in _MARKS.items()))
    else:
        groups: dict[tuple[str, ...], list[str]] = {}
        for r in records:
            groups.setdefault((r.op, r.backend, r.layout, r.source, r.name), []).append(r.dtype)
        rows = [(*group[:3], " ".join(dtypes), *group[3:]) for group, dtypes in groups.items()]
        print_table(("op", "backend", "layout", "dtypes", "source", "name"), rows)
    return 0


def _short(dtype: str) -> str:
    return dtype.replace("float", "f").replace("uint", "u").replace("int", "i")
