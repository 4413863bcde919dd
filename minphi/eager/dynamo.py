"""What `torch.compile` finds in the place of a call. It is imported while Dynamo is tracing."""

import numpy as np
import torch

from minphi.core.op import Array, Arrays, Op, op_at
from minphi.dispatch.arguments import checked_call
from minphi.dispatch.call import dispatch
from minphi.eager.tracing import apply_checked

_TRACEABLE = (torch.Tensor, np.ndarray, int, float, list, tuple)


def trace(op: Op, operands: Arrays, attributes: Array, out: Array, *rest: Array) -> Array:
    outs = list(out) if isinstance(out, (tuple, list)) else [out]
    if (
        not any([isinstance(operand, torch.Tensor) for operand in operands])
        or not all([one is None or isinstance(one, _TRACEABLE) for one in operands])
        or not all([one is None or isinstance(one, torch.Tensor) for one in outs])
        or op.retirement
    ):
        return _outside_the_graph(op, operands, attributes, out, *rest)
    operands = tuple([torch.as_tensor(o) if isinstance(o, np.ndarray) else o for o in operands])
    # Dynamo guards on what is read here, so it compiles again once any of these ops has changed.
    revisions = (op.revision, *[gradient.revision for gradient in op.gradient_ops])
    result = _call(revisions, operands, attributes, out, *rest)
    return result if op.result_type is None else op.result_type(*result)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_the_graph(*arguments: Array) -> Array:
    return apply_checked(*checked_call(*arguments))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(revisions: tuple[str, ...], operands: Arrays, attributes: Array, *rest: Array) -> Array:
    """Dynamo keeps this whole. The next stage runs it on fake tensors, and sees the operator."""
    fixed = tuple([float(one) if isinstance(one, torch.SymFloat) else one for one in attributes])
    result = dispatch(*checked_call(op_at(revisions[0]), tuple(operands), fixed, *rest))
    return tuple(result) if isinstance(result, tuple) else result
