"""The formulas that a user would write for the `formula-*` and `math-*` rows."""

import math
from collections.abc import Callable

from minphi.bench.expressions import MATH, PeerArray
from minphi.extension.formulas import Formula, elementwise

_ROOT_HALF, _NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)


def _gelu(x: float) -> float:
    return 0.5 * x * (1 + math.erf(x * _ROOT_HALF))


def _bias_gelu_grad(x: float, y: float, out_grad: float) -> tuple[float, float]:
    u = x + y
    slope = 0.5 * (1 + math.erf(u * _ROOT_HALF)) + u * _NORMAL_PEAK * math.exp(-0.5 * u * u)
    return out_grad * slope, out_grad * slope


def _snake_grad(x: float, y: float, out_grad: float) -> tuple[float, float]:
    sine = math.sin(y * x)
    slope = 2 * sine * math.cos(y * x)
    return out_grad * (1 + slope), out_grad * (x * slope - sine * sine / y) / y


def _calling(function: Callable[[float], float]) -> Formula:
    return lambda x: function(x)


FORMULAS: dict[str, Formula] = {
    **{name: _calling(getattr(math, name)) for name in MATH},
    "atan2": lambda x, y: math.atan2(x, y),
    "gelu": _gelu,
    "modulate": lambda x, y, z: x * (1 + y) + z,
    "modulate_grad": lambda x, y, out_grad: (out_grad * (1 + y), out_grad * x, out_grad),
    "bias_gelu": lambda x, y: _gelu(x + y),
    "bias_gelu_grad": _bias_gelu_grad,
    "snake": lambda x, y: x + math.sin(y * x) ** 2 / y,
    "snake_grad": _snake_grad,
}


def define(name: str, formula: Formula, *gradient: Formula) -> list[Callable[..., PeerArray]]:
    """The op, and its gradient if one is given."""
    formula.__name__ = f"bench_{name}"
    op = elementwise(formula)
    return [op, *map(op.gradient, gradient)]
