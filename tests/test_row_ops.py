"""The built-in row ops against torch in float64, over the shapes that each engine tells apart."""

import pickle

import numpy as np
import pytest

import minphi as mp
from tests.references import ROW_OPS
from tests.support import (
    EPSILON,
    FLOATS,
    assert_same,
    channels_last,
    place,
    random,
    run_python,
    shifted,
    spaced,
)

torch = pytest.importorskip("torch")
F = torch.nn.functional
IN_TORCH = {
    "softmax": lambda x, axis=-1: F.softmax(x, axis),
    "log_softmax": lambda x, axis=-1: F.log_softmax(x, axis),
    "rms_norm": lambda x, weight=1: F.rms_norm(x, x.shape[-1:], eps=1e-6) * weight,
    "layer_norm": lambda x, weight=1, bias=0: F.layer_norm(x, x.shape[-1:]) * weight + bias,
    "cross_entropy": lambda x, label: F.cross_entropy(
        x.reshape(-1, x.shape[-1]), label.ravel(), reduction="none"
    ).reshape(label.shape),
}
SHAPES = {
    "one element": (5, 1),
    "tiny": (1001, 3),
    "short": (3, 70, 40),
    "odd": (37, 385),
    "odd and short": (300, 49),
    "a block's": (70, 4096),
    "long and odd": (3, 50257),
    "long and many": (21, 20_000),
    "two blocks'": (19, 14_000),
    "one huge": (1_100_003,),
    "few huge": (2, 300_000),
}


def operands_of(name, shape, dtype):
    x, weight, bias = (random(s, dtype, i) for i, s in enumerate([shape, shape[-1:], shape[-1:]]))
    label = np.asarray(np.random.default_rng(0).integers(0, shape[-1], shape[:-1]))
    others = {"rms_norm": [weight], "layer_norm": [weight, bias], "cross_entropy": [label]}
    return [x, *others.get(name, [])]


def with_gradients(op, operands, device, **attributes):
    """The result and every float operand's gradient, as NumPy arrays, and the seed for those."""
    out, pullback = mp.vjp(lambda *a: op(*a, **attributes), *[place(a, device) for a in operands])
    seed = random(out.shape, out.dtype.name, 9)
    found = [out, *pullback(place(seed, device))]
    return [np.asarray(one) for one in found if one is not None], seed


def check(op, reference, operands, device, slack=1, **attributes):
    got, seed = with_gradients(op, operands, device, **attributes)
    wide = [
        torch.tensor(a.astype(np.float64), requires_grad=True)
        if a.dtype.name in FLOATS
        else torch.tensor(a.copy())
        for a in operands
    ]
    out, floats = reference(*wide, **attributes), [one for one in wide if one.requires_grad]
    want = [out, *torch.autograd.grad(out, floats, torch.tensor(seed.astype(np.float64)))]
    arithmetic = slack * 64 * EPSILON["float64" if got[0].dtype == np.float64 else "float32"]
    for ours, theirs in zip(got, [one.detach().numpy() for one in want], strict=True):
        assert ours.shape == theirs.shape
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-30)
        least = 1e-7 if ours.dtype == np.float16 else 0
        tolerance = max(EPSILON[ours.dtype.name], arithmetic)
        np.testing.assert_allclose(ours.astype(float), theirs, tolerance, arithmetic * size + least)
    return got


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ROW_OPS)
def test_each_dtype(name, dtype, device):
    got = check(getattr(mp, name), IN_TORCH[name], operands_of(name, (45, 768), dtype), device)
    is_widened = name == "cross_entropy" and dtype != "float64"
    assert [one.dtype.name for one in got[:2]] == ["float32" if is_widened else dtype, dtype]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cross_entropy"])
def test_each_shape(name, shape, device):
    operands = operands_of(name, SHAPES[shape], "float32")
    if name == "layer_norm" and shape in ("one element", "tiny"):  # whose variance may be all but 0
        operands = operands_of(name, SHAPES[shape], "float64")
    check(getattr(mp, name), IN_TORCH[name], operands, device, 1e4 if shape[0] in "ot" else 1)


@pytest.mark.parametrize("shape", list(SHAPES)[2:])
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cross_entropy"])
def test_each_shape_in_a_half_type(name, shape, device):
    check(getattr(mp, name), IN_TORCH[name], operands_of(name, SHAPES[shape], "bfloat16"), device)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300, 70), 0), ((3, 19, 33, 5), 1), ((20_000, 40), -2), ((6, 5, 2), 1), ((50, 2, 32), 1)],
)
def test_any_axis(shape, axis, dtype, device):
    check(mp.softmax, IN_TORCH["softmax"], [random(shape, dtype)], device, axis=axis)


