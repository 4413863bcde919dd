"""`vjp`, `grad` and `value_and_grad`."""

import gc
import pickle
import weakref

import numpy as np
import pytest

import minphi as mp
from minphi.core.regions import address_space
from tests.references import ROW_OPS, SELECTION_OPS
from tests.support import FLOATS, assert_same, place, random
from tests.test_formula_ops import make_softgate
from tests.test_specs import AXPY, WITH_GRADIENT, axpy

X, Y, W = random((3, 4), "float64"), random((3, 1), "float64", 1), random((4,), "float64", 2)


def _activations(library):
    return library if library is mp else library.nn.functional


# Each is written once, for minphi and torch alike.
FUNCTIONS = {
    "lerp": lambda m, x, y, w: m.lerp(x, y, w),
    "kthvalue": lambda m, x, y, w: m.kthvalue(x, 2, 0)[0] * m.kthvalue(x * w, 3, -1, True)[0],
    **{
        name: lambda m, x, y, w, name=name: getattr(m, name)(y, w) * x
        for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum", "fmax", "fmin")
    },
    "elementwise_pow": lambda m, x, y, w: abs(x) ** w + 2**y,
    "abs": lambda m, x, y, w: m.abs(x),
    "sum": lambda m, x, y, w: m.sum(x * y, 0) * m.sum(x, (0, 1), True) + m.sum(w),
    **{
        name: lambda m, x, y, w, name=name: getattr(m, name)(x * x + 0.5 - y / 9) * w
        for name in ("exp", "log", "sqrt", "tanh", "sigmoid")
    },
    **{
        name: lambda m, x, y, w, name=name: getattr(_activations(m), name)(x + w) * y
        for name in ("relu", "silu", "gelu")
    },
    "swiglu": lambda m, x, y, w: m.swiglu(x, y) if m is mp else _activations(m).silu(x) * y,
    "clip": lambda m, x, y, w: m.clip(x, -abs(y), abs(w)),
    "where": lambda m, x, y, w: m.where((np if m is mp else m).asarray(X > 0), x * x, y * w),
    "operators": lambda m, x, y, w: (1 - x) * x / (2 + y * y) - (-w) + 3 / x,
}


def test_every_op_is_covered():
    forward = {name for name in mp.KernelFactory if not mp.KernelFactory.op(name).forward}
    assert forward - FUNCTIONS.keys() == {"cast", "adamw", *ROW_OPS, *SELECTION_OPS}


