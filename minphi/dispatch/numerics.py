"""Stopping at the first op whose result has a NaN or an infinity."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.dtypes import FLOATS
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.core.modes import Mode, current_mode, using
from minphi.dispatch.prepare import Plan
from minphi.dispatch.transforms import converted


@contextmanager
def check_numerics() -> Iterator[None]:
    """Raises FloatingPointError at the first op, of this thread or task, with such a result."""
    with using((current_mode() or Mode())._replace(checks_numerics=True)):
        yield


def check_results(plan: Plan, buffers: Sequence[Buffer]) -> None:
    """`buffers` are the kernel's inputs and outputs, before any target is written."""
    op, count = plan.op, len(plan.inputs)
    if get_backend(plan.kernel_device).is_capturing():  # nothing has run
        return
    outputs = zip(op.outputs, plan.kernel_outputs, plan.outputs, buffers[count:], strict=True)
    for name, meta, final, buffer in outputs:
        if meta and final and final.dtype in FLOATS:
            with np.errstate(over="ignore"):  # a narrower target may be what overflows
                values = _on_host(buffer, meta).astype(final.dtype, copy=False)
            if not (is_finite := np.isfinite(values)).all():
                at = np.unravel_index(np.argmin(is_finite), values.shape)
                raise FloatingPointError(
                    f"{op.name}: {name}{list(map(int, at))} is {values[at]}, from the kernel "
                    f"{plan.kernel.label} {plan.kernel.key} at {plan.kernel.source}; "
                    + _blame(plan, buffers[:count])
                )


def _blame(plan: Plan, buffers: Sequence[Buffer]) -> str:
    for name, meta, buffer in zip(plan.op.inputs, plan.kernel_inputs, buffers, strict=True):
        is_read = meta and meta.dtype in FLOATS and buffer is not None and name not in plan.unread
        if meta and is_read and not np.isfinite(_on_host(buffer, meta)).all():
            return f"its input {name} was not finite, so look at where that came from"
    return "its inputs were finite, so look at this op"


def _on_host(buffer: Buffer, meta: TensorMeta) -> NDArray[Any]:
    if meta.is_number or meta.device == HOST:
        return np.asarray(buffer)
    return np.asarray(converted(buffer, meta, dense_meta(meta.shape, meta.dtype, HOST)))
