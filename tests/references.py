"""Every elementwise op in NumPy, before any summing. A function takes the op's tensors by name."""

import math

import numpy as np

import minphi as mp
from minphi.testing.reference import sum_to
from tests.support import EPSILON, FLOATS, assert_same, random, run


def _split(x_wins, ties, g):
    share = np.where(x_wins, 1, np.where(ties, 0.5, 0))
    return g * share, g * (1 - share)


ELEMENTWISE = {
    "lerp": lambda x, y, weight: x + weight * (y - x),
    "lerp_grad": lambda weight, out_grad, **_: (out_grad * (1 - weight), out_grad * weight),
    "lerp_weight_grad": lambda x, y, out_grad, **_: out_grad * (y - x),
    "add": lambda x, y: x + y,
    "add_grad": lambda out_grad, **_: (out_grad, out_grad),
    "subtract": lambda x, y: x - y,
    "subtract_grad": lambda out_grad, **_: (out_grad, -out_grad),
    "multiply": lambda x, y: x * y,
    "multiply_grad": lambda x, y, out_grad: (out_grad * y, out_grad * x),
    "divide": lambda x, y: x / y,
    "divide_grad": lambda x, y, out_grad, **_: (out_grad / y, -out_grad * x / y**2),
    "elementwise_pow": lambda x, y: x**y,
    "elementwise_pow_grad": lambda x, y, out_grad: (
        out_grad * y * x ** (y - 1),
        out_grad * x**y * np.log(x),
    ),
    "maximum": lambda x, y: np.maximum(x, y),
    "maximum_grad": lambda x, y, out_grad: _split(x > y, x == y, out_grad),
    "minimum": lambda x, y: np.minimum(x, y),
    "minimum_grad": lambda x, y, out_grad: _split(x < y, x == y, out_grad),
    "fmax": lambda x, y: np.fmax(x, y),
    "fmax_grad": lambda x, y, out_grad: _split(x >= y, False, out_grad),
    "fmin": lambda x, y: np.fmin(x, y),
    "fmin_grad": lambda x, y, out_grad: _split(x <= y, False, out_grad),
    "abs": lambda x: np.abs(x),
    "abs_grad": lambda x, out_grad: out_grad * np.sign(x),
    "exp": lambda x: np.exp(x),
    "log": lambda x: np.log(x),
    "sqrt": lambda x: np.sqrt(x),
    "tanh": lambda x: np.tanh(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [float])(x * 0.5**0.5)) / 2,
    "swiglu": lambda x, y: x / (1 + np.exp(-x)) * y,
}
# These take attributes or operands of other kinds, and have tests of their own.
TESTED_ELSEWHERE = {"sum", "sum_grad", "cast", "cast_grad", "kthvalue", "kthvalue_grad"}
TESTED_ELSEWHERE |= {"relu", "clip", "where", "adamw"}
ROW_OPS = ["softmax", "log_softmax", "rms_norm", "layer_norm", "cross_entropy"]
TESTED_ELSEWHERE |= {*ROW_OPS}


def make_inputs(op, dtype, shapes):
    """Random inputs. `shapes` are those of x, y and weight, as far as the op has them."""
    names = mp.KernelFactory.op(op).inputs
    given = {n: s for n, s in zip(("x", "y", "weight"), shapes, strict=False) if n in names}
    full = np.broadcast_shapes(*given.values())
    inputs = {n: random(given.get(n, full), dtype, seed) for seed, n in enumerate(names)}
    if "pow" in op or "divide" in op or op in ("log", "sqrt"):
        name = "y" if "divide" in op else "x"
        inputs[name] = np.asarray(np.abs(inputs[name]) + 0.5).astype(inputs[name].dtype)
    return inputs


def check(op, device, inputs, dtype):
    """Compares with float64, allowing one rounding to `dtype` and a few for each term."""
    exact = dtype not in FLOATS
    wide = {n: np.asarray(a, None if exact else np.float64) for n, a in inputs.items()}
    terms = ELEMENTWISE[op](**wide)
    terms = terms if isinstance(terms, tuple) else (terms,)
    full = np.broadcast_shapes(*(a.shape for a in wide.values()))
    outputs, results = mp.KernelFactory.op(op).outputs, run(op, device, *inputs.values())
    for name, got, term in zip(outputs, results, terms, strict=True):
        term = np.broadcast_to(term, full)
        if exact:
            assert_same(got, term)
            continue
        shape = full if name == "out" else wide[name.removesuffix("_grad")].shape
        assert (got.shape, got.dtype.name) == (shape, dtype)
        want, size = sum_to(term.astype(np.longdouble), shape), sum_to(np.abs(term), shape)
        arithmetic = EPSILON["float64" if dtype == "float64" else "float32"]
        bound = EPSILON[dtype] * (np.abs(want) + 1e-4) + 8 * arithmetic * (size + 2)
        error = np.abs(got.astype(np.float64) - want)
        assert np.all(error <= bound), f"{op} {name}: off by {np.max(error - bound)}"
    return results


SELECTION_OPS = ["topk", "median", "nanmedian", "quantile", "nanquantile"]
