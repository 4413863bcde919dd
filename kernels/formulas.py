"""The arithmetic of every elementwise op, once, for both CPU and GPU.

A formula's parameters name the op's inputs that it reads, and it returns one value for each
output. Its values and float literals all have the compute dtype. The engine broadcasts the inputs,
and sums any result whose output is smaller than they are.
"""

import math

from minphi.core.dtypes import DTYPES, HALVES
from minphi.core.kernel import Signature
from minphi.core.meta import TensorMeta
from minphi.kernels.elementwise import ElementwiseKernel as formula
from minphi.kernels.plan.body import identity

Pair = tuple[float, float]


@formula
def lerp(x: float, y: float, weight: float) -> float:
    # Stepping from the nearer end makes both ends exact.
    start, step = (x, weight) if abs(weight) < 0.5 else (y, weight - 1.0)
    gap = y - x
    # Finite ends can be further apart than the largest float, but their halves cannot.
    overflows = abs(gap) == math.inf
    return start + (2.0 * step if overflows else step) * (0.5 * y - 0.5 * x if overflows else gap)


@formula
def lerp_grad(weight: float, out_grad: float) -> Pair:
    return out_grad * (1.0 - weight), out_grad * weight


@formula
def lerp_weight_grad(x: float, y: float, out_grad: float) -> float:
    return out_grad * (y - x)


@formula
def add(x: float, y: float) -> float:
    return x + y


@formula
def add_grad(out_grad: float) -> Pair:
    return out_grad, out_grad


@formula
def subtract(x: float, y: float) -> float:
    return x - y


@formula
def subtract_grad(out_grad: float) -> Pair:
    return out_grad, -out_grad


@formula
def multiply(x: float, y: float) -> float:
    return x * y


@formula
def multiply_grad(x: float, y: float, out_grad: float) -> Pair:
    return out_grad * y, out_grad * x


@formula
def divide(x: float, y: float) -> float:
    return x / y


@formula
def divide_grad(x: float, y: float, out_grad: float) -> Pair:
    # y * y could overflow, and `out` has already been rounded if it is a half type.
    return out_grad / y, -out_grad * (x / y / y)


@formula
def elementwise_pow(x: float, y: float) -> float:
    return x * x if y == 2.0 else math.pow(x, y)


@formula
def elementwise_pow_grad(x: float, y: float, out_grad: float) -> Pair:
    x_grad = 0.0 if y == 0.0 else out_grad * (y * math.pow(x, y - 1.0))
    y_slope = 0.0 if x == 0.0 and y >= 0.0 else math.pow(x, y) * math.log(x)
    return x_grad, out_grad * y_slope


@formula
def maximum(x: float, y: float) -> float:
    return x if (x >= y) | (x != x) else y


@formula
def maximum_grad(x: float, y: float, out_grad: float) -> Pair:
    share = 0.5 * out_grad if x == y else out_grad
    return 0.0 if x < y else share, 0.0 if x > y else share


@formula
def minimum(x: float, y: float) -> float:
    return x if (x <= y) | (x != x) else y


@formula
def minimum_grad(x: float, y: float, out_grad: float) -> Pair:
    share = 0.5 * out_grad if x == y else out_grad
    return 0.0 if x > y else share, 0.0 if x < y else share


@formula
def fmax(x: float, y: float) -> float:
    return x if (x >= y) | (y != y) else y


@formula
def fmax_grad(x: float, y: float, out_grad: float) -> Pair:
    return (out_grad, 0.0) if (x >= y) | (y != y) else (0.0, out_grad)


@formula
def fmin(x: float, y: float) -> float:
    return x if (x <= y) | (y != y) else y


@formula
def fmin_grad(x: float, y: float, out_grad: float) -> Pair:
    return (out_grad, 0.0) if (x <= y) | (y != y) else (0.0, out_grad)


@formula
def absolute(x: float) -> float:
    return abs(x)


@formula
def absolute_grad(x: float, out_grad: float) -> float:
    return out_grad * (1.0 if x > 0.0 else -1.0 if x < 0.0 else 0.0)


@formula
def cast_grad(out_grad: float) -> float:
    return out_grad


def _with_summed_axes(meta: TensorMeta | None, signature: Signature) -> TensorMeta:
    """A sum's result, with the axes that it dropped put back at length 1."""
    x, axes = signature.inputs["x"], signature.attributes["axis"]
    assert x and meta
    if not meta.shape or signature.attributes["keepdim"]:
        return meta
    shape, strides = list(meta.shape), list(meta.strides)
    for axis in sorted(axis % len(x.shape) for axis in axes):
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return TensorMeta(tuple(shape), tuple(strides), meta.dtype, meta.device)


def _copy_halves_as_bits(signature: Signature) -> Signature:
    """A trip through float32 would change a NaN's bits."""
    x, (out,) = signature.inputs["x"], signature.outputs
    if not (x and out and x.dtype == out.dtype and x.dtype in HALVES) or x.is_number:
        return signature
    bits = DTYPES["uint16"]
    x, out = x._replace(dtype=bits), out._replace(dtype=bits)
    return Signature(signature.backend, bits, {"x": x}, signature.attributes, (out,))


def _align_sum(signature: Signature) -> Signature:
    out = _with_summed_axes(signature.outputs[0], signature)
    return Signature(signature.backend, out.dtype, signature.inputs, signature.attributes, (out,))


def _align_sum_grad(signature: Signature) -> Signature:
    out_grad = _with_summed_axes(signature.inputs["out_grad"], signature)
    inputs = signature.inputs | {"out_grad": out_grad}
    return Signature(signature.backend, signature.dtype, inputs, {}, signature.outputs)


cast = formula(identity, align=_copy_halves_as_bits)
total = formula(identity, align=_align_sum)
total_grad = formula(cast_grad.formula, align=_align_sum_grad)
