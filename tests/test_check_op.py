"""`check_op` passes what is right, and catches each planted fault."""

import math

import numpy as np
import pytest

import minphi as mp
from minphi.testing import check_op
from tests.support import random
from tests.test_formula_ops import make_softgate
from tests.test_specs import WITH_GRADIENT, axpy

X, Y = random((3, 4), "float32"), random((3, 4), "float32", 1)


@pytest.mark.parametrize("op", ["lerp", "kthvalue", "maximum", "elementwise_pow", "sum", "cast"])
def test_built_in_ops_pass(op, device):
    records = check_op(op, backend=device)
    assert {r.op for r in records} == {op, *mp.KernelFactory.op(op).backward}


def test_examples_with_ties_numbers_tensors_and_a_reference():
    assert check_op("kthvalue", np.ones((2, 5), "i4"), k=3, backend="cpu")
    assert check_op("maximum", mp.to_tensor(X), 0.0, reference=np.maximum, backend="cpu")
    assert check_op("maximum_grad", X, X, Y, backend="cpu")


def test_a_formula_passes(device):
    make_softgate()
    assert len(check_op("softgate", X, Y[0], backend=device)) == 8


def wrong(ctx, x, y, out):
    np.add(x, y * np.float32(1.001), out=out)


def unwritten(ctx, x, y, out):
    out.flat[:-1] = (x + y).flat[:-1]


def accumulating(ctx, x, y, out):
    out += x + y


def changing(ctx, x, y, out):
    np.add(x, y, out=out)
    x[...] = 0


def blind_to_strides(ctx, x, y, out):
    out[...] = x.ravel("K").reshape(x.shape) + y


def blind_to_broadcasting(ctx, x, y, out):
    out[...] = np.resize(x, out.shape) + np.resize(y, out.shape)


def blind_to_negative_strides(ctx, x, y, out):
    out[...] = (x + y) * all(step >= 0 for step in x.strides)


def broadcasting_one_way(ctx, x, y, out):
    out[...] = (x + y) * (out.shape in (x.shape, y.shape))


def failing_when_empty(ctx, x, y, out):
    out[...] = x + y + 0 * x.max()


def failing_at_rank_0(ctx, x, y, out):
    out[:] = x + y


def overrunning(ctx, x, y, out):
    np.add(x, y, out=out)
    np.lib.stride_tricks.as_strided(out.ravel(), (out.size + 1,))[-1] = 0


@pytest.mark.parametrize(("backend", "dtype"), [("CPU", "float32"), ("MOCK", "float64")])
@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (wrong, r"the example.*\n  disagrees with \(CPU, STRIDED, float64\)"),
        (unwritten, r"leaves 1 of 12 elements of out unwritten, the first at \[2, 3\]"),
        (accumulating, "unwritten"),
        (changing, "changes its input x"),
        (blind_to_strides, "on strided input"),
        (blind_to_broadcasting, "on x broadcast over the last axis"),
        (broadcasting_one_way, "broadcast both ways"),
        (failing_when_empty, r"on empty input.*\n  raises ValueError"),
        (failing_at_rank_0, r"on 0-d input.*\n  raises IndexError"),
        (overrunning, "writes past the end of out"),
    ],
)
def test_planted_faults(kernel, message, backend, dtype, mock):
    mp.register_kernel("add", backend, "STRIDED", dtypes=dtype, override=True)(kernel)
    x = X.copy()
    with pytest.raises(AssertionError, match=message) as caught:
        check_op("add", x, Y, backend=backend)
    assert f"({kernel.__name__})" in str(caught.value) and (x == X).all()


