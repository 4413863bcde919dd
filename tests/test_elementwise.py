import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import minphi as mp
from tests.references import ELEMENTWISE, SELECTION_OPS, TESTED_ELSEWHERE, check, make_inputs
from tests.support import (
    FLOATS,
    assert_same,
    channels_last,
    random,
    run,
    run_python,
    shifted,
    spaced,
)

KERNELS = [(k.op, k.dtype) for k in mp.list_kernels(backend="CPU") if k.op in ELEMENTWISE]

PATTERNS = {
    "none": [(70001,), (70001,)],
    "leading": [(50, 9, 136), (9, 136)],
    "leading, few columns": [(40000, 3), (3,)],
    "leading, tall": [(5000, 64), (1, 64)],
    "leading, wide and odd": [(37, 2051), (2051,)],
    "trailing": [(16, 3, 56, 56), (16, 1, 1, 1)],
    "trailing, short": [(3000, 4, 12), (3000, 4, 1)],
    "trailing, odd": [(9, 70, 7, 7), (9, 70, 1, 1)],
    "trailing, pairs": [(5001, 2), (5001, 1)],
    "trailing, short with a tail": [(1367, 3), (1367, 1)],
    "trailing, just past short": [(300, 65), (300, 1)],
    "trailing, long and odd": [(3, 100003), (3, 1)],
    "middle": [(5, 12, 70, 32), (5, 1, 1, 32)],
    "scalar": [(3, 211, 213), (1,)],
    "interleaved": [(30, 5, 41, 8), (5, 1, 8)],
    "interleaved, channels": [(600, 37, 3), (37, 1)],
    "interleaved, short rows far apart": [(103, 160, 28), (160, 1)],
    "both": [(8, 1, 1, 128), (1, 12, 40, 1)],
    "empty": [(5, 1), (0,)],
}


def test_every_op_has_a_reference():
    selection = {op + end for op in SELECTION_OPS for end in ("", "_grad")}
    assert set(mp.KernelFactory) == set(ELEMENTWISE) | TESTED_ELSEWHERE | selection


def test_the_gpu_has_every_kernel_that_the_cpu_has():
    cpu, gpu = ({(k.op, k.dtype) for k in mp.list_kernels(backend=b)} for b in ("CPU", "GPU"))
    assert cpu == gpu


@pytest.mark.parametrize(("op", "dtype"), KERNELS)
def test_every_kernel(op, dtype, device):
    check(op, device, make_inputs(op, dtype, [(7, 1176), (7, 1), (1176,)]), dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_sum_patterns_give_the_same_bits_at_any_alignment(pattern, dtype, device):
    inputs = make_inputs("multiply_grad", dtype, PATTERNS[pattern])
    aligned = check("multiply_grad", device, inputs, dtype)
    unaligned = run("multiply_grad", device, *map(shifted, inputs.values()))
    for got, want in zip(unaligned, aligned, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [1, 3, 7, 8, 9, 1023, 1024, 1025, 2049, 4103, 65537])
def test_tails(size, dtype, device):
    inputs = make_inputs("lerp", dtype, [(size,)] * 3)
    check("lerp", device, inputs, dtype)
    check("lerp", device, inputs | {"y": shifted(inputs["y"], 3)}, dtype)


@pytest.mark.parametrize("op", ["lerp", "lerp_grad", "multiply_grad"])
@pytest.mark.parametrize("dtype", FLOATS)
@settings(max_examples=12)
@given(data=st.data())
def test_any_shapes_and_strides(op, dtype, device, data):
    shapes = data.draw(
        mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_dims=5, max_side=5)
    )
    # One axis grows, so that the call spans several packs, blocks and tasks.
    axis, factor = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 8, 67, 512]))
    grown = [
        tuple(n * factor if len(s) - i == axis and n > 1 else n for i, n in enumerate(s))
        for s in shapes.input_shapes
    ]
    inputs = make_inputs(op, dtype, grown)
    for name, array in inputs.items():
        views = [np.asarray, shifted, spaced, np.asfortranarray if array.ndim else np.asarray]
        inputs[name] = data.draw(st.sampled_from(views))(array)
    check(op, device, inputs, dtype)


def test_inputs_that_are_already_broadcast(device):
    inputs = make_inputs("multiply_grad", "float32", [(6, 40), (6, 1)])
    inputs["x"] = np.broadcast_to(inputs["x"][0], (6, 40))
    inputs["out_grad"] = np.broadcast_to(np.array(2, np.float32), (6, 40))
    check("multiply_grad", device, inputs, "float32")


