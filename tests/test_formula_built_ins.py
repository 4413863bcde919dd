"""The built-in ops that are only a formula and a spec entry, and how they yield their names."""

import math
import pickle

import numpy as np
import pytest

import minphi as mp
from minphi.core.dtypes import DTYPES
from tests.support import FLOATS, assert_same, place, random, run, run_python

WHOLE = [name for name in DTYPES if name not in FLOATS]
X, Y = abs(random((4, 6), "float32")) + 0.5, random((6,), "float32", 1)
CALLS = {
    **dict.fromkeys(
        ["exp", "log", "sqrt", "tanh", "sigmoid", "relu", "silu"], lambda op, x, y: op(x)
    ),
    "gelu": lambda op, x, y: op(x, approximate=True),
    "swiglu": lambda op, x, y: op(x, y),
    "clip": lambda op, x, y: op(x, y, 1.25),
    "where": lambda op, x, y: op(mp.cast(mp.relu(y), "bool"), x, y),
    "adamw": lambda op, x, y: op(x, y, y, x, 2, lr=0.1).param,
}


def call(name, x, y):
    return CALLS[name](getattr(mp, name), x, y)


def extremes(dtype):
    if dtype == "bool":
        return np.array([False, True, True, False])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([low, low + 1, high - 1, high], dtype)


@pytest.mark.parametrize("dtype", WHOLE)
def test_integers_stay_exact(dtype, device):
    x, mask = extremes(dtype), np.array([True, False, True, False])
    assert_same(run("relu", device, x)[0], np.maximum(x, x.dtype.type(0)))
    assert_same(run("clip", device, x, x[1:2], x[2:3])[0], np.clip(x, x[1], x[2]))
    assert_same(run("where", device, mask, x, x[::-1].copy())[0], np.where(mask, x, x[::-1]))
    assert_same(run("sum", device, x[1:])[0], np.sum(x[1:].astype(np.int64)))


def test_a_bound_that_the_dtype_cannot_hold_never_wraps():
    pixels = np.uint8([0, 7, 255])
    assert_same(mp.clip(pixels, 1, 254), np.uint8([1, 7, 254]))
    assert_same(mp.clip(pixels, 0.5, None), np.float32([0.5, 7, 255]))
    with pytest.raises(ValueError, match="clip: "):
        mp.clip(pixels, -1, 300)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values(dtype, device):
    x = np.array([-np.inf, -1, 0, 2, np.inf, np.nan]).astype(DTYPES[dtype])
    assert_same(run("relu", device, x)[0], np.array([0, 0, 0, 2, np.inf, np.nan]).astype(x.dtype))
    want = np.array([0, 0, 0, 1, 1, np.nan]).astype(x.dtype)
    assert_same(run("clip", device, x, 0, 1)[0], want)
    assert_same(run("where", device, x == x, x, 5)[0], np.where(x == x, x, x.dtype.type(5)))


def test_a_float_tensor_decides_beside_masks_and_integers(device):
    x, mask, counts = np.float16([1, 2]), np.array([True, False]), np.int64([3, 4])
    assert_same(run("multiply", device, x, mask)[0], np.float16([1, 0]))
    assert_same(run("lerp", device, counts, x, 0.5)[0], np.float16([2, 3]))
    assert_same(run("sqrt", device, np.uint8([4]))[0], np.float32([2]))
    assert_same(run("where", device, mask, 1.5, 0)[0].astype(float), np.array([1.5, 0]))
    gradient = mp.grad(lambda x: mp.sum(x * place(counts, device)))(place(x, device))
    assert_same(gradient, np.float16([3, 4]))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("settings", [{}, {"lr": 0.05, "eps": 1e-3, "weight_decay": 0.3}])
