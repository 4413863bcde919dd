"""`minphi kernels`."""

import json
from argparse import Namespace
from dataclasses import asdict

from minphi.cli.output import print_table
from minphi.core.listing import list_kernels


def run(options: Namespace) -> int:
    records = list_kernels(options.op, options.backend, options.layout, options.dtype)
    if options.json:
        print(json.dumps([asdict(record) for record in records], indent=1))
        return 0
    groups: dict[tuple[str, str, str, str], list[str]] = {}
    for r in records:
        groups.setdefault((r.op, r.backend, r.layout, r.source), []).append(r.dtype)
    rows = [(*group[:3], " ".join(dtypes), group[3]) for group, dtypes in groups.items()]
    print_table(("op", "backend", "layout", "dtypes", "source"), rows)
    return 0
