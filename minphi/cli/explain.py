"""`minphi explain`."""

from argparse import Namespace

from minphi.cli.inputs import example_arguments
from minphi.inspection.explain import explain


def run(options: Namespace) -> int:
    positional, named = example_arguments(options)
    explanation = explain(options.op, *positional, **named)
    print(explanation.code(options.code) if options.code else explanation)
    return 0 if explanation.kernel else 1