@pytest.mark.parametrize("shape", [(200, 3), (64, 50), (24, 700), (8, 9000)])
@pytest.mark.parametrize("name", ["layer_norm", "cross_entropy"])
def test_rows_that_lie_across_memory(name, shape, device):
    x, *others = operands_of(name, shape, "float16")
    check(getattr(mp, name), IN_TORCH[name], [np.asfortranarray(x), *others], device, slack=99)


@pytest.mark.parametrize("arrange", [spaced, channels_last, np.asfortranarray])
def test_any_strides(arrange, device):
    x, weight, bias = operands_of("layer_norm", (3, 40, 5, 33), "float32")
    check(mp.layer_norm, IN_TORCH["layer_norm"], [arrange(x), spaced(weight), bias], device)


@pytest.mark.parametrize("shape", [(70, 1024), (9, 1003), (3, 40_001)])
@pytest.mark.parametrize("name", ["log_softmax", "rms_norm"])
def test_the_same_bits_at_any_alignment(name, shape, device):
    op, operands = getattr(mp, name), operands_of(name, shape, "bfloat16")
    aligned = check(op, IN_TORCH[name], operands, device)
    for got, want in zip(
        with_gradients(op, map(shifted, operands), device)[0], aligned, strict=True
    ):
        assert_same(got, want)


def test_the_same_bits_on_any_number_of_threads():
    code = """
        import hashlib, numpy as np, minphi as mp
        for shape in (3000, 257), (2, 700_001):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            out, pullback = mp.vjp(mp.rms_norm, x, x[0])
            print(hashlib.sha256(b"".join(a.tobytes() for a in (out, *pullback(x)))).hexdigest())
    """
    assert run_python(code, MINPHI_NUM_THREADS="1") == run_python(code, MINPHI_NUM_THREADS="3")


@pytest.mark.parametrize("weight", [(6, 1, 96), (50, 96), (6, 50, 96), (50, 1), (1,), ()])
def test_a_weight_of_any_shape(weight, device):
    x, bias = random((6, 50, 96), "float32"), random((96,), "float32", 2)
    check(mp.layer_norm, IN_TORCH["layer_norm"], [x, random(weight, "float32", 1), bias], device)


@pytest.mark.parametrize("length", [1000, 300_000])
def test_a_mean_far_from_zero(length, device):
    x = random((4, length), "float32") + 1000
    # The mean itself is rounded, to 3e-5.
    check(mp.layer_norm, IN_TORCH["layer_norm"], [x], device, slack=8)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_huge_and_masked_logits(name, device):
    x, *label = operands_of(name, (6, 200), "float32")
    x[0] += 10_000
    x[1] -= 10_000
    x[2, ::2], x[2, 1::2] = 10_000, -10_000
    x[3, 1:], x[4, 100:] = -np.inf, -np.inf
    check(getattr(mp, name), IN_TORCH[name], [x, *[one * 0 for one in label]], device)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("length", "axis"), [(24_001, -1), (70_000, -1), (500, 0)])
