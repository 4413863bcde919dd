"""`out=`, `order=` and named results."""

import copy
import pickle

import numpy as np
import pytest

import minphi as mp
from minphi.eager.tensor import Tensor
from tests.support import AXPY, assert_same, channels_last, place, random, spaced, view_on
from tests.test_formula_ops import make_softgate
from tests.test_specs import axpy

X, Y = random((5, 70), "float32"), random((70,), "float32", 1)
CALLS = {
    "lerp": lambda x, y, **out: mp.lerp(x, y, 0.3, **out),
    "sum": lambda x, y, **out: mp.sum(x, 0, **out),
    "cast": lambda x, y, **out: mp.cast(x, "float16", **out),
    "kthvalue": lambda x, y, **out: mp.kthvalue(x, 3, **out),
    "multiply_grad": lambda x, y, **out: mp.multiply_grad(x, y, x, **out),
    "by name": lambda x, y, **out: mp.call("subtract", x, y=y, **out),
}


def several(result):
    return result if isinstance(result, tuple) else (result,)


def axes_of(array):
    strides = array._meta.strides if isinstance(array, Tensor) else array.strides
    return np.argsort(strides)[::-1].tolist()


@pytest.mark.parametrize("arrange", [np.copy, spaced])
@pytest.mark.parametrize("name", CALLS)
def test_out_is_written_and_returned(name, arrange, device):
    x, y = place(X, device), place(Y, device)
    want = several(CALLS[name](x, y))
    for _ in range(2):
        outs = tuple(place(arrange(np.zeros(w.shape, w.dtype)), device) for w in want)
        got = several(CALLS[name](x, y, out=outs if len(outs) > 1 else outs[0]))
        for result, out, expected in zip(got, outs, want, strict=True):
            assert result is out
            assert_same(out, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda v, **out: mp.add(v(np.s_[:-1]), 1.0, **out),
        lambda v, **out: mp.add(v(np.s_[1:]), v(np.s_[1:, ::-1]), **out),
        lambda v, **out: mp.sum_grad(v(np.s_[1:]), v(np.s_[1]), 0, **out),
    ],
)
def test_out_may_overlap_an_input(call, device):
    base = random((6, 3000), "float32")
    want, tensor = call(base.copy().__getitem__), mp.to_tensor(base, device)
    out = view_on(tensor, base, base[1:])
    assert_same(call(lambda index: view_on(tensor, base, base[index]), out=out), want)


def test_a_gradient_may_be_written_over_an_input_that_the_other_needs(device):
    arrays = random((9, 1), "float32"), random((1, 9), "float32", 1), random((9, 9), "float32", 2)
    want = mp.multiply_grad(*arrays)
    x, y, g = (place(array.copy(), device) for array in arrays)
    mp.multiply_grad(x, y, g, out=(x, y))
    np.testing.assert_allclose(x, want.x_grad, 1e-5)
    np.testing.assert_allclose(y, want.y_grad, 1e-5)


def test_some_of_several_outputs():
    indices = np.empty(5, np.int64)
    result = mp.kthvalue(X, 1, out=(None, indices))
    assert result.indices is indices and indices.tolist() == X.argmin(1).tolist()
    assert_same(result.values, X.min(1))
    assert_same(mp.kthvalue(X, 1, out=(None, None)).values, X.min(1))
    pairs = np.empty((5, 70, 2), np.float32)
    mp.subtract_grad(X, X, X, out=(pairs[..., 0], pairs[..., 1]))
    assert_same(pairs, np.stack([X, -X], -1))


def test_users_ops_take_out(load, mock):
    ops, out = load(AXPY), np.empty(2)
    mp.register_kernel("axpy", dtypes="float64")(axpy)
    assert ops.axpy([1.0, 2.0], 1.0, 3.0, out=out) is out and out.tolist() == [4, 7]
    assert make_softgate()(0.0, [2.0, 4.0], out=out) is out and out.tolist() == [1, 2]
    there = mp.to_tensor(out, "mock")
    with mp.fallback("allow"):
        assert mp.add(there, 1.0, out=there).numpy().tolist() == [2, 3]


