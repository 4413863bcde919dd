"""Each elementwise op as array expressions, for NumPy, torch and JAX alike.

`xp` is the library's module. A gradient is the ops that PyTorch's autograd runs for it, before any
sum, and may use the forward result as autograd does.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

PeerArray: TypeAlias = Any  # of whichever library runs the row
PeerArrays: TypeAlias = Sequence[PeerArray]
ArrayFunction: TypeAlias = Callable[..., PeerArrays]


def lerp(xp: ModuleType, x: PeerArray, y: PeerArray, weight: PeerArray) -> PeerArray:
    return xp.lerp(x, y, weight) if hasattr(xp, "lerp") else x + weight * (y - x)


def _maximum_grad(xp: ModuleType, x: PeerArray, y: PeerArray, out_grad: PeerArray) -> PeerArrays:
    share = xp.where(x == y, out_grad / 2, out_grad)
    return xp.where(x < y, 0, share), xp.where(x > y, 0, share)


def _pow_grad(
    xp: ModuleType, x: PeerArray, y: PeerArray, out: PeerArray, out_grad: PeerArray
) -> PeerArrays:
    x_grad = xp.where(y == 0, 0, out_grad * (y * x ** (y - 1)))
    return x_grad, out_grad * xp.where((x == 0) & (y >= 0), 0, out * xp.log(x))


# The parameters after `xp` name the inputs that a workload makes.
EXPRESSIONS: dict[str, ArrayFunction] = {
    "lerp": lambda xp, x, y, weight: (lerp(xp, x, y, weight),),
    "lerp_grad": lambda xp, weight, out_grad: (out_grad * (1 - weight), out_grad * weight),
    "add": lambda xp, x, y: (x + y,),
    "multiply": lambda xp, x, y: (x * y,),
    "multiply_grad": lambda xp, x, y, out_grad: (out_grad * y, out_grad * x),
    "divide": lambda xp, x, y: (x / y,),
    "divide_grad": lambda xp, x, y, out_grad: (out_grad / y, -out_grad * (x / y / y)),
    "maximum": lambda xp, x, y: (xp.maximum(x, y),),
    "maximum_grad": _maximum_grad,
    "elementwise_pow": lambda xp, x, y: (x**y,),
    "elementwise_pow_grad": _pow_grad,
}


def parameters(op: str) -> tuple[str, ...]:
    code = EXPRESSIONS[op].__code__
    return code.co_varnames[1 : code.co_argcount]
