import numpy as np
import pytest

import minphi as mp
from tests.support import EPSILON, FLOATS, NUMBERS, assert_same, channels_last, random, run


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (3, -3), (0, 1, 2, 3)])
def test_axes(axis, keepdim, device):
    x = random((3, 4, 5, 8), "int32")
    for view in (x, channels_last(x)):
        (total,) = run("sum", device, view, axis=axis, keepdim=keepdim)
        assert_same(total, x.sum(axis, np.int64, keepdims=keepdim))
    (x_grad,) = run("sum_grad", device, x.astype("f4"), total.astype("f4"), axis, keepdim)
    assert_same(x_grad, np.broadcast_to(x.sum(axis, keepdims=True), x.shape).astype("f4"))


@pytest.mark.parametrize("dtype", NUMBERS)
def test_dtypes_sum_wide_and_round_once(dtype, device):
    x = np.ones((2, 5000), mp.to_tensor(0, dtype=dtype).dtype)
    want = np.full(2, 5000).astype(x.dtype if dtype in FLOATS else np.int64)
    assert_same(run("sum", device, x, axis=1)[0], want)


def test_int32_does_not_overflow(device):
    assert run("sum", device, np.full(1000, 2**31 - 1, np.int32))[0] == 1000 * (2**31 - 1)


def test_empty_and_0d(device):
    assert_same(run("sum", device, np.zeros((3, 0), "f4"), axis=1)[0], np.zeros(3, "f4"))
    assert_same(run("sum", device, np.zeros((0, 3), "f4"), axis=0)[0], np.zeros(3, "f4"))
    assert_same(run("sum", device, np.zeros((0, 3), "f4"), axis=1)[0], np.zeros(0, "f4"))
    assert_same(run("sum", device, np.array(2, "f4"), axis=-1)[0], np.array(2, "f4"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 23,), 0), ((1 << 21, 4), 0), ((1 << 20, 2, 3), (0, 2))]
)
def test_long_sums_keep_pairwise_accuracy(shape, axis, dtype, device):
    x = np.full(shape, 0.1, dtype)
    (total,) = run("sum", device, x, axis=axis)
    np.testing.assert_allclose(total, float(x.flat[0]) * (x.size // total.size), 8 * EPSILON[dtype])


def test_infinities_survive(device):
    x = np.ones((3, 100_000), np.float32)
    x[0, 5], x[1, 7], x[1, -1], x[2] = np.inf, np.inf, -np.inf, 3e38
    want = np.array([np.inf, np.nan, np.inf], np.float32)
    assert_same(run("sum", device, x, axis=1)[0], want)
    assert_same(run("sum", device, x.T.copy(), axis=0)[0], want)
