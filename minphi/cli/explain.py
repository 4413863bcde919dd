"""`minphi explain`."""

from argparse import Namespace

from minphi.cli.inputs import call_arguments
from minphi.eager.by_name import op_named
from minphi.eager.spec import TensorSpec
from minphi.inspection.explain import explain
from minphi.testing.cases import SHAPE, made_up_attributes


def run(options: Namespace) -> int:
    op = op_named(options.op)[0]
    positional, named = call_arguments(op, options.arguments, options.device, options.dtype)
    if not positional:
        tensor = TensorSpec(SHAPE, options.dtype, options.device)
        named = made_up_attributes(op) | dict.fromkeys(op.inputs, tensor) | named
    explanation = explain(options.op, *positional, **named)
    print(explanation)
    return 0 if explanation.kernel else 1
