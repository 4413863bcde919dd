"""Selection under torch's autograd and compiler, and on Dask."""

import numpy as np
import pytest

import minphi as mp
from tests.support import assert_same, place, random, spaced


def theirs(torch, op, x, *args, **named):
    if op == "topk":
        return torch.topk(x, *args, **named)[0]
    q, args = (0.5, args) if "median" in op else (args[0], args[1:])
    function = torch.nanquantile if op.startswith("nan") else torch.quantile
    q, method = torch.tensor(q, dtype=x.dtype), named.get("method", "linear")
    axis, keepdim = (*args, False)[:2]
    if isinstance(axis, tuple):
        x, axis = x.movedim(axis, tuple(range(len(axis)))).flatten(0, len(axis) - 1), 0
    return function(x, q, axis, keepdim, interpolation=method)


CALLS = [
    ("topk", (3, -1), {}),
    ("topk", (2, 0), {"largest": False}),
    ("median", (None,), {}),
    ("median", (1, True), {}),
    ("nanmedian", ((0, 2),), {}),
    ("quantile", (0.3, 1), {}),
    ("quantile", ([0.3, 0.31, 1.0], -1, True), {}),
    ("nanquantile", ([0.9, 0.2], (0, 2)), {"method": "midpoint"}),
    ("nanquantile", (0.4, 0), {"method": "higher"}),
]


def ours(op, x, *args, **named):
    result = getattr(mp, op)(x, *args, **named)
    return result[0] if op == "topk" else result


@pytest.mark.parametrize("shape", [(4, 6, 7), (3, 90, 300)])
@pytest.mark.parametrize(("op", "args", "named"), CALLS)
def test_gradients_of_two_orders_are_torchs(device, shape, op, args, named):
    torch = pytest.importorskip("torch")
    x = random(shape, "float64")
    if op.startswith("nan"):  # but no row has only NaNs
        x[1:, 1:].flat[5::9] = np.nan
    leaf = torch.tensor(x, requires_grad=True)
    out = theirs(torch, op, leaf, *args, **named)
    weights, direction = random(out.shape, "float64", 1), random(shape, "float64", 2)
    (first,) = torch.autograd.grad((out**2 * torch.tensor(weights)).sum(), leaf, create_graph=True)
    (second,) = torch.autograd.grad(first, leaf, torch.tensor(direction))

    x, weights, direction = (place(spaced(one), device) for one in (x, weights, direction))
    gradient = mp.grad(lambda x: mp.sum(ours(op, x, *args, **named) ** 2 * weights))
    got, tangent = mp.jvp(gradient, (x,), (direction,))
    np.testing.assert_allclose(np.asarray(got), first.detach(), 1e-9, 1e-12)
    np.testing.assert_allclose(np.asarray(tangent), second, 1e-9, 1e-12)


@pytest.mark.parametrize(("op", "args", "named"), CALLS)
def test_torchs_autograd_and_compiler(cuda_or_cpu, op, args, named):
    torch = pytest.importorskip("torch")
    x = torch.tensor(random((3, 4, 5), "float64"), device=cuda_or_cpu, requires_grad=True)

    def f(x):
        return ours(op, x * 2, *args, **named)

    assert torch.autograd.gradcheck(f, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(f, x, fast_mode=True)
    torch.compiler.reset()
    results = [g(x) for g in (f, torch.compile(f, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*[torch.autograd.grad(one.sum(), x) for one in results])


def test_a_tie_gives_the_gradient_to_the_stable_one(device):
    x = place(np.array([[2, 1, 2, 2, 0]] * 20, np.float32), device)
    got = mp.grad(lambda x: mp.sum(mp.quantile(x, 0.625, -1)))(x)
    assert_same(got, np.array([[0.5, 0, 0.5, 0, 0]] * 20, np.float32))


@pytest.mark.parametrize(("op", "args", "named"), CALLS)
def test_dask(op, args, named):
    da = pytest.importorskip("dask.array")
    x = random((4, 6, 7), "float32")
    lazy, want = (ours(op, one, *args, **named) for one in (da.from_array(x, (3, 2, 4)), x))
    assert isinstance(lazy, da.Array) and (lazy.shape, lazy.dtype) == (want.shape, want.dtype)
    assert_same(lazy.compute(), want)
    extra = [mp.topk(x, *args)[1]] if op == "topk" else []
    named = {} if op == "topk" else named
    gradients = [
        mp.call(f"{op}_grad", one, *extra, out_grad, *args, **named)
        for one, out_grad in ((da.from_array(x, 3), lazy), (x, want))
    ]
    assert_same(gradients[0].compute(), gradients[1])


@pytest.mark.gpu
def test_all_of_it_can_be_captured_in_a_cuda_graph():
    torch = pytest.importorskip("torch")

    def f(x):
        top, quantiles = mp.topk(x, 3000), mp.nanquantile(x, [0.1, 0.5], -1)
        return *top, quantiles, mp.median(x, 0), mp.median_grad(x, quantiles[0], -1)

    x = torch.randn(5, 100_000, device="cuda")
    f(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = f(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(results, f(x), rtol=0, atol=0)
