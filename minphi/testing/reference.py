"""The right answers for `check_op`, and how near a kernel must come to them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from minphi.core.dtypes import DTYPES, FLOAT64, FLOATS, DType
from minphi.core.kernel import Kernel
from minphi.core.keys import Layout
from minphi.core.meta import Shape
from minphi.core.op import Op
from minphi.infermeta import is_elementwise
from minphi.testing.cases import arrays_of, with_dtype
from minphi.testing.harness import Arrays, Fault, HostArray, Values, call_of, run_kernel

# Relative to an element's size plus the mean size of its tensor's elements.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5, "float64": 1e-10}


class ReferenceFailed(Exception):
    """The reference itself cannot take some values."""


@dataclass(frozen=True)
class Reference:
    name: str
    dtype: DType  # in which it computes
    compute: Callable[[Values], Arrays]


def function_reference(op: Op, function: Callable[[Values], object]) -> Reference:
    def compute(values: Values) -> Arrays:
        arrays = arrays_of(op, values).items()
        wide = {name: a.astype(FLOAT64 if a.dtype in FLOATS else a.dtype) for name, a in arrays}
        try:
            result = function(values | wide)
        except Exception as error:
            raise ReferenceFailed(
                f"the reference raises {type(error).__name__}: {error}"
            ) from error
        results = result if isinstance(result, tuple | list) and len(op.outputs) > 1 else [result]
        if all(one is None for one in results):
            raise ReferenceFailed("the reference returns None; make it return the op's result")
        pairs = zip(op.outputs, results, strict=False)
        return {name: np.asarray(one) for name, one in pairs if one is not None}

    return Reference("the reference", FLOAT64, compute)


def reference_kernel(op: Op, checked: Kernel) -> Kernel:
    """The CPU float64 kernel, the built-in one if it was overridden. Else the nearest to that."""

    def distance(kernel: Kernel) -> tuple[bool, ...]:
        # float64 cannot hold every int64, so a built-in integer kernel comes first.
        is_exact = kernel is not checked and kernel.key.dtype == "int64" and kernel.is_ours
        return not is_exact, kernel.key.dtype != "float64", not kernel.is_ours, bool(kernel.name)

    on_host = [k for k in op.kernels if k.key.backend == "CPU" and k.key.layout != Layout.NHWC]
    alike = [k for k in on_host if k.key.dtype in ("float64", checked.key.dtype)]
    candidates = [k for k in alike if not k.conditions[0]]
    return min(reversed(candidates), key=distance, default=checked)


def kernel_reference(op: Op, checked: Kernel) -> Reference:
    kernel = reference_kernel(op, checked)
    name, dtype = f"{kernel.key} at {kernel.source}", DTYPES[kernel.key.dtype]

    def compute(values: Values) -> Arrays:
        values = with_dtype(op, values, dtype)
        inferred = zip(op.outputs, call_of(op, values).results, strict=True)
        shapes = {output: result[0] for output, result in inferred if result}
        try:
            results = run_kernel(op, kernel, _broadcast(op, values, dtype))
        except Fault as fault:
            if kernel is checked:
                raise
            raise ReferenceFailed(f"the reference, {name}, {fault}") from fault
        return {n: np.asarray(sum_to(results[n], shapes[n], FLOAT64)) for n in results}

    itself = "its own result on contiguous input of full size"
    return Reference(itself if kernel is checked else name, dtype, compute)


def _broadcast(op: Op, values: Values, dtype: DType) -> Values:
    """Full-size inputs, so that a kernel's own broadcasting can be checked against it."""
    if not is_elementwise(op):
        return values
    names = call_of(op, values).promoted
    full = np.broadcast_shapes(*(np.shape(values[name]) for name in names))
    return values | {name: np.full(full, values[name], dtype) for name in names}


def sum_to(array: HostArray, shape: Shape, dtype: DType | None = None) -> HostArray:
    """Undoes broadcasting, for NumPy and JAX arrays alike."""
    padded = (1,) * (array.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != array.shape[axis])
    return (array.sum(axes, dtype=dtype) if axes else array).reshape(shape)


def mean_size(array: HostArray) -> float:
    sizes = np.abs(array.astype(FLOAT64))
    return float(np.mean(sizes[np.isfinite(sizes)])) if np.isfinite(sizes).any() else 0.0


def compare(
    name: str, got: HostArray, want: HostArray, dtype: DType, scale: float, reference: str
) -> None:
    """`scale` is a size below which errors do not shrink, as where terms cancel."""
    if got.shape != want.shape:
        raise Fault(f"disagrees with {reference}: {name} has shape {got.shape}, not {want.shape}")
    wide, exact = got.astype(FLOAT64), want.astype(FLOAT64)
    if got.dtype in FLOATS:
        tolerance = max(TOLERANCES.get(one.name, 0) for one in (got.dtype, dtype))
        bound = tolerance * (np.abs(exact) + scale)
        rounded = want.astype(got.dtype).astype(FLOAT64)
        is_near = np.isfinite(exact) & (np.abs(wide - exact) <= bound)
        agrees = is_near | (wide == rounded) | (np.isnan(wide) & np.isnan(exact))
    elif want.dtype in FLOATS:  # an integer kernel may round either way, and wraps
        agrees = np.abs(wide - exact) < np.maximum(1, 2.0**-50 * np.abs(exact))
        agrees |= ~(np.abs(exact) < 2.0**63)
        agrees |= got == exact.astype(np.int64).astype(got.dtype)
    else:
        agrees = got == want.astype(got.dtype)
    if not agrees.all():
        at = tuple(np.argwhere(~agrees)[0].tolist())
        raise Fault(
            f"disagrees with {reference} in {np.count_nonzero(~agrees)} of {got.size} elements: "
            f"{name}{list(at)} is {wide[at]:.9g}, not {exact[at]:.9g}"
        )
