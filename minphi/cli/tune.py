"""`minphi tune`."""

import os
from argparse import Namespace
from pathlib import Path

from minphi.cli.inputs import example_arguments
from minphi.core import tuned
from minphi.core.files import check_writable
from minphi.tuning.tune import tune


def run(options: Namespace) -> int:
    """A file that exists keeps its other choices."""
    named = os.environ.pop(tuned.VARIABLE, None)  # which need not exist yet
    try:
        if path := options.output or named:
            check_writable(Path(path))
            if Path(path).is_file():
                tuned.load_tuning(path)
        positional, keywords = example_arguments(options)
        print(tune(options.op, *positional, **keywords))
        if path:
            tuned.save_tuning(path)
        print(f"Saved in {path}" if path else "Not saved; to keep it, add -o FILE")
    finally:
        os.environ.update({tuned.VARIABLE: named} if named else {})
    return 0
