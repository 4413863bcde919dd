"""Where every op's function enters: the arguments are checked, and tracers get their turn."""

import sys

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Arrays, Op
from minphi.dispatch.arguments import INPLACE, checked_call
from minphi.dispatch.call import dispatch
from minphi.eager.tracing import apply_checked, catching_trace

_modules = sys.modules


def apply(
    op: Op,
    operands: Arrays,
    attributes: Attributes = (),
    out: Array = None,
    order: object = None,
    wanted: object = None,
    inplace: bool = False,
) -> Array:
    if "torch" in _modules and is_compiling():
        from minphi.eager.dynamo import trace  # Dynamo can follow no other kind of late import

        return trace(op, operands, attributes, out, order, wanted, inplace)
    if out is not None or order is not None or wanted is not None or catching_trace():
        return apply_checked(*checked_call(op, operands, attributes, out, order, wanted, inplace))
    if attributes:
        attributes = op.check_attributes(attributes)
    return dispatch(op, operands, attributes, INPLACE if inplace else None)


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller, which must then stay out of our internals."""
    try:
        return _modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):  # torch is absent, or another thread is still importing it
        return False