def test_adamw_follows_torch(settings, dtype, tolerance, cuda_or_cpu):
    torch = pytest.importorskip("torch")
    theirs = torch.tensor(random((50, 7), dtype), device=cuda_or_cpu, requires_grad=True)
    optimizer, betas = torch.optim.AdamW([theirs], **settings), {}
    if settings:
        optimizer.param_groups[0]["betas"], betas = (0.0, 0.9), {"beta1": 0.0, "beta2": 0.9}
    ours = theirs.detach().clone(), torch.zeros_like(theirs), torch.zeros_like(theirs)
    for step in range(1, 101):
        theirs.grad = torch.tensor(random((50, 7), dtype, step), device=cuda_or_cpu)
        optimizer.step()
        count = step if step % 2 else optimizer.state[theirs]["step"]
        mp.adamw_(ours[0], theirs.grad, *ours[1:], count, **settings, **betas)
    want = theirs.detach(), *map(optimizer.state[theirs].get, ["exp_avg", "exp_avg_sq"])
    torch.testing.assert_close(ours, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", CALLS)
def test_in_a_program_on_a_fallback_and_in_a_pickle(name, device, mock):
    step = mp.value_and_grad(lambda x, y: mp.sum(call(name, x, y)))
    arrays = place(X, device), place(Y, device)
    for got, want in zip(mp.build(step, *arrays)(*arrays), step(*arrays), strict=True):
        assert_same(got, want)
    with mp.fallback("allow"):
        _, gradient = step(mp.to_tensor(X, "mock"), mp.to_tensor(Y, "mock"))
    assert gradient.device == "mock"
    assert_same(gradient, step(X, Y)[1])
    assert pickle.loads(pickle.dumps(getattr(mp, name))) is getattr(mp, name)


@pytest.mark.parametrize("name", CALLS)
def test_on_dask_arrays(name):
    da = pytest.importorskip("dask.array")
    assert_same(call(name, da.from_array(X, 3), da.from_array(Y, 3)).compute(), call(name, X, Y))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_under_torch_compile(cuda_or_cpu):
    torch = pytest.importorskip("torch")

    def every_op(x, y):
        return sum(call(name, x, y).sum() for name in CALLS)

    inputs = [torch.tensor(one, device=cuda_or_cpu, requires_grad=True) for one in (X, Y)]
    compiled = torch.compile(every_op, fullgraph=True, backend="aot_eager")
    got, want = (torch.autograd.grad(f(*inputs), inputs) for f in (compiled, every_op))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", ["sigmoid", "where", "clip", "adamw"])
def test_check_op_covers_the_derived_gradient(name, device):
    assert {k.op for k in mp.testing.check_op(name, backend=device)} == {name, f"{name}_grad"}


def test_a_users_op_takes_a_newer_built_in_name():
    @mp.elementwise
    def gelu(x):
        return 3 * x

    assert (gelu(1.0), mp.call("gelu", 1.0), mp.grad(gelu)(1.0)) == (3, 3, 3)
    assert mp.call("gelu_grad", 1.0, 1.0) == 3
    assert "test_formula_built_ins" in mp.explain("gelu", 1.0).kernel.source
    mp.register_kernel("gelu", dtypes="float64", override=True)(lambda ctx, x, out: out.fill(9))
    assert (gelu(0.0), mp.gelu(0.0), mp.grad(mp.gelu)(0.0)) == (9, 0, 0.5)


def test_a_spec_takes_a_newer_name_and_its_in_place_name(load):
    entry = "- {op: %s, args: (Tensor x), output: Tensor, infer_meta: {func: UnchangedInferMeta}}\n"
    ops = load(entry % "relu" + entry % "adamw_")
    for name in ("relu", "adamw_"):
        mp.register_kernel(name, dtypes="float64")(lambda ctx, x, out: out.fill(7))
    assert (ops.relu(-1.0), mp.call("adamw_", 1.0), mp.relu(-1.0)) == (7, 7, 0)


def test_a_users_kernel_takes_a_newer_key_but_no_released_one():
    def seven(ctx, x, axis, keepdim, out):
        out.fill(7)

    mp.register_kernel("sum", dtypes="uint8")(seven)
    assert mp.sum(np.uint8([1])) == 7
    with pytest.raises(ValueError, match="override=True"):
        mp.register_kernel("sum", dtypes="int32")(seven)
    mp.unregister_kernel(seven)
    assert mp.sum(np.uint8([1])) == 1


def test_a_star_import_hides_nothing_new_of_pythons():
    code = "import builtins, minphi; print(sorted({*minphi.__all__} & {*dir(builtins)}))"
    assert run_python(code) == "['abs', 'sum']"


def test_an_unsigned_operand_is_not_negated_as_one():
    for name in ("sigmoid", "silu", "swiglu", "gelu"):
        assert_same(call(name, np.uint64([3]), 1.0), call(name, np.float64([3]), 1.0))
    assert_same(mp.where(300, np.uint8([1]), 7), np.uint8([1]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_numbers_that_change_under_torch_compile():
    torch = pytest.importorskip("torch")

    @mp.elementwise
    def double(x):
        return 2 * x

    def f(x, number):
        step = mp.adamw(x, x, x, x, 1, beta1=number).moment1
        return mp.where(x > 1, number, 0.0), double.inplace(step)

    x, compiled = torch.tensor([1.0, 2]), torch.compile(f, fullgraph=True, backend="aot_eager")
    for number in (0.1, 0.2, 0.3):
        torch.testing.assert_close(compiled(x, number), f(x, number))


def test_check_op_outside_a_domain_and_with_a_gradient_of_none():
    @mp.elementwise
    def shifted_root(x, y):
        return x + math.sqrt(y)

    assert mp.testing.check_op(shifted_root, backend="cpu")
    shifted_root.gradient(lambda out_grad: (out_grad, None))
    assert mp.testing.check_op(shifted_root, backend="cpu")