def test_rank_64(device):
    x, y = random((2, 1) * 4 + (1,) * 56, "float32"), random((1, 3) * 4 + (1,) * 56, "float32")
    assert_same(run("add", device, x, y)[0], x + y)


def test_channels_last_stays_channels_last(device):
    x, bias = channels_last(random((2, 8, 5, 3), "float32")), random((8, 1, 1), "float32")
    out = mp.add(mp.to_tensor(x, device), bias)
    assert out.layout == "NHWC"
    assert_same(out, x + bias)
    inputs = {"x": x, "y": bias, "out_grad": x}
    assert check("multiply_grad", device, inputs, "float32")[0].strides == x.strides


@pytest.mark.parametrize("wanted", [(True, False), (False, True), (False, False)])
def test_unwanted_gradients_are_none(wanted, device):
    inputs = make_inputs("multiply_grad", "float32", [(4, 64), (4, 1)]).values()
    both, some = (
        run("multiply_grad", device, *inputs),
        run("multiply_grad", device, *inputs, wanted=wanted),
    )
    for keep, got, want in zip(wanted, some, both, strict=True):
        assert_same(got, want) if keep else np.testing.assert_equal(got, None)


def test_a_number_is_not_rounded_to_half(device):
    x = np.arange(1, 2000).astype(np.float16)
    want = (x.astype(np.float32) * np.float32(0.1003)).astype(np.float16)
    assert_same(run("multiply", device, x, 0.1003)[0], want)
    assert_same(mp.multiply(mp.to_tensor(x, device), np.float32(0.1003)), want)


def test_lerp_between_ends_whose_gap_overflows(device):
    x, weight = np.full(3, -3e38, np.float32), np.array([0.25, 0.5, 0.75], np.float32)
    np.testing.assert_allclose(run("lerp", device, x, -x, weight)[0], [-1.5e38, 0, 1.5e38], 1e-6)


def test_each_gradient_has_its_inputs_dtype(device):
    x, y = random((3, 16), "float16"), random((16,), "float32")
    x_grad, y_grad = run("multiply_grad", device, x, y, np.ones((3, 16), np.float32))
    assert_same(x_grad, np.broadcast_to(y, x.shape).astype(np.float16))
    np.testing.assert_allclose(y_grad, x.astype(np.float32).sum(0), atol=1e-6, strict=True)


def test_the_thread_count_changes_no_bits():
    code = """
        import hashlib, numpy as np, minphi as mp
        x = np.random.default_rng(0).standard_normal((3000, 700), np.float32)
        print([hashlib.md5(mp.sum(x, axis).tobytes()).hexdigest() for axis in (None, 0, 1)])
    """
    assert run_python(code, MINPHI_NUM_THREADS="1") == run_python(code, MINPHI_NUM_THREADS="5")


LAYOUTS = {
    "dense": lambda array: array,
    "sliced": lambda array: np.pad(array, [(0, 0)] * (array.ndim - 1) + [(1, 0)])[..., 1:],
    "spaced": spaced,
    "transposed": np.asfortranarray,
    "channels last": channels_last,
}


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("op", ["multiply", "multiply_grad"])
@settings(max_examples=60)
@given(data=st.data())
def test_short_and_strided_rows(op, dtype, device, data):
    full = [data.draw(st.sampled_from([2, 3, 5, 13, 40, 131, 300])) for _ in range(4)]
    while np.prod(full) > 300_000:
        full[np.argmax(full)] //= 3
    part = [data.draw(st.sampled_from([1, size])) for size in full]
    inputs = make_inputs(op, dtype, [tuple(full), tuple(part)])
    views = {n: LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](a) for n, a in inputs.items()}
    check(op, device, views, dtype)


@pytest.mark.parametrize("shape", [(700, 1024), (901, 403), (5, 333, 517)])
def test_large_transposed_operands(shape, device):
    x, y = np.asfortranarray(random(shape, "float32")), random(shape, "float32", 1)
    assert_same(run("lerp", device, x, y[..., ::-1], 1.0)[0], y[..., ::-1])
    assert_same(run("multiply", device, x, y[0])[0], x * y[0])
    for target, other in ((x, y), (y, x)):
        expected = target + other
        assert_same(run("add_", device, target, other)[0], expected)
