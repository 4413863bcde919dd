"""`minphi cache`."""

import json
from argparse import Namespace

from minphi.cli.output import print_table
from minphi.kernels.compile.cache import cache_directory
from minphi.kernels.compile.eviction import scan, size_limit, trim


def run(options: Namespace) -> int:
    directory, limit = cache_directory(), size_limit()
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"{str(directory)!r} is not a directory; set MINPHI_CACHE_DIR to one")
    if (options.action == "clear" or options.clear) and (errors := trim(directory, 0)):
        raise ValueError(
            f"cannot clear {str(directory)!r}: {errors[0].strerror}; "
            "run this as a user who can write there"
        )
    entries, _ = scan(directory)
    count, size = len(entries), sum(entry.size for entry in entries)
    if options.json:
        state = {"directory": str(directory), "entries": count, "bytes": size, "limit_bytes": limit}
        print(json.dumps(state, indent=1))
    else:
        rows = [("directory", str(directory)), ("entries", str(count))]
        rows += [("size", f"{size / 2**20:.1f} MB"), ("limit", f"{limit >> 20} MB")]
        print_table(("item", "value"), rows)
    return 0
