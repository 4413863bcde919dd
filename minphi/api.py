# Generated from ops.yaml by `python -m codegen`. Do not edit.
"""The ops, as typed functions."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from minphi.eager.apply import apply as _apply
from minphi.eager.tensor import Array, Operand

__all__ = [
    'abs',
    'abs_grad',
    'add',
    'add_',
    'add_grad',
    'cast',
    'cast_grad',
    'divide',
    'divide_',
    'divide_grad',
    'elementwise_pow',
    'elementwise_pow_grad',
    'fmax',
    'fmax_grad',
    'fmin',
    'fmin_grad',
    'kthvalue',
    'kthvalue_grad',
    'lerp',
    'lerp_',
    'lerp_grad',
    'lerp_weight_grad',
    'maximum',
    'maximum_grad',
    'minimum',
    'minimum_grad',
    'multiply',
    'multiply_',
    'multiply_grad',
    'subtract',
    'subtract_',
    'subtract_grad',
    'sum',
    'sum_grad',
]


def lerp(x: Operand, y: Operand, weight: Operand) -> Array:
    """Interpolate linearly from x to y: x + weight * (y - x). On finite inputs the result is
    exactly x at weight 0, y at weight 1, and x where x equals y.
    """
    return _apply('lerp', (x, y, weight), ())


def lerp_grad(x: Operand, y: Operand, weight: Operand, out: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradients of lerp for x and y.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('lerp_grad', (x, y, weight, out, out_grad), (), wanted)
    return results


def lerp_weight_grad(x: Operand, y: Operand, weight: Operand, out_grad: Operand) -> Array:
    """Gradient of lerp for weight."""
    return _apply('lerp_weight_grad', (x, y, weight, out_grad), ())


def kthvalue(x: Operand, k: int, axis: int = -1, keepdim: bool = False) -> tuple[Array, Array]:
    """The k-th smallest value along an axis, and its int64 index. k counts from 1 and NaN sorts
    last. The index is entry k-1 of a stable argsort.

    Returns (out, indices).
    """
    results: tuple[Array, Array] = _apply('kthvalue', (x,), (k, axis, keepdim))
    return results


def kthvalue_grad(x: Operand, indices: Operand, out_grad: Operand, k: int, axis: int = -1, keepdim: bool = False) -> Array:
    """Gradient of kthvalue, which is out_grad where the position equals the index and 0 elsewhere."""
    return _apply('kthvalue_grad', (x, indices, out_grad), (k, axis, keepdim))


def add(x: Operand, y: Operand) -> Array:
    """x + y."""
    return _apply('add', (x, y), ())


def add_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of add.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('add_grad', (x, y, out_grad), (), wanted)
    return results


def subtract(x: Operand, y: Operand) -> Array:
    """x - y."""
    return _apply('subtract', (x, y), ())


def subtract_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of subtract.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('subtract_grad', (x, y, out_grad), (), wanted)
    return results


def multiply(x: Operand, y: Operand) -> Array:
    """x * y."""
    return _apply('multiply', (x, y), ())


def multiply_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of multiply.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('multiply_grad', (x, y, out_grad), (), wanted)
    return results


def divide(x: Operand, y: Operand) -> Array:
    """x / y. Division by zero follows IEEE 754."""
    return _apply('divide', (x, y), ())


def divide_grad(x: Operand, y: Operand, out: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of divide.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('divide_grad', (x, y, out, out_grad), (), wanted)
    return results


def elementwise_pow(x: Operand, y: Operand) -> Array:
    """x to the power y."""
    return _apply('elementwise_pow', (x, y), ())


def elementwise_pow_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of elementwise_pow.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('elementwise_pow_grad', (x, y, out_grad), (), wanted)
    return results


def maximum(x: Operand, y: Operand) -> Array:
    """The larger of x and y, or NaN if either is NaN."""
    return _apply('maximum', (x, y), ())


def maximum_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of maximum. A tie splits it evenly.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('maximum_grad', (x, y, out_grad), (), wanted)
    return results


def minimum(x: Operand, y: Operand) -> Array:
    """The smaller of x and y, or NaN if either is NaN."""
    return _apply('minimum', (x, y), ())


def minimum_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of minimum. A tie splits it evenly.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('minimum_grad', (x, y, out_grad), (), wanted)
    return results


def fmax(x: Operand, y: Operand) -> Array:
    """The larger of x and y, ignoring NaN."""
    return _apply('fmax', (x, y), ())


def fmax_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of fmax. A tie goes to x.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('fmax_grad', (x, y, out_grad), (), wanted)
    return results


def fmin(x: Operand, y: Operand) -> Array:
    """The smaller of x and y, ignoring NaN."""
    return _apply('fmin', (x, y), ())


def fmin_grad(x: Operand, y: Operand, out_grad: Operand, *, wanted: Sequence[bool] | None = None) -> tuple[Array, Array]:
    """Gradient of fmin. A tie goes to x.

    Returns (x_grad, y_grad). `wanted` holds one bool an output; an unwanted output is not
    computed and is None.
    """
    results: tuple[Array, Array] = _apply('fmin_grad', (x, y, out_grad), (), wanted)
    return results


def abs(x: Operand) -> Array:
    """The absolute value of x."""
    return _apply('abs', (x,), ())


def abs_grad(x: Operand, out_grad: Operand) -> Array:
    """Gradient of abs, which is 0 at 0."""
    return _apply('abs_grad', (x, out_grad), ())


def sum(x: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False) -> Array:
    """Sum over one axis or several; over all if axis is None or empty. Integer sums give int64."""
    return _apply('sum', (x,), (axis, keepdim))


def sum_grad(x: Operand, out_grad: Operand, axis: int | Sequence[int] | None = None, keepdim: bool = False) -> Array:
    """Gradient of sum, which is out_grad repeated along the summed axes."""
    return _apply('sum_grad', (x, out_grad), (axis, keepdim))


def cast(x: Operand, dtype: DTypeLike) -> Array:
    """A copy of x in another dtype. Float to integer truncates and saturates, and NaN gives 0."""
    return _apply('cast', (x,), (dtype,))


def cast_grad(x: Operand, out_grad: Operand) -> Array:
    """Gradient of cast, which is out_grad in x's dtype."""
    return _apply('cast_grad', (x, out_grad), ())


def lerp_(x: Operand, y: Operand, weight: Operand) -> Array:
    """Like `lerp`, but writes the result into x and returns x."""
    return _apply('lerp', (x, y, weight), (), inplace=True)


def add_(x: Operand, y: Operand) -> Array:
    """Like `add`, but writes the result into x and returns x."""
    return _apply('add', (x, y), (), inplace=True)


def subtract_(x: Operand, y: Operand) -> Array:
    """Like `subtract`, but writes the result into x and returns x."""
    return _apply('subtract', (x, y), (), inplace=True)


def multiply_(x: Operand, y: Operand) -> Array:
    """Like `multiply`, but writes the result into x and returns x."""
    return _apply('multiply', (x, y), (), inplace=True)


def divide_(x: Operand, y: Operand) -> Array:
    """Like `divide`, but writes the result into x and returns x."""
    return _apply('divide', (x, y), (), inplace=True)
