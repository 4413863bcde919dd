"""topk, the medians and the quantiles against sorting, by every method."""

import math
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import minphi as mp
from minphi.bench.workloads import PATTERNS
from minphi.core.dtypes import DTYPES
from minphi.core.quantiles import METHODS
from tests.references import SELECTION_OPS
from tests.support import EPSILON, FLOATS, assert_same, place, random, run, shifted, spaced

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
# For each device: a shape of rows, and the method that is to take them.
CASES = {
    "short": ((70, 13), {"cpu": "network", "gpu": "network"}),
    "middling": ((5, 700), {"cpu": "quickselect", "gpu": "block"}),
    "long": ((2, 40_001), {"cpu": "bracket", "gpu": "shared"}),
}
OPS = ["kthvalue", *SELECTION_OPS]


@pytest.fixture(params=CASES)
def shape(request, device):
    shape, methods = CASES[request.param]
    ops = [op for op in OPS if (op, methods[device]) != ("topk", "network")]
    with mp.prefer(**dict.fromkeys(ops, methods[device])):
        assert (
            mp.explain("median", place(np.ones(shape), device), -1).kernel.name == methods[device]
        )
        yield shape


def stable_order(x, axis, largest):
    """NaN is the largest, and the zeros are equal."""
    wide = x.astype(np.float64) if x.dtype.name in FLOATS else x
    ranks = np.unique(wide, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable")


def check_topk(device, x, k, axis=-1, largest=True, is_sorted=True):
    values, indices = run("topk", device, x, k, axis, largest, is_sorted)
    want = stable_order(x, axis, largest).take(range(k), axis)
    want = want if is_sorted else np.sort(want, axis)
    assert_same(indices, want)
    assert values.tobytes() == np.take_along_axis(x, want, axis).tobytes()


def check_quantile(device, x, q, axis=-1, keepdim=False, method="linear", prefix=""):
    (got,) = run(f"{prefix}quantile", device, x, q, axis, keepdim, method)
    dtype = x.dtype.name if x.dtype.name in FLOATS else f"float{32 if x.itemsize <= 2 else 64}"
    with warnings.catch_warnings(action="ignore"):
        wide = x.astype(np.float64)
        want = getattr(np, f"{prefix}quantile")(wide, q, axis, keepdims=keepdim, method=method)
    assert (got.shape, got.dtype.name) == (want.shape, dtype)
    scale = np.abs(np.nan_to_num(wide)).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float64), want, EPSILON[dtype], 2.0**-51 * scale)


def with_nans(x, share=0.1):
    x = x.copy()
    x[np.random.default_rng(1).random(x.shape) < share] = np.nan
    return x


