"""kthvalue against a stable argsort, on both sides of each planner's thresholds."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from minphi.bench.workloads import PATTERNS, scatter
from minphi.core.dtypes import DTYPES
from minphi.kernels.cpu.select.schedule import PIECE, SHARED_ROW_LENGTH
from tests.support import (
    FLOATS,
    NUMBERS,
    assert_same,
    channels_last,
    place,
    random,
    run,
    shifted,
    spaced,
)

TILE = 16384  # what a block of the GPU loads at a time
MANY = 600  # more rows than twice any GPU's multiprocessors
THRESHOLDS = [
    *((MANY, n) for n in (1, 4, 16, 32, 64, 256, 512, 1024, 2048, 4096)),
    *((3, n) for n in (32, 4096, 8192, TILE, 2 * TILE, 67_060)),
    *((1, n) for n in (SHARED_ROW_LENGTH - 1, 3 * PIECE, 1 << 19)),
    (70, 3 * TILE),
    (40, 4 * TILE),
]


def check(device, x, ks, axis=-1, keepdim=False):
    wide = x.astype(np.float64) if x.dtype.name in FLOATS else x
    order, placed = np.argsort(wide, axis, kind="stable"), place(x, device)
    for k in ks:
        values, indices = run("kthvalue", device, placed, k, axis, keepdim)
        index = np.take(order, [k - 1], axis)
        value = np.take_along_axis(x, index, axis)
        assert_same(indices, index if keepdim else index.squeeze(axis))
        assert (values.shape, values.dtype) == (indices.shape, x.dtype)
        assert values.tobytes() == value.tobytes()
    assert np.asarray(placed).tobytes() == x.tobytes()


def spread_of(length):
    return sorted({1, min(5, length), (length + 1) // 2, max(length - 2, 1), length})


def awkward(shape, dtype, seed=0):
    """Few distinct values, with the extremes of the dtype among them."""
    if dtype in FLOATS:
        pool = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 6e-8, 1e-40])
    else:
        pool = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, -1, 0, 1], dtype)
    return np.random.default_rng(seed).choice(pool, shape).astype(DTYPES[dtype])


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
@pytest.mark.parametrize(("rows", "threshold"), THRESHOLDS)
def test_both_sides_of_a_threshold(rows, threshold, dtype, device):
    for length in (threshold, threshold + 1):
        for make in (random, awkward):
            check(device, make((rows, length), dtype), spread_of(length))


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [(MANY, 50), (5, 5000), (2, 150_001)])
def test_every_dtype_with_every_method(shape, dtype, device):
    every_bit = np.random.default_rng(1).bytes(np.prod(shape) * DTYPES[dtype].itemsize)
    with np.errstate(invalid="ignore"):
        for x in (
            awkward(shape, dtype),
            np.frombuffer(every_bit, DTYPES[dtype]).reshape(shape).copy(),
        ):
            check(device, x, spread_of(shape[1]))


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("shape", [(MANY, 700), (4, 10_000), (1, 700_000)])
def test_patterns(shape, pattern, device):
    check(device, PATTERNS[pattern](random(shape, "float32"), -1), spread_of(shape[1]))


@pytest.mark.parametrize("shape", [(40, 700), (1500, 70), (20_000, 5), (140_000, 2)])
def test_a_leading_axis(shape, device):
    for make in (random, awkward):
        check(device, make(shape, "float32"), spread_of(shape[0]), axis=0)


@pytest.mark.parametrize("stretch", [1, 13, 90, 400])
@settings(max_examples=15)
@given(data=st.data())
def test_any_axis_and_strides(stretch, device, data):
    shape = list(data.draw(array_shapes(max_dims=4, max_side=6)))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] *= stretch
    views = [np.asarray, spaced, shifted, lambda x: np.broadcast_to(x[:1], x.shape)]
    view = data.draw(st.sampled_from(views + [channels_last] * (len(shape) == 4)))
    x, keepdim = view(random(shape, "int32") // 30), data.draw(st.booleans())
    k = data.draw(st.integers(1, shape[axis]))
    check(device, x, [k], axis, keepdim)

    values, indices = run("kthvalue", device, x, k, axis, keepdim)
    (x_grad,) = run("kthvalue_grad", device, x, spaced(indices), values, k, axis, keepdim)
    if keepdim:
        values, indices = values.squeeze(axis), indices.squeeze(axis)
    assert_same(x_grad, scatter(x, indices, values, axis))


@pytest.mark.parametrize("low_side", [False, True])
def test_a_cpu_bracket_that_misses(low_side):
    """The row is built from the sample's own positions, so that the sample misleads."""
    length, x = SHARED_ROW_LENGTH, random((SHARED_ROW_LENGTH,), "float32")
    samples = int(2 * length**0.5)
    stretch = length // samples
    for sample in range(samples):
        noise = (x.ctypes.data + sample) * 0x9E3779B97F4A7C15 % 2**64 >> 40
        x[sample * stretch + (noise * stretch >> 24)] += 100 if low_side else -100
    check("cpu", x, [length // 2])


def test_a_bad_index_writes_nothing(device):
    x, indices = np.ones((4, 3), np.float32), np.array([-1, 3, 1, 2**40])
    (x_grad,) = run("kthvalue_grad", device, x, indices, np.full(4, 7, np.float32), 1)
    assert x_grad.tolist() == [[0, 0, 0], [0, 0, 0], [0, 7, 0], [0, 0, 0]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int64"])
@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
def test_every_tiny_row(length, dtype, device):
    extremes = (
        [np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max]
        if dtype == "int64"
        else [-np.inf, -0.0, 0.0, np.nan]
    )
    rows = np.array(list(itertools.product(extremes, repeat=length)), DTYPES[dtype])
    order = np.argsort(rows if dtype == "int64" else rows.astype(float), kind="stable")
    for k in range(1, length + 1):
        assert_same(run("kthvalue", device, rows, k)[1], order[:, k - 1])
        values, indices = run("kthvalue", device, rows.T.copy(), k, 0)
        assert_same(indices, order[:, k - 1])
        assert_same(values, rows[np.arange(len(rows)), indices])
