# Generated from ops.yaml by `python -m codegen`. Do not edit.
"""The ops, as typed functions."""

from collections.abc import Sequence
from typing import Literal as _Literal

from numpy.typing import DTypeLike

from minphi.core.op import Array
from minphi.eager.apply import apply as _call
from minphi.eager.tensor import Operand
from minphi.op_table import OPS as _OPS

__all__ = [
    'abs',
    'abs_grad',
    'adamw',
    'adamw_',
    'add',
    'add_',
    'add_grad',
    'cast',
    'cast_grad',
    'clip',
    'cross_entropy',
    'divide',
    'divide_',
    'divide_grad',
    'elementwise_pow',
    'elementwise_pow_grad',
    'exp',
    'fmax',
    'fmax_grad',
    'fmin',
    'fmin_grad',
    'gelu',
    'kthvalue',
    'kthvalue_grad',
    'layer_norm',
    'lerp',
    'lerp_',
    'lerp_grad',
    'lerp_weight_grad',
    'log',
    'log_softmax',
    'maximum',
    'maximum_grad',
    'median',
    'median_grad',
    'minimum',
    'minimum_grad',
    'multiply',
    'multiply_',
    'multiply_grad',
    'nanmedian',
    'nanmedian_grad',
    'nanquantile',
    'nanquantile_grad',
    'quantile',
    'quantile_grad',
    'relu',
    'rms_norm',
    'sigmoid',
    'silu',
    'softmax',
    'sqrt',
    'subtract',
    'subtract_',
    'subtract_grad',
    'sum',
    'sum_grad',
    'swiglu',
    'tanh',
    'topk',
    'topk_grad',
    'where',
]


