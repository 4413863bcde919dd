"""What `torch.compile` finds in the place of a call. It is imported while Dynamo is tracing."""

from typing import Any

import numpy as np
import torch

from minphi.core.factory import KernelFactory
from minphi.eager.adapters.torch import adapter
from minphi.eager.apply import apply, checked_arguments
from minphi.eager.tracing import Arguments

_TRACEABLE = (torch.Tensor, np.ndarray, int, float, list, tuple)
_outside_the_graph = torch.compiler.disable(apply)


def trace(name: str, operands: Any, attributes: Any, wanted: Any, inplace: bool) -> Any:
    has_tensor = any([isinstance(operand, torch.Tensor) for operand in operands])
    if not has_tensor or not all([o is None or isinstance(o, _TRACEABLE) for o in operands]):
        return _outside_the_graph(name, operands, attributes, wanted, inplace)
    operands = tuple([torch.as_tensor(o) if isinstance(o, np.ndarray) else o for o in operands])
    return _call(name, operands, attributes, wanted, inplace)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _call(name: str, operands: Any, attributes: Any, wanted: Any, inplace: bool) -> Any:
    """Dynamo keeps this whole. The next stage runs it on fake tensors, and sees the operator."""
    attributes, wanted = checked_arguments(name, attributes, wanted)
    return adapter.apply(Arguments(KernelFactory.op(name), operands, attributes, wanted, inplace))