def gradients(name, device="cpu"):
    out, pullback = mp.vjp(
        lambda *a: FUNCTIONS[name](mp, *a), *(place(a, device) for a in (X, Y, W))
    )
    out_grad = random(out.shape, "float64", 3)
    return out_grad, [np.asarray(gradient) for gradient in pullback(out_grad)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_finite_differences(name, device):
    out_grad, got = gradients(name, device)
    for position, gradient in enumerate(got):
        for at in np.ndindex(gradient.shape):
            ends = []
            for step in (1e-6, -1e-6):
                moved = [X.copy(), Y.copy(), W.copy()]
                moved[position][at] += step
                ends.append(np.sum(FUNCTIONS[name](mp, *moved) * out_grad))
            assert gradient[at] == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_torch_autograd(name):
    torch = pytest.importorskip("torch")
    out_grad, got = gradients(name)
    inputs = [torch.tensor(array, requires_grad=True) for array in (X, Y, W)]
    out = FUNCTIONS[name](torch, *inputs)
    wanted = torch.autograd.grad(out, inputs, torch.tensor(out_grad), materialize_grads=True)
    for gradient, want in zip(got, wanted, strict=True):
        np.testing.assert_allclose(gradient, want, 1e-12, 1e-14)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_gradient_has_its_arguments_dtype_through_promotion_and_cast(dtype, device):
    def f(x, y):
        return mp.sum(mp.cast(x * y, "float64")) + mp.sum(mp.kthvalue(x, 1)[0])

    x, y = np.array([1, 2]).astype(random((), dtype).dtype), np.array([3, 4], "f4")
    x_grad, y_grad = mp.grad(f, (0, 1))(place(x, device), y)
    assert_same(x_grad, np.array([4, 4]).astype(x.dtype))
    assert_same(y_grad, np.array([1, 2], "f4"))
    assert (type(y_grad), x_grad.device) == (np.ndarray, device)


def test_kinds_numbers_keywords_and_nesting():
    def f(parameters, rate, scale=1):
        return mp.sum(parameters["w"] * parameters["b"][0]) * (1 - rate) * scale

    parameters = {"w": mp.to_tensor([1, 2], dtype="f4"), "b": [np.ones(1, "f4")]}
    value, (nested, rate_grad) = mp.value_and_grad(f, (0, -1))(parameters, 0.5, scale=2)
    assert (float(value), value.dtype, rate_grad) == (3, "float32", -6)
    assert isinstance(nested["w"], mp.Tensor) and nested["b"][0].tolist() == [3]
    assert mp.grad(lambda x: mp.sum(x * x))([1.0, 2.0]).tolist() == [2, 4]


def test_several_outputs():
    (values, indices), pullback = mp.vjp(mp.kthvalue, np.array([3.0, 1, 2]), 2)
    assert (values, indices) == (2, 2)
    for out_grad in ((5.0, None), (np.array(5.0), np.zeros((), int)), 5.0):
        x_grad, k_grad = pullback(out_grad)
        assert (x_grad.tolist(), k_grad) == ([0, 0, 5], None)
    _, pullback = mp.vjp(lambda x, unused: (x, x * 2), X, Y)
    assert [g.tolist() for g in pullback((X, X))] == [(3 * X).tolist(), [[0]] * 3]
    assert mp.vjp(lambda a, b: [a * b, a + b], 2.0, 3.0)[1]([1.0, 1.0]) == (4, 3)
    assert not np.shares_memory(pullback((X, None))[0], X)


def test_users_ops_work_unchanged(load):
    softgate, ops, seen = make_softgate(), load(WITH_GRADIENT + "  no_need_buffer : x, y"), []
    mp.register_kernel("axpy", dtypes="float64")(axpy)

    @mp.register_kernel("axpy_grad", dtypes="float64")
    def axpy_grad(ctx, x, y, out_grad, alpha, x_grad, y_grad):
        seen.append((x.shape, y_grad))
        x_grad[...] = alpha * out_grad

    gradient = mp.grad(lambda x: mp.sum(softgate(0.0, ops.axpy(x, Y, alpha=3))))(X)
    assert (gradient == 1.5).all() and seen == [((3, 4), None)]


def test_an_output_with_no_gradient_gets_zeros_or_none(load):
    spec = """
    - op : both
      args : (Tensor x)
      output : Tensor(a), Tensor(b)
      infer_meta : {func : UnchangedInferMeta}
      backward : both_grad
    - backward_op : both_grad
      forward : both (Tensor z) -> Tensor(p), Tensor(q)
      args : (Tensor p_grad, Tensor q_grad)
      output : Tensor(z_grad)
      infer_meta : {func : UnchangedInferMeta}
      optional : q_grad
    """
    ops = load(spec)
    mp.register_kernel("both", dtypes="float64")(lambda ctx, x, a, b: (a.fill(0), b.fill(0)))
    mp.register_kernel("both_grad", dtypes="float64")(
        lambda ctx, p, q, out: out.fill(p + (10 if q is None else 2 * q))
    )
    assert [mp.grad(lambda x, i=i: ops.both(x)[i])(1.0) for i in (0, 1)] == [11, 2]


def test_through_fallback_and_transfers(mock):
    with mp.fallback("allow"):
        on_mock = mp.grad(lambda x: mp.sum(mp.lerp(x, Y, 0.25) * x))(mp.to_tensor(X, "mock"))
        on_host = mp.grad(lambda x: mp.sum(mp.to_tensor(x, "mock", "float32") * 2))(X)
    np.testing.assert_allclose(on_mock.numpy(), 1.5 * X + 0.25 * Y)
    assert on_mock.device == "mock"
    assert_same(on_host, np.full_like(X, 2))


def test_only_what_is_asked_for_is_computed_and_only_what_is_read_is_kept():
    alive = {}

    def f(x):
        summed = x + 1
        squared = summed * summed
        alive.update(summed=weakref.ref(summed._value), squared=weakref.ref(squared._value))
        return mp.lerp(squared, Y, W)

    _, pullback = mp.vjp(f, X)
    gc.collect()
    assert alive["summed"]() is not None and alive["squared"]() is None
    with mp.profile() as p:
        pullback(X)
    assert "lerp_weight_grad" not in [event.op for event in p.events]
    del pullback
    gc.collect()
    assert not address_space("cpu").watches


def test_in_place_ops_on_traced_values():
    def f(x, y):
        h = x + 1
        h *= y
        mp.lerp_(h, h, 0.5)
        return mp.sum(h)

    x_grad, y_grad = mp.grad(f, (0, 1))(X, Y)
    np.testing.assert_allclose(x_grad, np.broadcast_to(Y, X.shape))
    np.testing.assert_allclose(y_grad, (X + 1).sum(1, keepdims=True))


def test_an_overwritten_input_raises(device):
    def f(x):
        h = x + 1
        squared = h * h
        mp.add_(h, 1)
        return mp.sum(squared)

    x = place(X.copy(), device)
    for differentiate in (mp.grad(f), lambda x: mp.build(mp.grad(f), x)):
        with pytest.raises(RuntimeError, match=r"multiply: .*add_ has overwritten"):
            differentiate(x)
    for overwrite in (lambda x: mp.add_(x, 1), mp.build(lambda x: mp.add_(x, 1), x)):
        _, pullback = mp.vjp(lambda x: x * x, x)
        overwrite(x)
        with pytest.raises(RuntimeError, match="overwritten"):
            pullback(1.0)
    with pytest.raises(RuntimeError, match="shares its memory"):
        mp.grad(lambda a, b: mp.sum(mp.add_(a, 1) + b), (0, 1))(x, x)


def test_a_write_beside_a_saved_view_is_harmless():
    base = X.copy()
    _, pullback = mp.vjp(lambda x: x * x, base[:, ::2])
    mp.add_(base[:, 1::2], 1)
    assert_same(pullback(1.0)[0], 2 * X[:, ::2])


def test_what_cannot_be_differentiated_raises(load):
    ops = load(AXPY)
    mp.register_kernel("axpy", dtypes="float64")(axpy)
    with pytest.raises(NotImplementedError, match="axpy: no gradient for x"):
        mp.grad(lambda x: ops.axpy(x, 1.0))(1.0)
    assert mp.grad(lambda x: (ops.axpy(x, 1.0), x * 2)[1])(1.0) == 2
    with pytest.raises(TypeError, match=r"add_: .*would lose its gradient"):
        mp.grad(lambda x: mp.add_(np.zeros(()), x))(1.0)


@pytest.mark.parametrize(
    "escape",
    [
        np.asarray,
        np.exp,
        float,
        np.from_dlpack,
        pickle.dumps,
        lambda x: x.numpy(),
        lambda x: mp.abs([x]),
    ],
)
def test_a_traced_tensor_does_not_let_its_values_out(escape):
    with pytest.raises(TypeError, match=r"grad: .*would lose its gradient"):
        mp.grad(escape)(np.ones(()))


def test_branching_on_a_value_is_allowed_but_keeping_a_tensor_is_not():
    kept = []
    slope = mp.grad(lambda x: kept.append(x) or (x * 2 if x > 0 and x else x))
    assert (slope(1.0), slope(-1.0)) == (2, 1)
    with pytest.raises(TypeError, match="kept after its function returned"):
        kept[0] + 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mp.grad(mp.abs)(X), ValueError, r"float64\[3, 4\], not a float scalar"),
        (lambda: mp.grad(lambda x: (x, x))(1.0), TypeError, "a tuple, not a float scalar"),
        (lambda: mp.grad(mp.sum)(np.ones(2, int)), TypeError, r"argument 0 is int64\[2\]"),
        (lambda: mp.grad(mp.sum, 1)(X), ValueError, "argnums=1 is out of range"),
        (lambda: mp.vjp(lambda x: iter([x]), X), TypeError, "returned a list_iterator"),
        (lambda: mp.vjp(mp.add_, X.astype(">f8"), 1), ValueError, "read-only"),
        (lambda: mp.grad(X), TypeError, "pass a function"),
        (lambda: mp.vjp(mp.abs, X)[1](Y), ValueError, r"out_grad has shape \(3, 1\)"),
        (lambda: mp.vjp(lambda x: (x, x), X)[1](X), ValueError, "one gradient, or None, for each"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