def spread_over(shape, dtype):
    """Over the dtype's whole range, with ties."""
    rng = np.random.default_rng(0)
    if dtype in FLOATS:
        x = random(shape, dtype)
        x.flat[::7], x.flat[1::11], x.flat[2::13] = 0.0, -0.0, x.flat[3]
        return x
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x.flat[::7], x.flat[1::11] = limits.max, limits.min
    return x


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS])
def test_every_dtype(device, shape, dtype):
    x, length = spread_over(shape, dtype), shape[-1]
    check_quantile(device, x, [0.5, 0.0, 1.0, 0.31])
    x = with_nans(x) if dtype in FLOATS else x
    check_topk(device, x, 9, largest=len(dtype) % 2 == 0)
    values, indices = run("kthvalue", device, x, k := length // 3)
    assert_same(indices, stable_order(x, -1, False)[:, k - 1])
    assert values.tobytes() == np.take_along_axis(x, indices[:, None], -1).tobytes()


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_topk_of_every_size(device, shape, largest, is_sorted):
    x, length = with_nans(random(shape, "float32").round(2), 0.01), shape[-1]
    for k in {0, 1, 2, 64, 65, 2048, 2049, 5000, length - 1, length}:
        if k <= length:
            check_topk(device, x, k, -1, largest, is_sorted)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_of_interpolation(device, shape, method):
    x, ties = random(shape, "float32"), (np.arange(4) + 0.5) / (shape[-1] - 1)
    check_quantile(device, x, 0.995, method=method)
    check_quantile(device, with_nans(x, 0.5 / shape[-1]), [0.25, *ties], method=method)
    check_quantile(device, with_nans(x), [0.9, 0.5, 0, 1], method=method, prefix="nan")


def test_many_quantiles(device, shape):
    q = np.random.default_rng(0).permutation(np.linspace(0, 1, 41).repeat([2] + [1] * 40))
    check_quantile(device, with_nans(random(shape, "float32")), list(q), prefix="nan")


AWKWARD = PATTERNS | {
    "organ pipe": lambda x, axis: np.abs(np.sort(x, axis)),
    "periodic": lambda x, axis: np.arange(x.size, dtype=x.dtype).reshape(x.shape) % 16,
    "two halves": lambda x, axis: np.sort(np.arange(x.size).reshape(x.shape) % 2).astype(x.dtype),
    "mostly NaN": lambda x, axis: with_nans(x, 0.97),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("pattern", AWKWARD)
def test_awkward_rows(device, shape, pattern, dtype):
    x = AWKWARD[pattern](random((shape[0], shape[1] + 1), dtype), -1)
    check_topk(device, x, 7)
    check_topk(device, x, x.shape[-1] // 2, largest=False, is_sorted=False)
    check_quantile(device, x, 0.5)
    check_quantile(device, x, [0.5, 0.01], prefix="nan")


@pytest.mark.parametrize("view", [spaced, shifted, np.asfortranarray, lambda x: x[:1].repeat(2, 0)])
def test_strided_rows(device, shape, view):
    x = view(with_nans(random(shape, "float32")))
    check_topk(device, x, 5)
    check_quantile(device, x, [0.2, 0.7], prefix="nan")
    check_quantile(device, x.T, 0.4, 0, True, prefix="nan")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "uint8"])
@pytest.mark.parametrize("shape", [(700, 9), (300, 131), (3, 1003), (2, 20_011)])
def test_a_few_at_either_end(device, shape, dtype):
    x = (
        with_nans(spread_over(shape, dtype), 0.002)
        if dtype in FLOATS
        else spread_over(shape, dtype)
    )
    order = stable_order(x, -1, False)
    with mp.prefer(topk="extreme", kthvalue="extreme"):
        for k in 1, 3, 8:
            check_topk(device, shifted(x, k), k, -1, k != 3, k != 8)
            for rank in k - 1, shape[1] - k:
                assert_same(run("kthvalue", device, x, rank + 1)[1], order[:, rank])
        check_topk(device, spaced(x), 5, is_sorted=False)


@pytest.mark.parametrize("dtype", ["float16", "int8", "float64"])
@pytest.mark.parametrize("k", [9, 33, 100, 129, 600])
def test_ties_around_the_last_of_the_top(device, k, dtype):
    x = (random((5, 3001), "float32") * 8).round().astype(dtype)
    for is_sorted in True, False:
        check_topk(device, x, k, -1, True, is_sorted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "int16"])
@pytest.mark.parametrize("distinct", [2, 7, 100])
def test_neighbours_on_either_side_of_many_ties(device, shape, dtype, distinct):
    length = shape[1]
    levels = np.arange(length) * distinct // length
    x = np.random.default_rng(0).permuted(np.broadcast_to(levels, shape), axis=1)
    x = x.astype(DTYPES[dtype])
    lasts = np.flatnonzero(np.diff(levels))[:4]
    q = [(last + step) / (length - 1) for last in lasts for step in (-0.5, 0.25, 1.5) if last]
    check_quantile(device, x, q)
    if dtype == "float32":  # the gradient must find the very neighbours that a stable sort has
        order, ranks = np.argsort(x, 1, kind="stable"), np.array(q) * (length - 1)
        want = np.zeros(shape)
        for low, weight in zip(ranks.astype(int), ranks % 1, strict=True):
            want[np.arange(len(x))[:, None], order[:, low : low + 2]] += 1 - weight, weight
        got = mp.grad(lambda x: mp.sum(mp.quantile(x, q, 1)))(place(x, device))
        np.testing.assert_allclose(np.asarray(got), want, atol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [17, 140])
def test_shared_rows_that_need_different_numbers_of_passes(rows):
    x = with_nans(random((rows, 70_001), "float32"), 0.01)
    x[1::3], x[2::3] = x[1::3].round(), 1
    with mp.prefer(topk="shared", nanquantile="shared"):
        check_topk("gpu", x, 1000)
        check_quantile("gpu", x, [0.1, 0.5], prefix="nan")


def test_more_short_rows_than_blocks(device, monkeypatch):
    monkeypatch.setattr("minphi.kernels.cuda.select.schedule.LOOPING_BLOCKS", 7)
    x = with_nans(random((31, 100), "float16").round(1), 0.01)
    check_topk(device, x, 20)
    check_quantile(device, x, [0.1, 0.5], prefix="nan")


