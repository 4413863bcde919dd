"""Odd rows and misaligned views, on which the GPU keeps its vector loads."""

import numpy as np
import pytest

import minphi as mp
from minphi.core.dtypes import DTYPES
from tests.support import assert_same, place, view_on

DTYPE_NAMES = ["float16", "float32", "float64"]
SQUARES = np.arange(8.0) ** 2


def window(rows, length, pitch, start, dtype, seed):
    """A view of small whole numbers that ends where its base does, and that base."""
    size = start + (rows - 1) * pitch + length
    base = np.random.default_rng(seed).integers(0, 8, size).astype(DTYPES[dtype])
    strides = pitch * base.itemsize, base.itemsize
    return np.ndarray((rows, length), base.dtype, base, start * base.itemsize, strides), base


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
@pytest.mark.parametrize(
    ("rows", "length", "gap"), [(1, 5003, 0), (67, 301, 2), (67, 264, 1), (9, 263, 1), (99, 8, 1)]
)
def test_every_shift_writes_the_view_and_nothing_else(rows, length, gap, dtype, device):
    for start in range(16 // DTYPES[dtype].itemsize):
        x, _ = window(rows, length, length + 3 * gap, 7 - start, dtype, 0)
        out, base = window(rows, length, length + gap, start, dtype, 1)
        wanted_out, wanted = window(rows, length, length + gap, start, dtype, 1)
        wanted_out[...] = x * x[0] + x
        target = view_on(whole := mp.to_tensor(base, device), base, out)
        mp.multiply(place(x, device), place(x[0].copy(), device), out=target)
        mp.add_(target, place(x, device))
        assert_same(whole, wanted)


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
@pytest.mark.parametrize("length", [65, 130, 259, 1031])
@pytest.mark.parametrize("axis", [0, 1])
def test_sums_of_sliced_rows(axis, length, dtype, device):
    (x, _), (g, _) = (
        window(203, length, length + 1, 1, dtype, 0),
        window(203, length, length, 0, dtype, 1),
    )
    y = x[:1].copy() if axis == 0 else x[:, :1].copy()
    x_grad, y_grad = mp.multiply_grad(*(place(array, device) for array in (x, y, g)))
    assert_same(x_grad, g * y)
    assert_same(y_grad, (g.astype(float) * x).sum(axis, keepdims=True).astype(x.dtype))


def test_a_formula_never_sees_what_lies_between_the_rows(device):
    @mp.elementwise
    def look_up(x):
        return SQUARES[int(x)]

    base = np.full((50, 303), 1e15, np.float32)
    (x := base[:, 1:-1])[...] = np.arange(301) % 8
    assert_same(look_up(place(x, device)), x * x)
