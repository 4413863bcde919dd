"""Promotion, kinds of array, selection by layout, and the errors for bad calls."""

import enum

import numpy as np
import pytest

import minphi as mp
from minphi.core.dtypes import FLOAT32
from minphi.core.meta import dense_meta
from minphi.dispatch.prepare import prepare
from tests.support import assert_same, channels_last, random, spaced

F16, F32, I32 = (np.ones(3, dtype) for dtype in ("float16", "float32", "int32"))


@pytest.mark.parametrize(
    ("x", "y", "dtype"),
    [
        (F16, 2.5, "float16"),
        (2, F16, "float16"),
        (F16, np.float64(2), "float16"),
        (F16, F32, "float32"),
        (F16, random((3,), "bfloat16"), "float32"),
        (np.float32(1), 2.5, "float32"),
        (np.float32(1), np.float64(2), "float64"),
        (I32, 2, "int32"),
        (I32, True, "int32"),
        (I32, np.int64(2), "int32"),
        (I32, [1, 2, 3], "int64"),
        (I32, F32, "float32"),
        (F32, np.int64(2), "float32"),
        (1, 2, "int64"),
        (1, 2.0, "float64"),
        (F32.astype(">f4"), F32, "float32"),
    ],
)
def test_promotion(x, y, dtype):
    out = mp.add(x, y)
    assert (type(out), out.dtype.name) == (np.ndarray, dtype)
    np.testing.assert_allclose(out, np.asarray(x, float) + np.asarray(y, float), 1e-3)


@pytest.mark.parametrize(("x", "y"), [(I32, 0.5), (I32, I32.astype(np.uint64))])
def test_mixes_that_do_not_promote_point_to_cast(x, y):
    with pytest.raises(TypeError, match=r"add: .*minphi\.cast"):
        mp.add(x, y)


