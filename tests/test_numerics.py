"""`check_numerics`."""

import threading

import numpy as np
import pytest

import minphi as mp
from minphi.core.dtypes import DTYPES
from tests.support import FLOATS, assert_same, channels_last, place

X = np.array([[1, 2, 3], [4, 0, 0]], np.float32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_it_names_the_op_kernel_output_index_and_cause(dtype, device):
    x = place(X.astype(DTYPES[dtype]), device)
    infinite = mp.divide(1.0, x)
    with mp.check_numerics():
        assert_same(mp.add(x, 0.0), x)
        with pytest.raises(
            FloatingPointError,
            match=r"divide: out\[1, 1\] is inf, from the kernel built-in .*inputs were finite",
        ):
            mp.divide(1.0, x)
        with pytest.raises(
            FloatingPointError, match=r"multiply: out\[1, 1\] is nan.*input y was not"
        ):
            mp.multiply(x, infinite)
        with pytest.raises(FloatingPointError, match=r"divide_grad: y_grad\[1, 1\]"):
            mp.divide_grad(x, x, x, x, wanted=(False, True))
    assert np.isinf(np.asarray(mp.divide(1.0, x))).any()


def test_the_first_index_is_in_c_order_whatever_the_layout(device):
    x = np.ones((1, 2, 2, 2), np.float32)
    x[0, 1, 0, 0] = x[0, 0, 1, 1] = np.nan
    with mp.check_numerics(), pytest.raises(FloatingPointError, match=r"out\[0, 0, 1, 1\]"):
        mp.abs(place(channels_last(x), device))


def test_a_target_is_not_written(device):
    x, half = place(X.copy(), device), place(X.astype("f2"), device)
    with mp.check_numerics():
        with pytest.raises(FloatingPointError, match="inputs were finite"):
            mp.divide_(x, x)
        with pytest.raises(FloatingPointError, match=r"out\[0, 0\] is inf"):
            mp.add_(half, place(X + 1e9, device))
        assert_same(mp.add_(x, 1.0), X + 1)
    assert_same(half, X.astype("f2"))


def test_integers_empty_results_and_other_threads_pass():
    found = []
    with mp.check_numerics():
        assert mp.add(np.arange(2), 1).tolist() == [1, 2] and mp.divide(X[:0], 0.0).size == 0
        (thread := threading.Thread(target=lambda: found.append(mp.divide(1.0, 0.0)))).start()
        thread.join()
    assert found == [np.inf]


def test_a_program_is_checked_step_by_step(device):
    x = place(X, device)
    program = mp.build(lambda x: mp.minimum(mp.divide(1.0, mp.abs(x)), 9.0), x)
    assert np.asarray(program(x))[1, 1] == 9
    with mp.check_numerics():
        assert np.asarray(program(place(X + 1, device)))[1, 1] == 1
        with pytest.raises(FloatingPointError, match=r"divide: out\[1, 1\].*inputs were finite"):
            program(x)
    assert np.asarray(program(x))[1, 1] == 9


def test_a_users_kernel_and_a_fallback(mock):
    mp.register_kernel("abs", dtypes="float32", name="mine")(lambda ctx, x, out: out.fill(np.nan))
    with (
        mp.fallback("allow"),
        mp.check_numerics(),
        pytest.raises(FloatingPointError, match="kernel mine"),
    ):
        mp.abs(mp.to_tensor(X, "mock"))


def test_torchs_backward(cuda_or_cpu):
    torch = pytest.importorskip("torch")
    x = torch.tensor([4.0, 0], device=cuda_or_cpu, requires_grad=True)
    loss = mp.elementwise_pow(x, 0.5).sum()
    with mp.check_numerics(), pytest.raises(FloatingPointError, match=r"pow_grad: x_grad\[1\]"):
        loss.backward(retain_graph=True)
    loss.backward()
    assert x.grad.tolist() == [0.25, np.inf]