def test_a_maximum_that_comes_late_in_a_long_row(length, axis, dtype, device):
    x, ramp = random((70, length), dtype), np.linspace(0, 1, length)
    x[:4] = [0.01 * ramp, 5 * ramp, 3000 * ramp, -3000 * ramp]
    x[4, :-1], x[5, : length // 2], x[6, 1:], x[7] = (-np.inf,) * 4
    x[8, -1], x[9, 0], x[10, -1], x[11, 0] = np.inf, np.inf, np.nan, np.nan
    x[12] -= 10_000
    x[13, : length // 2] = np.finfo(dtype).min
    x = np.ascontiguousarray(np.moveaxis(x, -1, axis))
    found = np.moveaxis(np.asarray(mp.softmax(place(x, device), axis)), axis, -1)
    want = np.moveaxis(F.softmax(torch.tensor(x).double(), axis).numpy(), axis, -1)
    assert np.isnan(found[7:12]).all()
    np.testing.assert_allclose(found, want, 64 * EPSILON[dtype], 1e-30)
    check(mp.log_softmax, IN_TORCH["log_softmax"], [x.take(range(7), ~axis)], device, axis=axis)


@pytest.mark.parametrize("name", ROW_OPS)
def test_a_nan_spoils_only_its_own_row(name, device):
    x, *others = operands_of(name, (3, 300), "float32")
    x[1, 77] = np.nan
    for result in with_gradients(getattr(mp, name), [x, *others], device)[0][:2]:
        assert np.isnan(result[1]).all() and np.isfinite(result[::2]).all()


def test_ignored_labels_and_those_outside_the_row(device):
    x, label = random((6, 9), "float32"), np.array([2, -100, 9, -1, 2**40, -100])
    x[5] = np.nan
    (loss, gradient), _ = with_gradients(mp.cross_entropy, [x, label], device)
    assert loss[0] > 0 and np.isnan(loss[2:5]).all() and np.isnan(gradient[2:5]).all()
    assert not loss[[1, 5]].any() and not gradient[[1, 5]].any()
    assert np.asarray(mp.cross_entropy(place(x, device), label.astype("u8"), 2))[0] == 0


def test_empty_and_0_d_inputs(device):
    for shape in (0, 5), (5, 0):
        x, weight = np.ones(shape), np.ones(shape[1])
        assert mp.softmax(place(x, device)).shape == shape
        (out, _, weight_grad), _ = with_gradients(mp.rms_norm, [x, weight], device)
        assert out.shape == shape and weight_grad.tolist() == [0] * shape[1]
    assert mp.cross_entropy(place(np.ones((0, 0)), device), np.ones(0, int)).shape == (0,)
    assert float(mp.softmax(place(np.array(3.0), device))) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mp.softmax(x, 2), IndexError, "softmax: axis=2 is out of range"),
        (lambda x: mp.rms_norm(x, x[:, 0]), ValueError, "rms_norm: cannot broadcast"),
        (lambda x: mp.cross_entropy(x, x[:, 0]), TypeError, "label has dtype float64"),
        (lambda x: mp.cross_entropy(x, [[0], [1]]), ValueError, "without its last axis"),
        (
            lambda x: mp.cross_entropy(x[:, :0], [0, 0]),
            ValueError,
            "rows along axis 1 .* are empty",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))


@pytest.mark.parametrize("name", ROW_OPS)
def test_second_order_under_torch(name, cuda_or_cpu):
    operands = [torch.tensor(a, device=cuda_or_cpu) for a in operands_of(name, (3, 9), "float64")]
    operands = [one.requires_grad_(one.is_floating_point()) for one in operands]
    assert torch.autograd.gradgradcheck(getattr(mp, name), operands)


@pytest.mark.parametrize("name", ROW_OPS)
def test_in_a_program_and_on_a_fallback(name, device, mock):
    def step(x, *others):
        out, pullback = mp.vjp(lambda x: getattr(mp, name)(x * 2, *others), x)
        return out, *pullback(out)

    operands = operands_of(name, (45, 768), "float32")
    placed = [place(one, device) for one in operands]
    for got, want in zip(mp.build(step, *placed)(*placed), step(*placed), strict=True):
        assert_same(got, want)
    with mp.fallback("allow"):
        assert_same(step(*[mp.to_tensor(one, "mock") for one in operands])[1], step(*operands)[1])
    assert pickle.loads(pickle.dumps(getattr(mp, name))) is getattr(mp, name)


@pytest.mark.parametrize("name", ROW_OPS)
def test_on_dask_arrays(name):
    da = pytest.importorskip("dask.array")
    operands = operands_of(name, (45, 768), "float64")
    (out, *gradients), seed = with_gradients(getattr(mp, name), operands, "cpu")
    lazy = [da.from_array(one, 20) for one in (*operands, seed)]
    results = mp.call(f"{name}_grad", *lazy)
    results = [getattr(mp, name)(*lazy[:-1]), *(results if len(operands) > 1 else [results])]
    assert results[0].numblocks[0] == 3
    for got, want in zip([r for r in results if r is not None], [out, *gradients], strict=True):
        np.testing.assert_allclose(got.compute(), want, 1e-12, 1e-12)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_under_torch_compile_with_dynamic_shapes(cuda_or_cpu):
    def loss(x, weight, label):
        hidden = mp.layer_norm(mp.rms_norm(x, weight), weight, weight)
        return mp.cross_entropy(mp.softmax(hidden, 0) + mp.log_softmax(hidden), label).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (45, 768), (7, 40):
        x, weight = operands_of("rms_norm", shape, "float32")
        floats = [torch.tensor(one, device=cuda_or_cpu, requires_grad=True) for one in (x, weight)]
        label = torch.ones(shape[0], dtype=torch.int64, device=cuda_or_cpu)
        got, want = (torch.autograd.grad(f(*floats, label), floats) for f in (compiled, loss))
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "cross_entropy"])
def test_check_op(name, device):
    assert {k.op for k in mp.testing.check_op(name, backend=device)} == {name, f"{name}_grad"}