def test_a_tensor_decides_the_kind_of_the_result():
    assert isinstance(mp.add(F32, mp.to_tensor(F32)), mp.Tensor)
    assert [type(out) for out in mp.kthvalue([3, 1, 2], 1)] == [np.ndarray, np.ndarray]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mp.add(F32, np.ones(4, "f4")), ValueError, r"add: .*x \(3,\), y \(4,\); make"),
        (lambda: mp.add(F32, "text"), TypeError, "add: y is 'text'"),
        (lambda: mp.add(F32, None), TypeError, "add: y is None"),
        (lambda: mp.add(F32, 1j), TypeError, "add: y: dtype .*complex128.* is not supported"),
        (lambda: mp.add(F32, F32.astype("c8")), TypeError, "complex64.* is not supported"),
        (lambda: mp.add(F32, [[1.0], [1.0, 2.0]]), ValueError, "add: y is not rectangular"),
        (lambda: mp.add(F32, np.ma.ones(3)), TypeError, "masked array"),
        (lambda: mp.add(I32, 2**31), ValueError, "add: y=2147483648 does not fit int32"),
        (lambda: mp.kthvalue(F32, 7), ValueError, r"k=7 is out of range .* \(3,\); use 1..3"),
        (lambda: (mp.kthvalue(F32, 2), mp.kthvalue(F32, 2.0)), TypeError, "k=2.0 is a float"),
        (lambda: mp.kthvalue(F32, 1, keepdim="no"), TypeError, "keepdim='no'"),
        (lambda: mp.kthvalue_grad(F32, np.int32(0), 1.0, 1), TypeError, "cast it to int64"),
        (lambda: mp.sum(F32, 1), IndexError, "sum: axis=1 is out of range"),
        (lambda: mp.sum(F32, (0, -1)), ValueError, "repeats an axis"),
        (lambda: mp.cast(F32, "flaot32"), TypeError, "cast: .*did you mean 'float32'"),
        (lambda: mp.add_grad(F32, F32, F32[:1]), ValueError, r"out_grad has shape \(1,\)"),
        (lambda: mp.add_grad(F32, F32, F32, wanted=[True]), ValueError, "one bool for each"),
        (lambda: mp.list_kernels(backend="gup"), ValueError, "unknown backend 'gup'"),
        (lambda: mp.call("lrep", F32), mp.KernelNotFoundError, "did you mean 'lerp'"),
        (lambda: mp.call("kthvalue", F32), TypeError, "k is missing"),
        (lambda: mp.call("sum", F32, axes=0), TypeError, "did you mean 'axis'"),
    ],
)
def test_errors_name_the_op_the_value_and_the_remedy(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_missing_kernel_lists_what_was_tried_and_what_exists():
    with pytest.raises(NotImplementedError) as caught:
        mp.divide(I32, I32)
    for part in ("(CPU, ALL_LAYOUT, int32)", "GPU: float16, bfloat16", "fallback:"):
        assert part in str(caught.value)


@pytest.mark.parametrize("side", [1 << 25, 1 << 40])
def test_a_result_too_large_for_memory(side):
    row = np.broadcast_to(np.float32(1), (side,))
    with pytest.raises(MemoryError, match=r"^add: "):
        mp.add(row[:, None], row)
    assert_same(mp.add(F32, F32), F32 + F32)


def test_call_by_name():
    assert mp.call("kthvalue", [[5, 4]], k=2, keepdim=True)[0].tolist() == [[5]]
    assert mp.call("add_grad", F32, F32, F32, wanted=(False, True))[0] is None
    target = F32.copy()
    assert mp.call("add_", target, y=1) is target


def test_a_gpu_call_can_be_planned_without_a_gpu():
    x, y = dense_meta((2, 3), FLOAT32, "gpu:7"), dense_meta((3,), FLOAT32, "cpu")
    plan = prepare(mp.KernelFactory.op("add"), (x, y), ())
    assert plan.kernel.key == mp.KernelKey("GPU", "STRIDED", "float32")
    assert (plan.kernel_inputs[1].device, plan.outputs) == ("gpu:7", (x,))
    with pytest.raises(ValueError, match="x is on gpu:7 and y is on gpu;"):
        prepare(mp.KernelFactory.op("add"), (x, y._replace(device="gpu")), ())


def test_keys_take_any_case_and_enums():
    names = enum.Enum("Names", ["CUDA", "FLOAT32"])
    key = mp.KernelKey("gpu", "strided", np.float32)
    assert key == mp.KernelKey(names.CUDA, mp.Layout.STRIDED, names.FLOAT32)
    assert mp.KernelFactory["lerp"][key].source == "minphi.kernels.formulas:lerp"


VIEWS = {"NCHW": np.asarray, "NHWC": channels_last, "STRIDED": spaced}


@pytest.mark.parametrize(
    ("registered", "given", "chosen", "handed", "result"),
    [
        ("ALL_LAYOUT", "NHWC", "ALL_LAYOUT", "NCHW", "NCHW"),
        ("ALL_LAYOUT NHWC", "NHWC", "NHWC", "NHWC", "NHWC"),
        ("ALL_LAYOUT NHWC", "NCHW", "ALL_LAYOUT", "NCHW", "NCHW"),
        ("STRIDED NCHW", "NCHW", "NCHW", "NCHW", "NCHW"),
        ("STRIDED NCHW", "NHWC", "STRIDED", "NHWC", "NHWC"),
        ("STRIDED NCHW", "STRIDED", "STRIDED", "STRIDED", "NCHW"),
        ("NHWC", "NCHW", "NHWC", "NHWC", "NHWC"),
        ("NCHW NHWC", "STRIDED", "NCHW", "NCHW", "NCHW"),
    ],
)
def test_selection_by_layout(registered, given, chosen, handed, result):
    seen = []
    for layout in registered.split():

        @mp.register_kernel("abs", layout=layout, dtypes="int16")
        def kernel(ctx, x, out, layout=layout):
            seen.extend([layout, mp.to_tensor(x).layout])
            np.abs(x, out=out)

    x = VIEWS[given](random((2, 3, 4, 5), "int16"))
    out = mp.abs(x)
    assert [*seen, mp.to_tensor(out).layout] == [chosen, handed, result]
    assert_same(out, np.abs(x))


def test_the_largest_input_sets_the_layout_and_nchw_wins_ties():
    x = random((2, 3, 4, 5), "float32")
    assert mp.add(mp.to_tensor(x[0]), channels_last(x)).layout == "NHWC"
    assert mp.add(mp.to_tensor(channels_last(x)), x).layout == "NCHW"


def test_an_nhwc_kernel_cannot_serve_another_rank():
    mp.register_kernel("abs", layout="NHWC", dtypes="int8")(lambda ctx, x, out: None)
    with pytest.raises(mp.KernelNotFoundError, match="rank-4"):
        mp.abs(np.ones(3, np.int8))


def test_a_number_as_out_grad_yields_to_x():
    assert_same(mp.sum_grad(F16, 1), F16)
    assert_same(mp.kthvalue_grad(F16, np.int64(1), 2.0, 1), np.array([0, 2, 0], "f2"))
