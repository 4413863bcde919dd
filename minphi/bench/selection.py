"""The checks of the selection rows' results. Only ours must break ties as a stable sort does."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

HostArray: TypeAlias = NDArray[Any]


def is_kth(x: HostArray, k: int, axis: int, outputs: Sequence[HostArray], is_ours: bool) -> bool:
    """Checks by counting, which is quicker than sorting."""
    x = np.moveaxis(x, axis, -1).astype(np.float32, copy=False)
    if any(output.shape != x.shape[:-1] for output in outputs):
        return False
    value, index = outputs[0][..., None].astype(np.float32), outputs[1][..., None]
    if not np.array_equal(np.take_along_axis(x, index, -1), value, equal_nan=True):
        return False
    equal = (x == value) | (np.isnan(x) & np.isnan(value))
    less = np.count_nonzero(~equal & ((x < value) | np.isnan(value)), -1)
    if is_ours:
        earlier = np.count_nonzero(equal & (np.arange(x.shape[-1]) < index), -1)
        return bool(np.all(less + earlier == k - 1))
    return bool(np.all((less < k) & (k <= less + np.count_nonzero(equal, -1))))


def is_top(
    x: HostArray, order: HostArray, is_sorted: bool, outputs: Sequence[HostArray], is_ours: bool
) -> bool:
    """`order` has the indices of the largest along the last axis, as a stable sort gives them."""
    values, indices = (output.astype(float) for output in outputs)
    want = order if is_sorted else np.sort(order)
    wanted = np.take_along_axis(x, want, -1).astype(float)
    if is_ours:
        return np.array_equal(indices, want) and np.array_equal(values, wanted, equal_nan=True)
    return np.array_equal(np.sort(values), np.sort(wanted))


def quantile_bounds(x: HostArray, q: float, axis: int) -> tuple[HostArray, HostArray, HostArray]:
    """The lower neighbour, the quantile and the upper neighbour, of the numbers in each row."""
    ordered = np.sort(x.astype(float), axis)
    place = q * np.maximum(np.count_nonzero(~np.isnan(ordered), axis, keepdims=True) - 1, 0)
    low, high = (
        np.take_along_axis(ordered, f(place).astype(int), axis) for f in (np.floor, np.ceil)
    )
    exact = low + (high - low) * (place % 1)
    return low.squeeze(axis), exact.squeeze(axis), high.squeeze(axis)


def is_quantile(bounds: Sequence[HostArray], outputs: Sequence[HostArray], is_ours: bool) -> bool:
    """torch's median is the lower neighbour, and it places a quantile in float32."""
    (low, exact, high), got = bounds, outputs[0].astype(float)
    want = exact if is_ours else np.clip(got, low, high)
    return got.shape == exact.shape and np.allclose(got, want, 1e-6, 1e-6, equal_nan=True)
