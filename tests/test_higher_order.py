"""Second and higher orders, and forward mode."""

import math

import numpy as np
import pytest

import minphi as mp
from tests.support import FLOATS, assert_same, place, random
from tests.test_autodiff import FUNCTIONS, W, X, Y

POINT = X, Y, W
DIRECTION = tuple(random(one.shape, "float64", seed) for seed, one in enumerate(POINT, 10))
EVERY = FUNCTIONS | {
    "cast": lambda m, x, y, w: m.cast(x * y, "float64") * w if m is mp else x * y * w
}


def loss_of(name, library):
    def loss(*arguments):
        out = EVERY[name](library, *arguments)
        return library.sum(out * out * out)

    return loss


def placed(arrays, device):
    return tuple(place(array, device) for array in arrays)


def assert_close(got, want):
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs.detach(), 1e-10, 1e-10)


@pytest.mark.parametrize("name", EVERY)
def test_against_torch(name, device):
    torch = pytest.importorskip("torch")
    theirs = tuple(map(torch.tensor, POINT)), tuple(map(torch.tensor, DIRECTION))
    point, direction = placed(POINT, device), placed(DIRECTION, device)
    want = torch.autograd.functional.jvp(lambda *a: EVERY[name](torch, *a), *theirs)
    assert_close(mp.jvp(lambda *a: EVERY[name](mp, *a), point, direction), want)

    gradient = mp.grad(loss_of(name, mp), (0, 1, 2))
    want = torch.autograd.functional.vhp(loss_of(name, torch), *theirs)[1]
    assert_close(mp.vjp(gradient, *point)[1](direction), want)
    assert_close(mp.jvp(gradient, point, direction)[1], want)
    along = mp.grad(lambda *a: mp.jvp(loss_of(name, mp), a, direction)[1], (0, 1, 2))
    assert_close(along(*point), want)


@pytest.mark.parametrize(
    ("op", "count"),
    [
        (mp.lerp, 3),
        (mp.multiply, 2),
        (mp.divide, 2),
        (mp.swiglu, 2),
        (mp.clip, 3),
        (lambda x: mp.kthvalue(x, 2).values, 1),
        (lambda x: mp.sum(x, 0), 1),
        (lambda x, y, w: mp.adamw(x, y, w, mp.multiply(w, w), 3, lr=0.1), 3),
    ],
)
def test_torchs_double_backward(op, count, cuda_or_cpu):
    torch = pytest.importorskip("torch")
    inputs = [torch.tensor(one, device=cuda_or_cpu, requires_grad=True) for one in POINT[:count]]
    assert torch.autograd.gradgradcheck(op, inputs)


@pytest.mark.parametrize("f", [lambda x: x, lambda x: mp.kthvalue(x * np.arange(3.0), 2).values])
def test_any_order(f, device):
    def power(x):
        return mp.sum(f(x) * f(x) * f(x) * f(x))

    found = []
    for _ in range(5):
        power = mp.grad(power)
        found.append(float(power(place(np.array(2.0), device))))
    assert found == [32, 48, 48, 24, 0]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("axis", "keepdim"), [(0, False), (1, True), (-1, False)])
def test_kthvalues_tangent_is_that_of_the_element_chosen(axis, keepdim, dtype, device):
    x, v = random((5, 300, 7), dtype), random((7, 300, 5), dtype, 1).T
    out, tangent = mp.jvp(
        lambda x: mp.kthvalue(x, 3, axis, keepdim), placed([x], device), placed([v], device)
    )
    indices = np.asarray(out.indices) if keepdim else np.expand_dims(np.asarray(out.indices), axis)
    assert_same(tangent.values, np.take_along_axis(v, indices, axis).reshape(out.values.shape))
    assert tangent.indices is None


def test_an_index_out_of_range_gathers_zero(device):
    x, indices = np.ones((3, 2)), np.array([-1, 1, 2])
    arrays = placed([x, indices, np.ones(3), x + 4], device)
    assert np.asarray(mp.call("kthvalue_grad_grad", *arrays, 1)[1]).tolist() == [0, 5, 0]
    with pytest.raises(ValueError, match="shape"):
        mp.call("kthvalue_grad_grad", x, indices[:2], np.ones(3), x, 1)


def test_a_tangent_has_its_results_dtype(device):
    x = place(np.float32([1, 2]), device)
    out, tangent = mp.jvp(lambda x: mp.cast(x * x, "float16"), (x,), (x,))
    assert_same(out, np.float16([1, 4]))
    assert_same(tangent, np.float16([2, 8]))


def test_trees_constants_and_absent_tangents():
    def f(pair, scale):
        return {"product": pair[0] * pair[1] * scale, "fixed": mp.add(np.ones(2), 1.0)}

    out, tangent = mp.jvp(f, ((2.0, np.array([3.0])), 10), ((1.0, None), None))
    assert (out["product"].tolist(), tangent["product"].tolist()) == ([60], [30])
    assert tangent["fixed"].tolist() == [0, 0]


def test_an_argument_without_a_tangent_needs_no_derivative():
    @mp.elementwise
    def scaled(x, y):
        return math.lgamma(x) * y

    found = mp.jvp(lambda given, y: scaled(given["x"], y), ({"x": 3.0}, 1.0), (None, 1.0))
    assert found[1] == pytest.approx(math.log(2))


def test_nested_tangents_are_not_confused():
    def inner(x):
        return x * mp.jvp(lambda y: x + y, (1.0,), (1.0,))[1]

    assert mp.jvp(inner, (1.0,), (1.0,)) == (1, 1)


def test_in_place_ops_carry_tangents():
    def f(x):
        return mp.multiply_(x * 2, x)

    assert [a.tolist() for a in mp.jvp(f, (np.array([3.0]),), (np.ones(1),))] == [[18], [12]]


def test_torch_tensors_come_back_as_such():
    torch = pytest.importorskip("torch")
    out, tangent = mp.jvp(mp.exp, (torch.zeros(2),), (torch.full((2,), 3.0),))
    torch.testing.assert_close((out, tangent), (torch.ones(2), torch.full((2,), 3.0)))


def test_in_a_program(device):
    def curvature(x, v):
        return mp.jvp(mp.grad(lambda x: mp.sum(mp.silu(x) * x)), (x,), (v,))[1]

    arrays = placed([X, DIRECTION[0]], device)
    assert_same(mp.build(curvature, *arrays)(*arrays), curvature(*arrays))


@pytest.mark.parametrize(
    ("primals", "tangents", "error", "message"),
    [
        (X, X, TypeError, "must be tuples"),
        ((X,), (X, X), ValueError, "not nested like primals"),
        ((X,), (W,), ValueError, r"a tangent has shape \(4,\)"),
    ],
)
def test_bad_tangents(primals, tangents, error, message):
    with pytest.raises(error, match=f"jvp: .*{message}"):
        mp.jvp(mp.exp, primals, tangents)
