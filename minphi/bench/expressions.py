"""Each elementwise op as array expressions, for NumPy, torch and JAX alike.

`xp` is the library's module. A gradient is the ops that PyTorch's autograd runs for it, before any
sum, and may use the forward result as autograd does.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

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

# Users' formulas, for torch and for NumPy's reference. Each gives its result and then any backward:
# a function of `out_grad` and a `sum_to`, which keeps values from the forward, as autograd does.
MATH = (
    "erf", "erfc", "sin", "cos", "tan", "atan", "atan2", "log1p", "expm1", "log2", "log10",
    "sinh", "cosh", "tanh",
)  # fmt: skip


def _math(name: str) -> ArrayFunction:
    def evaluate(xp: ModuleType, x: PeerArray) -> PeerArrays:
        if hasattr(xp, name):
            return (getattr(xp, name)(x),)
        return (np.fromiter(map(getattr(math, name), x.flat), float, x.size).reshape(x.shape),)

    return evaluate


def _gelu(xp: ModuleType, x: PeerArray) -> PeerArrays:
    if xp is not np:
        return xp.nn.functional.gelu(x), lambda g, _: (xp.ops.aten.gelu_backward(g, x),)
    share = _math("erfc")(np, -x / math.sqrt(2))[0] / 2
    return x * share, lambda g, _: (g * (share + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),)


def _bias_gelu(xp: ModuleType, x: PeerArray, y: PeerArray) -> PeerArrays:
    def backward(g: PeerArray, sum_to: Callable[..., PeerArray]) -> PeerArrays:
        (x_grad,) = gelu_backward(g, sum_to)
        return x_grad, sum_to(x_grad, y.shape)

    out, gelu_backward = _gelu(xp, x + y)
    return out, backward


def _modulate(xp: ModuleType, x: PeerArray, y: PeerArray, z: PeerArray) -> PeerArrays:
    scale = 1 + y
    return x * scale + z, lambda g, sum_to: (g * scale, sum_to(g * x, y.shape), sum_to(g, z.shape))


def _snake(xp: ModuleType, x: PeerArray, y: PeerArray) -> PeerArrays:
    def backward(g: PeerArray, sum_to: Callable[..., PeerArray]) -> PeerArrays:
        angle_grad = g / y * (2 * sine) * xp.cos(angle)
        y_grad = sum_to(-g * (square / y / y), y.shape) + sum_to(angle_grad * x, y.shape)
        return g + angle_grad * y, y_grad

    angle = y * x
    sine = xp.sin(angle)
    square = sine**2
    return x + square / y, backward


FORMULA_EXPRESSIONS: dict[str, ArrayFunction] = {
    **{name: _math(name) for name in MATH},
    "atan2": lambda xp, x, y: (xp.atan2(x, y),),
    "gelu": _gelu,
    "bias_gelu": _bias_gelu,
    "modulate": _modulate,
    "snake": _snake,
}


def parameters(op: str) -> tuple[str, ...]:
    if op not in EXPRESSIONS and op.endswith("_grad"):
        return (*parameters(op.removesuffix("_grad")), "out_grad")
    code = (EXPRESSIONS if op in EXPRESSIONS else FORMULA_EXPRESSIONS)[op].__code__
    return code.co_varnames[1 : code.co_argcount]