def test_a_kernel_that_raises_leaves_out_as_it_was(load):
    ops, out = load(AXPY), np.zeros(2)
    mp.register_kernel("axpy", dtypes="float64")(lambda ctx, x, y, alpha, out: out.fill(7) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ops.axpy(out, out, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda a: mp.add(a[:1], 1.0, out=a), ValueError, r"add: the result has shape \(1,\)"),
        (lambda a: mp.add(a.astype("f4"), 1, out=a), TypeError, "add: out is float64 but the"),
        (lambda a: mp.add(a, 1, out=a.tolist()), TypeError, "add: out is a list"),
        (lambda a: mp.add(a, 1, out=np.broadcast_to(a, 4)), ValueError, "add: out is read-only"),
        (lambda a: mp.add(a, 1, out=np.ndarray(4, "f8", a, 0, [0])), ValueError, "share memory"),
        (lambda a: mp.kthvalue(a, 1, out=a), TypeError, "pass 2, for values, indices"),
        (lambda a: mp.add_grad(a, a, a + 1, out=(a, a)), ValueError, r"out\[1\] shares memory"),
        (lambda a: mp.add_grad(a, a, a + 1, out=(a, a.astype("f4"))), TypeError, r"out\[1\] is"),
        (
            lambda a: mp.add_grad(a, a, a + 1, wanted=(False, True), out=(a, None)),
            ValueError,
            "not computed",
        ),
        (lambda a: mp.add(a, 1, order="F"), ValueError, "add: order='F' is not valid"),
        (lambda a: mp.call("sum", a, order="K"), TypeError, "unknown argument 'order'"),
        (lambda a: mp.call("add_", a, 1, out=a), TypeError, "unknown argument 'out'"),
    ],
)
def test_what_is_refused_writes_nothing(call, error, text):
    array = np.zeros(4)
    with pytest.raises(error, match=text):
        call(array)
    assert not array.any()


def test_an_op_with_its_own_out_or_order_keeps_them(load):
    assert mp.lerp_grad(1.0, 2.0, 0.25, out=0.0, out_grad=4.0) == (3, 1)
    ops = load(AXPY.replace("alpha", "order"))
    mp.register_kernel("axpy", dtypes="float64")(lambda ctx, x, y, order, out: out.fill(order))
    assert ops.axpy(1.0, 1.0, order=3) == mp.call("axpy", 1.0, 1.0, order=3) == 3


def test_out_under_our_gradients():
    def f(x, y):
        kept = x * 1.0
        mp.multiply(kept, y, out=kept)
        return mp.sum(mp.multiply(x, 3.0, out=x * 0.0) + kept * x)

    x, y = np.array([1.0, 2.0]), np.array([3.0, 5.0])
    assert [g.tolist() for g in mp.grad(f, (0, 1))(x, y)] == [[9, 23], [1, 4]]
    assert mp.grad(lambda x: mp.sum(mp.add(y, 1.0, out=x * 2.0)))(x).tolist() == [0, 0]
    with pytest.raises(TypeError, match="add: writing a traced value into out"):
        mp.grad(lambda x: mp.sum(mp.add(x, 1.0, out=y)))(x)
    _, pullback = mp.vjp(lambda x: x * y, x)
    mp.abs(x, out=y)
    with pytest.raises(RuntimeError, match="which abs has overwritten"):
        pullback(x)


@pytest.mark.parametrize("arrange", [np.copy, spaced])
def test_out_in_a_program(arrange, device):
    def f(x, values, indices, total):
        mp.kthvalue(mp.multiply(x, x, out=x), 2, out=(values, indices))
        return mp.sum(x, 1, out=total), mp.add(values, total)

    def arguments():
        outs = np.zeros(5, "f4"), np.zeros(5, "i8"), np.zeros(5, "f4")
        return [place(arrange(array), device) for array in (X, *outs)]

    eager, built = arguments(), arguments()
    want, got = f(*eager), mp.build(f, *built)(*built)
    assert got[0] is built[3]
    for a, b in zip([*got, *built], [*want, *eager], strict=True):
        assert_same(a, b)


def test_order(device):
    nhwc = place(channels_last(random((2, 3, 4, 5), "float32")), device)
    assert axes_of(mp.abs(nhwc)) == axes_of(mp.abs(nhwc, order="K")) == [0, 2, 3, 1]
    assert axes_of(mp.abs(nhwc, order="C")) == [0, 1, 2, 3]
    a, b = random((4, 3, 2), "float32").transpose(2, 0, 1), random((2, 4, 3), "float32", 1)
    for x, y, axes in [(a, b, [1, 2, 0]), (b, a, [0, 1, 2]), (b[0], a[:, ::-1], [1, 2, 0])]:
        result = mp.add(place(x, device), place(y, device), order="K")
        assert axes_of(result) == axes
        assert_same(result, x + y)
    assert axes_of(mp.add(place(a, device), 1.0)) == [0, 1, 2]
    assert axes_of(mp.cast(place(a, device), "float64", order="K")) == [1, 2, 0]
    assert axes_of(
        mp.add(place(b[:, :1, :1], device), place(b[0].T.copy().T, device), order="K")
    ) == [0, 2, 1]