def test_rows_that_are_gathered_first(device):
    x = with_nans(random((1100, 300), "float32"), 0.001)
    for k in 2, 40:
        check_topk(device, x, k, 0)
    check_quantile(device, x, [0.1, 0.5], 0, prefix="nan")
    gradient = mp.grad(lambda x, axis: mp.sum(mp.nanquantile(x, 0.3, axis)))
    along, across = gradient(place(x.T.copy(), device), 1), gradient(place(x, device), 0)
    assert_same(across, np.asarray(along).T)


def test_a_long_row_in_one_block_or_task(device):
    x = with_nans(random((3, 20_011), "float32").round(1))
    method = {"cpu": "quickselect", "gpu": "block"}[device]
    with mp.prefer(topk=method, nanquantile=method):
        check_topk(device, x, 3000)
        check_quantile(device, x, [0.1, 0.5, 0.9], prefix="nan")


@pytest.mark.gpu
def test_the_kernels_for_64_bit_indices(monkeypatch):
    monkeypatch.setattr("minphi.kernels.cuda.select.schedule.LONGEST_IN_A_BLOCK", 20_000)
    mp.KernelFactory.invalidate()
    x = with_nans(random((2, 50_001), "float32").round(1))
    for k in 5, 3000:
        check_topk("gpu", x, k)
    check_quantile("gpu", x, [0.1, 0.5], prefix="nan")
    mp.KernelFactory.invalidate()


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 9, 17, 24, 31, 33, 63, 64, 65])
def test_short_rows_of_every_size(device, length):
    x = with_nans(random((length, 3, 67), "float32").round(1))
    check_quantile(device, x[:, :, 1:], [0.5, 0.3], 0, prefix="nan")
    check_topk(device, x, (length + 1) // 2, 0)


@settings(max_examples=120)
@given(data=st.data())
def test_any_axes_and_layout_against_numpy(device, data):
    shape = data.draw(array_shapes(min_dims=1, max_dims=4, max_side=7))
    x = with_nans(random(shape, "float32", data.draw(st.integers(0, 9))).round(1), 0.05)
    x = data.draw(st.sampled_from([np.asarray, spaced, np.asfortranarray]))(x)
    axes = st.integers(-len(shape), len(shape) - 1)
    several = st.lists(axes, unique_by=lambda axis: axis % len(shape)).map(tuple)
    axis, keepdim = data.draw(st.none() | axes | several), data.draw(st.booleans())
    fractions = st.sampled_from([0, 0.25, 0.5, 1]) | st.floats(0, 1)
    q, prefix = data.draw(fractions | st.lists(fractions, min_size=1, max_size=3)), ""
    if axis != ():  # on which NumPy's nan forms fail
        prefix = data.draw(st.sampled_from(["", "nan"]))
    check_quantile(device, x, q, axis, keepdim, data.draw(st.sampled_from(METHODS)), prefix)
    with warnings.catch_warnings(action="ignore"):
        want = getattr(np, f"{prefix}median")(x, axis, keepdims=keepdim)
    assert_same(*run(f"{prefix}median", device, x, axis, keepdim), want)
    axis = data.draw(axes)
    k, flags = data.draw(st.integers(0, shape[axis])), data.draw(st.tuples(*[st.booleans()] * 2))
    check_topk(device, x, k, axis, *flags)


@pytest.mark.parametrize(
    ("row", "q", "want"),
    [
        ([1, math.inf], 0.25, math.inf),
        ([1, math.inf], 0.0, 1),
        ([1, 2, math.inf], 0.5, 2),
        ([-math.inf, 1], 0.75, -math.inf),
        ([-math.inf, math.inf], 0.5, math.nan),
        ([-math.inf, math.inf], 1.0, math.inf),
        ([math.inf, math.inf], 0.3, math.inf),
        ([-1.5e308, 1.5e308], 0.75, 7.5e307),
        ([1.5e308, 1.7e308], 0.5, 1.6e308),
        ([5e-324, 5e-324], 0.5, 5e-324),
        ([-0.0, 1], 0.0, -0.0),
    ],
)
def test_extreme_neighbours(device, row, q, want):
    (got,) = run("quantile", device, np.array(row, np.float64), q)
    assert_same(got, np.float64(want))
    assert math.isnan(want) or np.signbit(got) == np.signbit(want)


def test_empty_axes_and_scalars(device):
    empty = np.zeros((2, 0), np.int16)
    assert_same(*run("nanmedian", device, empty, 1), np.full(2, np.nan, np.float32))
    assert_same(*run("quantile", device, empty, [0.1]), np.full(1, np.nan, np.float32))
    assert run("median", device, empty, 0)[0].shape == (0,)
    assert run("quantile", device, np.ones(3), [])[0].shape == (0,)
    assert [one.shape for one in run("topk", device, empty, 0)] == [(2, 0)] * 2
    assert [one.shape for one in run("topk", device, empty, 1, 0)] == [(1, 0)] * 2
    assert [one.item() for one in run("topk", device, np.array(3.0), 1)] == [3, 0]
    assert_same(*run("quantile", device, np.array(3.0), [0, 1], 0), np.full(2, 3.0))
    assert mp.median(3.0) == 3 and mp.median([1, 2]) == 1.5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mp.topk(x, 4), ValueError, r"topk: k=4 .* use 0\.\.3"),
        (lambda x: mp.topk(x, -1), ValueError, "k=-1"),
        (lambda x: mp.topk(x, 1, 2), IndexError, "axis=2"),
        (lambda x: mp.quantile(x, 50), ValueError, "q=50.0 is out of range"),
        (lambda x: mp.nanquantile(x, [0.5, math.nan]), ValueError, "nanquantile: q=nan"),
        (lambda x: mp.quantile(x, [[0.5]]), TypeError, "a real number or a sequence"),
        (lambda x: mp.quantile(x, 0.5, method="hazen"), ValueError, "use one of linear"),
        (lambda x: mp.median(x, (0, -2)), ValueError, "repeats an axis"),
        (lambda x: mp.median(x > 0), mp.KernelNotFoundError, "bool"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))


