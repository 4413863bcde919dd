"""The right answers for `check_op`, and how near a kernel must come to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.core.dtypes import DTYPES, FLOAT64, FLOATS, DType
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel, PlannedKernel
from minphi.core.keys import Layout
from minphi.core.meta import Shape
from minphi.core.op import Op
from minphi.infermeta import is_elementwise
from minphi.testing.cases import arrays_of, with_dtype
from minphi.testing.harness import Fault, Results, Values, call_of, run_kernel

# Relative to an element's size plus the mean size of its tensor's elements.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-10}


class ReferenceFailed(Exception):
    """The reference itself cannot take some values."""


@dataclass(frozen=True)
class Reference:
    name: str
    dtype: DType  # in which it computes
    compute: Callable[[Values], Results]
    kernel: Kernel | None = None


def function_reference(op: Op, function: Callable[[Values], Any]) -> Reference:
    def compute(values: Values) -> Results:
        arrays = arrays_of(op, values).items()
        wide = {name: a.astype(FLOAT64 if a.dtype in FLOATS else a.dtype) for name, a in arrays}
        try:
            results = function(values | wide)
        except Exception as error:
            raise ReferenceFailed(
                f"the reference raises {type(error).__name__}: {error}"
            ) from error
        results = (
            results if isinstance(results, tuple | list) and len(op.outputs) > 1 else [results]
        )
        if all(result is None for result in results):
            raise ReferenceFailed("the reference returns None; make it return the op's result")
        return [None if result is None else np.asarray(result) for result in results]

    return Reference("the reference", FLOAT64, compute)


def kernel_reference(checked: Kernel) -> Reference:
    """The CPU float64 kernel, the built-in one if it was overridden. Else the nearest to that."""
    op = KernelFactory.op(checked.op)
    candidates = [k for k in op.kernels if k.key.backend == "CPU"][::-1]
    candidates = [k for k in candidates if k.key.layout != Layout.NHWC]
    # float64 cannot hold every int64, so a built-in integer kernel comes first.
    exact = [
        k for k in candidates if k is not checked and k.key.dtype == checked.key.dtype == "int64"
    ]
    kernel = min(
        (k for k in candidates if k.key.dtype in ("float64", checked.key.dtype)),
        key=lambda k: (not (k in exact and is_ours(k)), k.key.dtype != "float64", not is_ours(k)),
        default=checked,
    )
    name, dtype = f"{kernel.key} at {kernel.source}", DTYPES[kernel.key.dtype]

    def compute(values: Values) -> Results:
        values = with_dtype(op, values, dtype)
        shapes = [result and result[0] for result in call_of(op, values).results]
        try:
            results = run_kernel(kernel, _broadcast(op, values, dtype))
        except Fault as fault:
            if kernel is checked:
                raise
            raise ReferenceFailed(f"the reference, {name}, {fault}") from fault
        pairs = zip(results, shapes, strict=True)
        return [
            None if r is None or shape is None else np.asarray(sum_to(r, shape, dtype=FLOAT64))
            for r, shape in pairs
        ]

    itself = "its own result on contiguous input of full size"
    return Reference(itself if kernel is checked else name, dtype, compute, kernel)


def is_ours(kernel: Kernel) -> bool:
    return isinstance(kernel.function, PlannedKernel) or kernel.source.startswith("minphi.kernels.")


def _broadcast(op: Op, values: Values, dtype: DType) -> Values:
    """Full-size inputs, so that a kernel's own broadcasting can be checked against it."""
    if not is_elementwise(op):
        return values
    names = call_of(op, values).promoted
    full = np.broadcast_shapes(*(np.shape(values[name]) for name in names))
    return values | {name: np.full(full, values[name], dtype) for name in names}


def sum_to(array: Any, shape: Shape, **options: Any) -> Any:
    """Undoes broadcasting, for NumPy, torch and JAX arrays alike."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != array.shape[axis])
    return (array.sum(axes, **options) if axes else array).reshape(shape)


def mean_size(array: NDArray[Any]) -> float:
    sizes = np.abs(array.astype(FLOAT64))
    return float(np.mean(sizes[np.isfinite(sizes)])) if np.isfinite(sizes).any() else 0.0


def compare(
    name: str, got: NDArray[Any], want: NDArray[Any], dtype: DType, scale: float, reference: str
) -> None:
    """`scale` is a size below which errors do not shrink, as where terms cancel."""
    if got.shape != want.shape:
        raise Fault(f"disagrees with {reference}: {name} has shape {got.shape}, not {want.shape}")
    wide, exact = got.astype(FLOAT64), want.astype(FLOAT64)
    if got.dtype in FLOATS:
        tolerance = max(TOLERANCES.get(one.name, 0) for one in (got.dtype, dtype))
        bound = tolerance * (np.abs(exact) + max(scale, mean_size(exact)))
        rounded = want.astype(got.dtype).astype(FLOAT64)
        is_near = np.isfinite(exact) & (np.abs(wide - exact) <= bound)
        agrees = is_near | (wide == rounded) | (np.isnan(wide) & np.isnan(exact))
    elif want.dtype in FLOATS:  # an integer kernel may round either way, and wraps
        agrees = (np.abs(wide - exact) < np.maximum(1, 2.0**-50 * np.abs(exact))) | ~(
            np.abs(exact) < 2.0**63
        )
        agrees |= got == exact.astype(np.int64).astype(got.dtype)
    else:
        agrees = got == want.astype(got.dtype)
    if not agrees.all():
        at = tuple(np.argwhere(~agrees)[0].tolist())
        raise Fault(
            f"disagrees with {reference} in {np.count_nonzero(~agrees)} of {got.size} elements: "
            f"{name}{list(at)} is {wide[at]:.9g}, not {exact[at]:.9g}"
        )