@pytest.mark.parametrize(
    "kernel",
    [blind_to_strides, blind_to_negative_strides, blind_to_broadcasting, failing_at_rank_0],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_ops_only_kernel_is_checked_against_itself(kernel, dtype, load):
    load(WITH_GRADIENT.replace(", float alpha = 1.0", "").replace(", float alpha", ""))
    mp.register_kernel("axpy", layout="STRIDED", dtypes=dtype)(kernel)
    with pytest.raises(AssertionError, match=kernel.__name__):
        check_op("axpy", X[0], Y[0])


def test_a_users_reference(load):
    load(WITH_GRADIENT)
    with pytest.raises(AssertionError, match="no usable kernel"):
        check_op("axpy", X, Y)
    mp.register_kernel("axpy", dtypes=["float16", "float32", "int8"])(axpy)
    assert len(check_op("axpy", X, Y, alpha=2, reference=lambda x, y, alpha: alpha * x + y)) == 3
    with pytest.raises(AssertionError, match="disagrees with the reference"):
        check_op("axpy", X, Y, reference=lambda x, y: x - y)
    with pytest.raises(AssertionError, match="the reference returns None"):
        check_op("axpy", X, Y, reference=lambda x, y: None)
    with pytest.raises(AssertionError, match="every result is NaN"):
        check_op("axpy", X * np.nan, Y)


def test_large_integers_are_compared_exactly():
    mp.register_kernel("add", dtypes="int64", override=True)(
        lambda ctx, x, y, out: np.copyto(out, x.astype(float) + y, "unsafe")
    )
    with pytest.raises(AssertionError, match=r"add \(CPU, ALL_LAYOUT, int64\)"):
        check_op("add", np.array([2**60, 2**61]), np.array([1, 2]), backend="cpu")


def test_a_long_vector_as_the_example():
    x = random((200_000,), "float32")
    assert check_op("add", x, x, backend="cpu")


def test_a_sum_that_cancels_is_no_fault():
    assert check_op("sum", X - X.mean(), backend="cpu")


def test_an_nhwc_kernel_is_reached_from_an_example_of_lower_rank():
    @mp.register_kernel("abs", layout="NHWC", dtypes="int8")
    def as_if_contiguous(ctx, x, out):
        out.ravel("K")[:] = np.abs(x).ravel("C")

    with pytest.raises(AssertionError, match="on rank-4 input"):
        check_op("abs", X, backend="cpu")


@pytest.mark.parametrize("checked", [["softgate"], ["softgate_grad"], ["softgate", X, 1.0]])
def test_a_wrong_gradient_formula(checked):
    @mp.elementwise
    def softgate(x, y):
        return y / (1 + math.exp(-x))

    @softgate.gradient
    def _(x, y, out_grad):
        s = 1 / (1 + math.exp(-x))
        return out_grad * y * s * (1 - s), out_grad * s * 1.001

    with pytest.raises(AssertionError, match=r"finite differences of softgate: y_grad"):
        check_op(*checked, backend="cpu")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, None),
        ("factor", "finite differences"),
        ("mean", "broadcast"),
        ("none", "only x_grad"),
    ],
)
def test_a_gradient_kernel(fault, message, dtype, load):
    load(WITH_GRADIENT)
    mp.register_kernel("axpy", dtypes=dtype)(axpy)

    @mp.register_kernel("axpy_grad", dtypes=dtype)
    def gradient(ctx, x, y, out_grad, alpha, x_grad, y_grad):
        for out, factor in ((x_grad, 1 if fault == "factor" else alpha), (y_grad, 1)):
            if out is not None or fault == "none":
                padded = (1,) * (out_grad.ndim - out.ndim) + out.shape
                axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
                total = (np.mean if fault == "mean" else np.sum)(out_grad, axes)
                out[...] = factor * total.reshape(out.shape)

    if fault is None:
        assert len(check_op("axpy", X, Y, 2.0)) == 2
    else:
        with pytest.raises(AssertionError, match=message):
            check_op("axpy", X, Y, 2.0)


@pytest.mark.parametrize("statistic", ["float32", "float64"])
@pytest.mark.parametrize("factor", [2, 3])
def test_saved_outputs_and_their_gradients_keep_their_own_dtypes(load, statistic, factor):
    @mp.register_infer_meta("WithStatistic")
    def rule(ctx, x):
        return [(x.shape, ctx.dtype), (x.shape, statistic), (x.shape, "int32")]

    load("""
        - op : twice
          args : (Tensor x)
          output : Tensor(out), Tensor(stat), Tensor(count)
          infer_meta : {func : WithStatistic}
          backward : twice_grad
        - backward_op : twice_grad
          forward : twice (Tensor x) -> Tensor(y), Tensor(s), Tensor(n)
          args : (Tensor x, Tensor s, Tensor n, Tensor y_grad, Tensor s_grad)
          output : Tensor(x_grad)
          infer_meta : {func : GeneralUnaryGradInferMeta, param : [x]}
    """)
    dtypes = ["float16", "float32", "float64"]

    @mp.register_kernel("twice", dtypes=dtypes)
    def twice(ctx, x, out, stat, count):
        out[...], stat[...], count[...] = 2 * x, x, 2

    @mp.register_kernel("twice_grad", dtypes=dtypes)
    def twice_grad(ctx, x, s, n, y_grad, s_grad, x_grad):
        assert s.dtype == s_grad.dtype == statistic
        assert (n.dtype, y_grad.dtype) == ("int32", x.dtype)
        x_grad[...] = factor * y_grad + s_grad

    if factor == 3:
        with pytest.raises(AssertionError, match="finite differences"):
            check_op("twice", X, backend="cpu")
        return
    assert len(check_op("twice", X, backend="cpu")) == 6
    saved = X.astype(statistic)
    assert check_op("twice_grad", X, saved, X.astype("i4"), Y, saved, backend="cpu")
    plain = {"reference": lambda x: (2 * x, x, np.full(x.shape, 2)), "backend": "cpu"}
    assert check_op("twice", X, **plain)