def test_the_names_yield_to_a_users():
    @mp.elementwise
    def median(a, b, c):
        return max(min(a, b), min(max(a, b), c))

    assert mp.call("median", 1.0, 5.0, 2.0) == 2 and mp.median([1.0, 5.0]) == 3
    assert_same(mp.grad(mp.median)(np.array([1.0, 5.0])), np.full(2, 0.5))


def test_out_and_build(device):
    def f(x):
        values, indices = mp.topk(x, 3)
        return mp.nanquantile(x, [0.2, 0.6], (0, 2)), mp.grad(mp.median)(x), values, indices

    x = place(random((4, 5, 6), "float32"), device)
    program = mp.build(f, x)
    for _ in range(2):
        for got, want in zip(program(x), f(x), strict=True):
            assert_same(got, want)
    out = place(np.zeros((5, 2), np.float32).T, device)
    assert_same(mp.nanquantile(x, [0.2, 0.6], (0, 2), out=out), f(x)[0])


@pytest.mark.parametrize("op", ["topk", "nanquantile"])
def test_check_op(op):
    assert {op, f"{op}_grad"} == {one.op for one in mp.testing.check_op(op, backend="CPU")}


def test_many_quantiles_add_their_gradients_before_rounding(device):
    x, q = np.arange(4).astype(DTYPES["bfloat16"]), np.linspace(0, 1, 1000).tolist()
    (got,) = run("quantile_grad", device, x, np.ones(1000, x.dtype), q)
    assert_same(got, np.array([167, 333, 333, 167], x.dtype))


@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_a_long_strided_row(device, dtype):
    x = spread_over((70_001, 2), dtype)[:, 0]
    check_topk(device, x, 300)
    check_quantile(device, x, [0.9, 0.1, 0.5])


def test_a_spec_may_name_the_released_kernel_beside_any_attribute(load, device):
    ops = load("""
        - op : kth
          args : (Tensor x, int64_t k, int axis = -1, bool keepdim = false, bool largest = true)
          output : Tensor(out), Tensor(indices)
          infer_meta : {func : KthvalueInferMeta, param : [x, k, axis, keepdim]}
          register :
            - {backend : CPU, dtypes : [float64], impl : "minphi.kernels.cpu.kthvalue:kthvalue"}
            - {backend : GPU, dtypes : [float64], impl : "minphi.kernels.cuda.kthvalue:kthvalue"}
    """)
    x = place(np.array([[3.0, 1, 2, 5], [7, 9, 8, 6]]), device)
    assert_same(ops.kth(x, 2)[0], np.array([2.0, 7]))
    x = random((600, 300), "float64")  # large enough for the GPU to gather its columns first
    for axis in 0, 1:
        assert_same(ops.kth(place(x, device), 2, axis)[0], np.sort(x, axis).take(1, axis))


def test_the_gradient_takes_out_grad_in_another_dtype(device):
    x = np.array([3, 1, 2, 9], DTYPES["bfloat16"])
    assert_same(*run("median_grad", device, x, np.array(3.0)), np.array([1.5, 0, 1.5, 0], x.dtype))
