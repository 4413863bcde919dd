"""The formulas that a user would write for the `formula-*`, `row-*` and `math-*` rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from minphi import row
from minphi.bench.expressions import MATH, ArrayFunction
from minphi.extension.formula_kernels import Formula
from minphi.extension.formulas import elementwise, rowwise

_ROOT_HALF, _ROOT_TWO_OVER_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)


def _gelu(x: float) -> float:
    return 0.5 * x * (1 + math.erf(x * _ROOT_HALF))


def _geglu(x: float, y: float) -> float:
    return 0.5 * x * (1 + math.tanh(_ROOT_TWO_OVER_PI * (x + 0.044715 * x**3))) * y


def _huber(x: float, y: float) -> float:
    error = abs(x - y)
    if error < 1:
        return 0.5 * error * error
    return error - 0.5


def _layer_norm(x: float, y: float, z: float) -> float:
    x -= row.mean(x)
    return x / math.sqrt(row.mean(x * x) + 1e-5) * y + z


def _softmax(x: float) -> Any:
    weight = math.exp(x - row.max(x))
    return weight / row.sum(weight)


def _log_sum_exp(x: float) -> Any:
    top = row.max(x)
    return top + math.log(row.sum(math.exp(x - top)))


def _calling(function: Callable[[float], float]) -> Formula:
    return lambda x: function(x)


FORMULAS: dict[str, Formula] = {
    **{name: _calling(getattr(math, name)) for name in MATH},
    "atan2": lambda x, y: math.atan2(x, y),
    "gelu": _gelu,
    "swiglu": lambda x, y: x / (1 + math.exp(-x)) * y,
    "bias_gelu": lambda x, y: _gelu(x + y),
    "snake": lambda x, y: x + math.sin(y * x) ** 2 / y,
    "modulate": lambda x, y, z: x * (1 + y) + z,
    "mish": lambda x: x * math.tanh(math.log1p(math.exp(x))),
    "geglu": _geglu,
    "huber": _huber,
    "prelu": lambda x, y: max(x, 0) + y * min(x, 0),
}
ROW_FORMULAS: dict[str, Formula] = {
    "rms_norm": lambda x, y: x * y / math.sqrt(row.mean(x * x) + 1e-6),
    "layer_norm": _layer_norm,
    **dict.fromkeys(("softmax", "softmax_columns"), _softmax),
    "log_softmax": lambda x: x - _log_sum_exp(x),
    "cross_entropy": lambda x, label: _log_sum_exp(x) - row.sum(x if row.index() == label else 0.0),
}
FORMULAS |= ROW_FORMULAS


def define(name: str, formula: Formula, axis: int = -1) -> ArrayFunction:
    """The formula as an op, whose result comes in a tuple as a peer's does."""
    formula.__name__ = f"bench_{name}"
    op = partial(rowwise(formula), axis=axis) if name in ROW_FORMULAS else elementwise(formula)
    return lambda *inputs: (op(*inputs),)
