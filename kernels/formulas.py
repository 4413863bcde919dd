"""The arithmetic of every elementwise and row op, once, for both CPU and GPU.

A formula's parameters name the op's arguments that it reads, and it returns one value for each
output. Its floats all have the compute dtype. The engine broadcasts the inputs, and sums any result
whose output is smaller than they are. A gradient is derived unless its special cases differ.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from minphi import row
from minphi.core.dtypes import DTYPES, HALVES
from minphi.core.kernel import Signature
from minphi.core.meta import TensorMeta
from minphi.kernels.functions import CopyKernel
from minphi.kernels.functions import FunctionKernel as formula

# Like a user's formula, it takes bool and integer tensors as they are.
open_formula = partial(formula, keeps_kinds=True)
row_formula = partial(open_formula, along_rows=True)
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
def subtract(x: float, y: float) -> float:
    return x - y


@formula
def multiply(x: float, y: float) -> float:
    return x * y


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
def fmin(x: float, y: float) -> float:
    return x if (x <= y) | (y != y) else y


@formula
def absolute(x: float) -> float:
    return abs(x)


add_grad = add.derived("add_grad")
subtract_grad = subtract.derived("subtract_grad")
multiply_grad = multiply.derived("multiply_grad")
fmax_grad = fmax.derived("fmax_grad")
fmin_grad = fmin.derived("fmin_grad")
absolute_grad = absolute.derived("abs_grad")


@open_formula
def exp(x: float) -> float:
    return math.exp(x)


@open_formula
def log(x: float) -> float:
    return math.log(x)


@open_formula
def sqrt(x: float) -> float:
    return math.sqrt(x)


@open_formula
def tanh(x: float) -> float:
    return math.tanh(x)


@open_formula
def sigmoid(x: float) -> float:
    return 1 / (1 + math.exp(-float(x)))  # an integer would wrap


@open_formula
def relu(x: float) -> float:
    return 0 if x <= 0 else x


@open_formula
def silu(x: float) -> float:
    return x / (1 + math.exp(-float(x)))


@open_formula
def gelu(x: float, approximate: bool = False) -> float:
    if approximate:
        return 0.5 * x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + math.erf(x * math.sqrt(0.5)))


@open_formula
def swiglu(x: float, y: float) -> float:
    return x / (1 + math.exp(-float(x))) * y


@open_formula
def clip(x: float, min: float | None = None, max: float | None = None) -> float:
    if min is not None:
        x = min if (x < min) | (min != min) else x
    if max is not None:
        x = max if (x > max) | (max != max) else x
    return x


@open_formula
def where(condition: bool, x: float, y: float) -> float:
    return x if condition else y


@open_formula
def adamw(
    param: float,
    grad: float,
    moment1: float,
    moment2: float,
    step: float,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> tuple[float, float, float]:
    moment1 += (1 - beta1) * (grad - moment1)
    moment2 = beta2 * moment2 + (1 - beta2) * grad * grad
    # These are 1 - beta ** step, which would cancel in float32 at the first steps.
    bias1, bias2 = -math.expm1(step * math.log(beta1)), -math.expm1(step * math.log(beta2))
    scale = math.sqrt(moment2) * (1 / math.sqrt(bias2)) + eps
    return param * (1 - lr * weight_decay) - lr / bias1 * (moment1 / scale), moment1, moment2


@row_formula
def softmax(x: float) -> float:
    weight = math.exp(x - row.max(float(x)))
    return weight / row.sum(weight)


@row_formula
def log_softmax(x: float) -> float:
    shifted = x - row.max(float(x))
    return shifted - math.log(row.sum(math.exp(shifted)))


@row_formula
def rms_norm(x: float, weight: float | None = None, eps: float = 1e-6) -> float:
    x = x * (1 / math.sqrt(row.mean(float(x) * x) + eps))
    return x if weight is None else x * weight


@row_formula
def layer_norm(
    x: float, weight: float | None = None, bias: float | None = None, eps: float = 1e-5
) -> float:
    x -= row.mean(x)
    x *= 1 / math.sqrt(row.mean(x * x) + eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _with_row_axis(signature: Signature) -> Signature:
    return _with_axes(signature, "logits", (-1,))


@partial(row_formula, align=_with_row_axis)
def cross_entropy(logits: float, label: int, ignore_index: int = -100) -> float:
    label = int(label)  # even a uint64
    top, chosen = row.max(float(logits)), row.sum(logits if row.index() == label else 0.0)
    loss = math.log(row.sum(math.exp(logits - top))) + (top - chosen)
    if label == ignore_index:
        return 0.0
    return loss * (1.0 if 0 <= label < row.length() else math.nan)  # so its gradient is NaN too


def identity(x: float) -> float:
    return x


@formula
def cast_grad(out_grad: float) -> float:
    return out_grad


def _copy_halves_as_bits(signature: Signature) -> Signature:
    """A trip through float32 would change a NaN's bits."""
    x, (out,) = signature.inputs["x"], signature.outputs
    if not (x and out and x.dtype == out.dtype and x.dtype in HALVES) or x.is_number:
        return signature
    bits = DTYPES["uint16"]
    x, out = x._replace(dtype=bits), out._replace(dtype=bits)
    return Signature(signature.backend, bits, {"x": x}, signature.attributes, (out,))


def _with_summed_axes(signature: Signature) -> Signature:
    return _with_axes(signature, "x", signature.attributes["axis"])


def _with_axes(signature: Signature, name: str, axes: Sequence[int]) -> Signature:
    """Each tensor that is shaped like a sum of the named one gets back its axes, at length 1."""
    x = signature.inputs[name]
    assert x

    def restored(meta: TensorMeta | None) -> TensorMeta | None:
        if not (meta and 0 < len(meta.shape) < len(x.shape)):
            return meta
        shape, strides = list(meta.shape), list(meta.strides)
        for axis in sorted(axis % len(x.shape) for axis in axes):
            shape.insert(axis, 1)
            strides.insert(axis, 0)
        return meta._replace(shape=tuple(shape), strides=tuple(strides))

    inputs = {name: restored(meta) for name, meta in signature.inputs.items()}
    return replace(signature, inputs=inputs, outputs=tuple(map(restored, signature.outputs)))


def _align_sum(signature: Signature) -> Signature:
    (out,) = signature.outputs
    assert out
    return replace(_with_summed_axes(signature), dtype=out.dtype)


cast = CopyKernel(identity, align=_copy_halves_as_bits)
total = CopyKernel(identity, align=_align_sum)
total_grad = formula(cast_grad.source, align=_with_summed_axes)