def test_order_with_a_kernel_of_one_layout_and_in_a_program(load):
    ops, x = load(AXPY), random((3, 4), "float64").T
    mp.register_kernel("axpy", dtypes="float64")(axpy)

    def f(x):
        return ops.axpy(x, 1.0, order="K"), make_softgate()(0.0, x, order="K")

    for first, second in (f(x), mp.build(f, x)(x)):
        assert first.flags.f_contiguous and second.flags.f_contiguous
        assert_same(first, x + 1)
        assert_same(second, x / 2)


def test_several_outputs_are_a_named_tuple():
    result = mp.kthvalue(X, 2)
    assert result._fields == ("values", "indices") and isinstance(result, tuple)
    assert mp.add_grad(X, Y, X, wanted=(False, True))._fields == ("x_grad", "y_grad")
    built = mp.build(lambda x: mp.kthvalue(x, 2), X)(X)
    traced, _ = mp.vjp(lambda x: mp.kthvalue(x, 2), X)
    for same in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result), built, traced):
        assert_same(same.values, result[0])
        assert_same(same.indices, result[1])


def test_a_spec_names_its_result(load):
    spec = AXPY.replace("Tensor(out)", "Tensor(a), Tensor(b)")
    with pytest.raises(mp.SpecError, match="give each of the outputs its own name"):
        load(spec + "  result : [first]\n")
    ops = load(spec + "  result : [first, second]\n")
    mp.register_kernel("axpy", dtypes="float64")(
        lambda c, x, y, alpha, a, b: a.fill(1) or b.fill(2)
    )
    assert ops.axpy(0.0, 0.0)._asdict() == {"first": 1, "second": 2}


def test_explain_shows_where_results_go():
    assert "copy into out" in str(mp.explain("sum", X, 0, out=spaced(Y)))
    assert "copy into" not in str(mp.explain("add", X, Y, out=spaced(X)))


def test_dask():
    da = pytest.importorskip("dask.array")
    lazy, out = da.from_array(X, 2), np.empty_like(X)
    assert_same(mp.kthvalue(lazy, 1).values.compute(), X.min(1))
    assert_same(mp.add(lazy, Y, order="K").compute(), X + Y)
    assert mp.add(lazy, Y, out=out) is out
    assert_same(out, X + Y)
    with pytest.raises(TypeError, match="add: out is a Dask array"):
        mp.add(X, Y, out=lazy)


class TestTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    def test_out_bumps_the_version(self, torch, cuda_or_cpu):
        x, out = torch.ones(3, device=cuda_or_cpu), torch.zeros(6, device=cuda_or_cpu)[::2]
        for _ in range(2):
            loss = (torch.ones_like(x, requires_grad=True) * out).sum()
            assert mp.add(x, 1.0, out=out) is out and out.tolist() == [2] * 3
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    def test_out_under_autograd(self, torch, cuda_or_cpu):
        def f(x, y):
            scaled, indices = x * 2, x.new_empty(3, dtype=torch.int64)
            mp.multiply(scaled, y, out=scaled)
            return mp.kthvalue(scaled, 2, out=(x.new_empty(3), indices)).values

        shapes = [(3, 4), (4,)]
        x, y = (torch.rand(s, dtype=torch.float64, device=cuda_or_cpu) for s in shapes)
        assert torch.autograd.gradcheck(f, (x.requires_grad_(), y.requires_grad_()))
        with pytest.raises(RuntimeError, match="abs: out is a leaf"):
            mp.abs(y.detach(), out=y)
        with pytest.raises(TypeError, match="detach"):
            mp.abs(y, out=np.empty(4))

    def test_compiled(self, torch, cuda_or_cpu):
        def f(x, out):
            turned = mp.add(x.T, 1.0, order="K")
            return mp.kthvalue(mp.abs(turned, out=out), 1).indices, turned

        x, outs = torch.randn(3, 4, device=cuda_or_cpu), torch.zeros(2, 4, 3, device=cuda_or_cpu)
        torch.compiler.reset()
        got = torch.compile(f, fullgraph=True, backend="aot_eager")(x, outs[0])
        torch.testing.assert_close((got, outs[0]), (f(x, outs[1]), outs[1]))
        assert got[1].stride() == (1, 4)
