"""Each op as array expressions, for NumPy, torch and JAX alike.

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
        return (xp.nn.functional.gelu(x),)
    return (x * _math("erfc")(np, -x / math.sqrt(2))[0] / 2,)


# What a user would write in place of each formula. Those after `gelu` are for torch alone, whose
# autograd supplies their gradients.
FORMULA_EXPRESSIONS: dict[str, ArrayFunction] = {
    **{name: _math(name) for name in MATH},
    "atan2": lambda xp, x, y: (xp.atan2(x, y),),
    "gelu": _gelu,
    "swiglu": lambda xp, x, y: (xp.nn.functional.silu(x) * y,),
    "bias_gelu": lambda xp, x, y: (xp.nn.functional.gelu(x + y),),
    "snake": lambda xp, x, y: (x + xp.sin(y * x) ** 2 / y,),
    "modulate": lambda xp, x, y, z: (x * (1 + y) + z,),
    "mish": lambda xp, x: (xp.nn.functional.mish(x),),
    "geglu": lambda xp, x, y: (xp.nn.functional.gelu(x, approximate="tanh") * y,),
    "huber": lambda xp, x, y: (xp.nn.functional.huber_loss(x, y, reduction="none"),),
    "prelu": lambda xp, x, y: (xp.nn.functional.prelu(x, y.flatten()),),
    "rms_norm": lambda xp, x, y: (xp.nn.functional.rms_norm(x, y.shape, y, 1e-6),),
    "layer_norm": lambda xp, x, y, z: (xp.nn.functional.layer_norm(x, y.shape, y, z),),
    "softmax": lambda xp, x: (x.softmax(-1),),
    "softmax_columns": lambda xp, x: (x.softmax(0),),
    "log_softmax": lambda xp, x: (x.log_softmax(-1),),
    "cross_entropy": lambda xp, x, label: (
        xp.nn.functional.cross_entropy(x, label[:, 0], reduction="none")[:, None],
    ),
}


def through_autograd(torch: ModuleType, forward: ArrayFunction) -> ArrayFunction:
    """From the inputs and `out_grad` to the result and every float input's gradient."""

    def step(*inputs: PeerArray) -> PeerArrays:
        # A leaf's node keeps the stream of its first use, so an old one would break a capture.
        leaves = [one.detach().requires_grad_(one.is_floating_point()) for one in inputs[:-1]]
        (out,), floats = forward(*leaves), [one for one in leaves if one.requires_grad]
        return out.detach(), *torch.autograd.grad(out, floats, inputs[-1].to(out.dtype))

    return step


def parameters(op: str) -> tuple[str, ...]:
    if op not in EXPRESSIONS and op.endswith("_grad"):
        return (*parameters(op.removesuffix("_grad")), "out_grad")
    code = (EXPRESSIONS if op in EXPRESSIONS else FORMULA_EXPRESSIONS)[op].__code__
    return code.co_varnames[1 : code.co_argcount]
