"""Where every op's function enters: the arguments are checked, and tracers get their turn."""

import sys
from typing import cast

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Arrays, Function, Op
from minphi.dispatch.arguments import INPLACE, checked_call
from minphi.dispatch.call import dispatch
from minphi.eager.tracing import CATCHING, Trace, apply_checked, catching_trace

_modules = sys.modules
_PROBE = cast(Trace, object())


class _Probed(BaseException):
    pass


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
        if catching_trace() is _PROBE:
            raise _Probed(op, operands, attributes, out, order, wanted, inplace)
        return apply_checked(*checked_call(op, operands, attributes, out, order, wanted, inplace))
    if attributes:
        attributes = op.check_attributes(attributes)
    return dispatch(op, operands, attributes, INPLACE if inplace else None)


def arguments_of(function: Function, args: Arrays, kwargs: dict[str, Array]) -> Arrays:
    """What an op's function would pass to `apply`, with its own defaults. Nothing runs."""
    token = CATCHING.set(_PROBE)
    try:
        function(*args, **kwargs)
    except _Probed as probed:
        return probed.args
    finally:
        CATCHING.reset(token)
    raise TypeError(f"{function!r} calls no op; pass an op's function")


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller, which must then stay out of our internals."""
    try:
        return _modules["torch"].compiler.is_dynamo_compiling()  # type: ignore[no-any-return]
    except (KeyError, AttributeError):  # torch is absent, or another thread is still importing it
        return False