def lerp(x: Operand, y: Operand, weight: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Interpolate linearly from x to y: x + weight * (y - x). On finite inputs the result is
    exactly x at weight 0, y at weight 1, and x where x equals y.
    """
    return _call(_lerp_9af1f8, (x, y, weight), (), out, order, None)


def lerp_grad(x: Operand, y: Operand, weight: Operand, out: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradients of lerp for x and y.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_lerp_grad_adac44, (x, y, weight, out, out_grad), (), None, order, wanted)


def lerp_weight_grad(x: Operand, y: Operand, weight: Operand, out_grad: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of lerp for weight."""
    return _call(_lerp_weight_grad_64f870, (x, y, weight, out_grad), (), out, order, None)


def kthvalue(x: Operand, k: int, axis: int = -1, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """The k-th smallest value along an axis, and its int64 index. k counts from 1 and NaN sorts
    last. The index is entry k-1 of a stable argsort.

    Returns the named tuple (values, indices).
    """
    return _call(_kthvalue_93038d, (x,), (k, axis, keepdim), out, None, None)


def kthvalue_grad(x: Operand, indices: Operand, out_grad: Operand, k: int, axis: int = -1, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Gradient of kthvalue, which is out_grad where the position equals the index and 0 elsewhere."""
    return _call(_kthvalue_grad_c84763, (x, indices, out_grad), (k, axis, keepdim), out, None, None)


def add(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x + y."""
    return _call(_add_ad2609, (x, y), (), out, order, None)


def add_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of add.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_add_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def subtract(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x - y."""
    return _call(_subtract_ad2609, (x, y), (), out, order, None)


def subtract_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of subtract.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_subtract_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def multiply(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x * y."""
    return _call(_multiply_ad2609, (x, y), (), out, order, None)


def multiply_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of multiply.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_multiply_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def divide(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x / y. Division by zero follows IEEE 754."""
    return _call(_divide_ad2609, (x, y), (), out, order, None)


def divide_grad(x: Operand, y: Operand, out: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of divide.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_divide_grad_1b1240, (x, y, out, out_grad), (), None, order, wanted)


def elementwise_pow(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x to the power y."""
    return _call(_elementwise_pow_ad2609, (x, y), (), out, order, None)


def elementwise_pow_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of elementwise_pow.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_elementwise_pow_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def maximum(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The larger of x and y, or NaN if either is NaN."""
    return _call(_maximum_ad2609, (x, y), (), out, order, None)


def maximum_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of maximum. A tie splits it evenly.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_maximum_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def minimum(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The smaller of x and y, or NaN if either is NaN."""
    return _call(_minimum_ad2609, (x, y), (), out, order, None)


def minimum_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of minimum. A tie splits it evenly.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_minimum_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def fmax(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The larger of x and y, ignoring NaN."""
    return _call(_fmax_ad2609, (x, y), (), out, order, None)


def fmax_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of fmax. A tie goes to x.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_fmax_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def fmin(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The smaller of x and y, ignoring NaN."""
    return _call(_fmin_ad2609, (x, y), (), out, order, None)


def fmin_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of fmin. A tie goes to x.

    Returns the named tuple (x_grad, y_grad). `wanted` holds one bool an output; an unwanted
    output is not computed and is None.
    """
    return _call(_fmin_grad_81bcbb, (x, y, out_grad), (), out, order, wanted)


def abs(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The absolute value of x."""
    return _call(_abs_df7710, (x,), (), out, order, None)


def abs_grad(x: Operand, out_grad: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of abs, which is 0 at 0."""
    return _call(_abs_grad_3d1112, (x, out_grad), (), out, order, None)


def sum(x: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Sum over one axis or several; over all if axis is None or empty. Bools and integers give
    int64.
    """
    return _call(_sum_a88b70, (x,), (axis, keepdim), out, None, None)


def sum_grad(x: Operand, out_grad: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Gradient of sum, which is out_grad repeated along the summed axes."""
    return _call(_sum_grad_a3b0be, (x, out_grad), (axis, keepdim), out, None, None)


def cast(x: Operand, dtype: DTypeLike, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """A copy of x in another dtype. Float to integer truncates and saturates, and NaN gives 0."""
    return _call(_cast_60f353, (x,), (dtype,), out, order, None)


def cast_grad(x: Operand, out_grad: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """Gradient of cast, which is out_grad in x's dtype."""
    return _call(_cast_grad_3d1112, (x, out_grad), (), out, order, None)


def exp(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """e to the power x."""
    return _call(_exp_df7710, (x,), (), out, order, None)


def log(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The natural logarithm of x."""
    return _call(_log_df7710, (x,), (), out, order, None)


def sqrt(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The square root of x."""
    return _call(_sqrt_df7710, (x,), (), out, order, None)


def tanh(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """The hyperbolic tangent of x."""
    return _call(_tanh_df7710, (x,), (), out, order, None)


def sigmoid(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """1 / (1 + exp(-x))."""
    return _call(_sigmoid_df7710, (x,), (), out, order, None)


def relu(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x where it is positive or NaN, and 0 elsewhere. The gradient at 0 is 0."""
    return _call(_relu_df7710, (x,), (), out, order, None)


def silu(x: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x * sigmoid(x)."""
    return _call(_silu_df7710, (x,), (), out, order, None)


def gelu(x: Operand, approximate: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x times the standard normal distribution function of x, which `approximate` takes from tanh
    in place of erf.
    """
    return _call(_gelu_b4cd34, (x,), (approximate,), out, order, None)


def swiglu(x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """silu(x) * y."""
    return _call(_swiglu_ad2609, (x, y), (), out, order, None)


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x, raised to min and then lowered to max. Either bound may be None, and a NaN in any of the
    three gives NaN. On a bound, the gradient goes to x.
    """
    return _call(_clip_cdb77e, (x, min, max), (), out, order, None)


def where(condition: Operand, x: Operand, y: Operand, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """x where the condition is not zero, and y elsewhere."""
    return _call(_where_31238f, (condition, x, y), (), out, order, None)


def adamw(param: Operand, grad: Operand, moment1: Operand, moment2: Operand, step: Operand, lr: Operand = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08, weight_decay: float = 0.01, *, out: Operand | tuple[Operand | None, ...] | None = None, order: _Literal['C', 'K'] | None = None) -> Array:
    """One step of AdamW, as torch.optim.AdamW takes it. step counts from 1. step and lr may be
    numbers or tensors, and do not affect the dtype.

    Returns the named tuple (param, moment1, moment2).
    """
    return _call(_adamw_594a01, (param, grad, moment1, moment2, step, lr), (beta1, beta2, eps, weight_decay), out, order, None)


def softmax(x: Operand, axis: int = -1, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """exp(x), divided by its sum along the axis."""
    return _call(_softmax_949d80, (x,), (axis,), out, None, None)


def log_softmax(x: Operand, axis: int = -1, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """The logarithm of softmax, which stays finite where that would round to 0."""
    return _call(_log_softmax_949d80, (x,), (axis,), out, None, None)


def rms_norm(x: Operand, weight: Operand | None = None, eps: float = 1e-06, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """x / sqrt(mean(x * x) + eps) * weight, with the mean along the last axis."""
    return _call(_rms_norm_f0305e, (x, weight), (eps,), out, None, None)


def layer_norm(x: Operand, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-05, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, along the last axis."""
    return _call(_layer_norm_c80fc6, (x, weight, bias), (eps,), out, None, None)


def cross_entropy(logits: Operand, label: Operand, ignore_index: int = -100, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Minus log_softmax of each row of logits at its label, in float32 for half types. label lacks
    the last axis. A label of ignore_index gives 0, and any other outside the row gives NaN.
    """
    return _call(_cross_entropy_8a25c5, (logits, label), (ignore_index,), out, None, None)


def topk(x: Operand, k: int, axis: int = -1, largest: bool = True, sorted: bool = True, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """The first k of a stable sort along an axis, descending if largest, and their int64 indices.
    NaN is the largest value. If not sorted, the same k come in the order of their indices.

    Returns the named tuple (values, indices).
    """
    return _call(_topk_c47f82, (x,), (k, axis, largest, sorted), out, None, None)


def topk_grad(x: Operand, indices: Operand, out_grad: Operand, k: int, axis: int = -1, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Gradient of topk, which is out_grad at the indices and 0 elsewhere."""
    return _call(_topk_grad_271c34, (x, indices, out_grad), (k, axis), out, None, None)


def median(x: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """The median over one axis or several; over all if axis is None. A NaN among them gives NaN."""
    return _call(_median_a88b70, (x,), (axis, keepdim), out, None, None)


def median_grad(x: Operand, out_grad: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Gradient of median, which the two neighbours share by their weights."""
    return _call(_median_grad_a3b0be, (x, out_grad), (axis, keepdim), out, None, None)


def nanmedian(x: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """As median, but NaNs are skipped."""
    return _call(_nanmedian_a88b70, (x,), (axis, keepdim), out, None, None)


def nanmedian_grad(x: Operand, out_grad: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False, *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Gradient of nanmedian, which the two neighbours share by their weights."""
    return _call(_nanmedian_grad_a3b0be, (x, out_grad), (axis, keepdim), out, None, None)


def quantile(x: Operand, q: float | Sequence[float], axis: int | Sequence[int] | None = None, keepdim: bool = False, method: str = 'linear', *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """The q-th quantile, as NumPy's. A sequence of q adds a first axis. method is linear, lower,
    higher, nearest or midpoint.
    """
    return _call(_quantile_b5be2b, (x,), (q, axis, keepdim, method), out, None, None)


def quantile_grad(x: Operand, out_grad: Operand, q: float | Sequence[float], axis: int | Sequence[int] | None = None, keepdim: bool = False, method: str = 'linear', *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Gradient of quantile, which the two neighbours share by their weights."""
    return _call(_quantile_grad_e14e31, (x, out_grad), (q, axis, keepdim, method), out, None, None)


def nanquantile(x: Operand, q: float | Sequence[float], axis: int | Sequence[int] | None = None, keepdim: bool = False, method: str = 'linear', *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """As quantile, but NaNs are skipped."""
    return _call(_nanquantile_b5be2b, (x,), (q, axis, keepdim, method), out, None, None)


def nanquantile_grad(x: Operand, out_grad: Operand, q: float | Sequence[float], axis: int | Sequence[int] | None = None, keepdim: bool = False, method: str = 'linear', *, out: Operand | tuple[Operand | None, ...] | None = None) -> Array:
    """Gradient of nanquantile, which the two neighbours share by their weights."""
    return _call(_nanquantile_grad_e14e31, (x, out_grad), (q, axis, keepdim, method), out, None, None)


def lerp_(x: Operand, y: Operand, weight: Operand) -> Array:
    """Like `lerp`, but writes the result into x and returns x."""
    return _call(_lerp_9af1f8, (x, y, weight), (), None, None, None, True)


def add_(x: Operand, y: Operand) -> Array:
    """Like `add`, but writes the result into x and returns x."""
    return _call(_add_ad2609, (x, y), (), None, None, None, True)


def subtract_(x: Operand, y: Operand) -> Array:
    """Like `subtract`, but writes the result into x and returns x."""
    return _call(_subtract_ad2609, (x, y), (), None, None, None, True)


def multiply_(x: Operand, y: Operand) -> Array:
    """Like `multiply`, but writes the result into x and returns x."""
    return _call(_multiply_ad2609, (x, y), (), None, None, None, True)


def divide_(x: Operand, y: Operand) -> Array:
    """Like `divide`, but writes the result into x and returns x."""
    return _call(_divide_ad2609, (x, y), (), None, None, None, True)


def adamw_(param: Operand, grad: Operand, moment1: Operand, moment2: Operand, step: Operand, lr: Operand = 0.001, beta1: float = 0.9, beta2: float = 0.999, eps: float = 1e-08, weight_decay: float = 0.01) -> Array:
    """Like `adamw`, but writes into param, moment1, moment2."""
    return _call(_adamw_594a01, (param, grad, moment1, moment2, step, lr), (beta1, beta2, eps, weight_decay), None, None, None, True)


(
    _lerp_9af1f8,
    _lerp_grad_adac44,
    _lerp_weight_grad_64f870,
    _kthvalue_93038d,
    _kthvalue_grad_c84763,
    _add_ad2609,
    _add_grad_81bcbb,
    _subtract_ad2609,
    _subtract_grad_81bcbb,
    _multiply_ad2609,
    _multiply_grad_81bcbb,
    _divide_ad2609,
    _divide_grad_1b1240,
    _elementwise_pow_ad2609,
    _elementwise_pow_grad_81bcbb,
    _maximum_ad2609,
    _maximum_grad_81bcbb,
    _minimum_ad2609,
    _minimum_grad_81bcbb,
    _fmax_ad2609,
    _fmax_grad_81bcbb,
    _fmin_ad2609,
    _fmin_grad_81bcbb,
    _abs_df7710,
    _abs_grad_3d1112,
    _sum_a88b70,
    _sum_grad_a3b0be,
    _cast_60f353,
    _cast_grad_3d1112,
    _exp_df7710,
    _log_df7710,
    _sqrt_df7710,
    _tanh_df7710,
    _sigmoid_df7710,
    _relu_df7710,
    _silu_df7710,
    _gelu_b4cd34,
    _swiglu_ad2609,
    _clip_cdb77e,
    _where_31238f,
    _adamw_594a01,
    _softmax_949d80,
    _log_softmax_949d80,
    _rms_norm_f0305e,
    _layer_norm_c80fc6,
    _cross_entropy_8a25c5,
    _topk_c47f82,
    _topk_grad_271c34,
    _median_a88b70,
    _median_grad_a3b0be,
    _nanmedian_a88b70,
    _nanmedian_grad_a3b0be,
    _quantile_b5be2b,
    _quantile_grad_e14e31,
    _nanquantile_b5be2b,
    _nanquantile_grad_e14e31,
) = _OPS
