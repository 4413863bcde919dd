"""The kernels' planners, which need no GPU."""

import inspect
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import minphi as mp
from minphi.core.backend import DeviceModel
from minphi.core.dtypes import DTYPES, INT64
from minphi.core.kernel import Signature
from minphi.core.meta import dense_meta
from minphi.dispatch import prepare
from minphi.kernels import formulas
from minphi.kernels.cpu.map.gathering import runs_without_simd
from minphi.kernels.cpu.select import schedule as cpu_kthvalue
from minphi.kernels.cuda.map.tiling import THREADS, plan_tiling
from minphi.kernels.cuda.map.variants import Access, in_packs, plan_variant
from minphi.kernels.cuda.select import schedule as gpu_select
from minphi.kernels.functions import UserFormulaKernel
from minphi.kernels.plan.networks import comparators
from minphi.kernels.plan.rows import plan_rows
from minphi.kernels.plan.spaces import Dim, count, divisor_words
from minphi.kernels.select.jobs import KTH, Job, Variant

MULTIPROCESSORS = 132
sizes = st.builds(lambda base, power: base << power, st.integers(1, 9), st.integers(0, 18))


def planned(kernel, inputs, outputs, attributes=(), backend="GPU"):
    dtype = next(filter(None, outputs)).dtype
    signature = Signature(None, dtype, inputs, dict(attributes), tuple(outputs))
    return kernel.loops(kernel.form(signature), signature, backend)


def formula_kernel(function):
    return UserFormulaKernel("f", function, list(inspect.signature(function).parameters))


def loops_of(op, dtype, inputs, outputs):
    def meta(shape):
        return None if shape is None else dense_meta(shape, DTYPES[dtype], "gpu")

    inputs = {name: meta(shape) for name, shape in inputs.items()}
    return planned(getattr(formulas, op), inputs, list(map(meta, outputs)), {"approximate": False})


def gradient_loops(x, y, dtype="float32", wanted=(True, True)):
    inputs = {"x": x, "y": y, "out_grad": np.broadcast_shapes(x, y)}
    outputs = [shape if keep else None for shape, keep in zip((x, y), wanted, strict=True)]
    return loops_of("multiply_grad", dtype, inputs, outputs)


def rows_of(shape, axis=-1, dtype="float32"):
    rest = tuple(np.delete(shape, axis).tolist())
    metas = [(shape, DTYPES[dtype]), (rest, DTYPES[dtype]), (rest, INT64)]
    return plan_rows(axis, *(dense_meta(*meta, "gpu") for meta in metas))


def gpu_method(shape, k, monkeypatch, axis=-1, dtype="float32"):
    monkeypatch.setattr(prepare, "device_model", lambda _: DeviceModel("a card", MULTIPROCESSORS))
    explained = mp.explain("kthvalue", mp.TensorSpec(shape, dtype, "gpu"), k, axis)
    return explained.kernel.name


def test_dimensions_merge_and_one_loop_writes_both_gradients():
    (loop,) = gradient_loops((16, 3, 224, 224), (16, 1, 1, 1))
    assert ([dim.size for dim in loop.kept], [dim.size for dim in loop.swept]) == ([16], [150528])
    assert not loop.inner_is_kept


def test_only_wanted_sums_get_a_loop():
    assert len(gradient_loops((4, 1), (1, 8))) == 2
    (loop,) = gradient_loops((4, 8), (8,), wanted=(True, False))
    assert not loop.body.sums


@pytest.mark.parametrize(
    ("x", "y", "dtype", "width"),
    [
        ((1001,), (1,), "float32", 4),
        ((9, 128), (128,), "float16", 8),
        ((9, 76), (9, 1), "float16", 4),
        ((9, 99), (9, 1), "float32", 1),
        ((9, 999), (9, 1), "float32", 4),
        ((9, 49), (9, 1), "float32", 4),
    ],
)
def test_packs_are_as_wide_as_the_rows_allow(x, y, dtype, width):
    variant = plan_variant(*gradient_loops(x, y, dtype))
    assert (variant.width, variant.access[0]) == (
        width,
        Access.VECTOR if width > 1 else Access.SAME,
    )


def _sigmoid(x):
    return 1.0 / (1.0 + math.pow(math.e, -x))


def _through(helper):
    return lambda x: helper(x)


def strided_loop(formula, length=64):
    out = dense_meta((length,), DTYPES["float32"], "gpu")
    (loop,) = planned(formula_kernel(formula), {"x": out._replace(strides=(2,))}, [out])
    return loop


@pytest.mark.parametrize("formula", [_sigmoid, _through(_sigmoid), _through(_through(_sigmoid))])
def test_a_formulas_cost_is_seen_through_helpers(formula):
    costly, cheap = strided_loop(formula), strided_loop(_through(abs))
    assert (runs_without_simd(costly), runs_without_simd(cheap)) == (False, True)
    assert plan_variant(costly).unroll == 1 < plan_variant(cheap).unroll


def test_an_opaque_formulas_cost_is_seen_under_any_name():
    helper = math.exp

    def opaque(x):
        while x > 1:
            x -= 1
        return helper(x)

    assert "exp" in strided_loop(opaque).body.calls


def test_indices_widen_for_huge_tensors():
    assert [plan_variant(*gradient_loops((n, 4), (4,))).index_bits for n in (99, 1 << 29)] == [
        32,
        64,
    ]


@given(sizes, sizes, sizes, st.sampled_from(["010", "101", "100", "001", "000"]))
def test_a_tiling_covers_its_outputs_with_bounded_scratch(a, b, c, pattern):
    y = tuple(n if kept == "1" else 1 for n, kept in zip((a, b, c), pattern, strict=True))
    (loop,) = gradient_loops((a, b, c), y)
    variant = plan_variant(loop)
    blocks, splits, lanes = plan_tiling(in_packs(loop, variant), variant, MULTIPROCESSORS)
    per_block = THREADS // lanes * (variant.width if variant.by_columns else 1)
    if variant.short_rows:
        per_block = lanes
        assert 0 < lanes * count(loop.swept) <= THREADS * variant.unroll * variant.width
    assert blocks * per_block >= count(loop.kept)
    assert splits == 1 or (
        splits * count(loop.kept) * 4 <= max(1 << 19, a * b * c * 4 // 64) and splits < 1 << 16
    )


@given(st.sampled_from([32, 64]), st.data())
def test_division_by_multiplication(bits, data):
    size, n = (data.draw(st.integers(1, (1 << bits - 1) - 1)) for _ in range(2))
    _, multiplier, shift = divisor_words((Dim(size, ()),), bits)
    assert (n * multiplier >> bits) + n >> shift == n // size


@pytest.mark.parametrize(
    ("shape", "k", "method"),
    [
        ((3, 64), 2, "network"),
        ((3, 65), 9, "block"),
        ((265, 512), 8, "extreme"),
        ((265, 513), 8, "block"),
        ((265, 9999), 1, "extreme"),
        ((265, 9999), 9999, "extreme"),
        ((66, 131072), 9, "block"),
        ((66, 131073), 9, "shared"),
        ((132, 1 << 24), 9, "block"),
        ((200, 1 << 31), 1, "shared"),
    ],
)
def test_the_gpu_method(shape, k, method, monkeypatch):
    assert gpu_method(shape, k, monkeypatch) == method


@given(
    sizes, sizes, st.sampled_from([0, 1]), st.sampled_from(["float16", "int64"]), st.integers(1, 64)
)
def test_selection_scratch_is_at_most_the_input_and_a_megabyte(a, b, axis, dtype, threads):
    rows, itemsize = rows_of((a, b), axis, dtype), DTYPES[dtype].itemsize
    allowed = math.prod((a, b)) * itemsize + (1 << 20)
    with pytest.MonkeyPatch.context() as patch:
        method = gpu_method((a, b), 1, patch, axis, dtype)
    job = Job(Variant(KTH, DTYPES[dtype]), rows)
    if method == "shared":
        layout = gpu_select.plan_layout(job, gpu_select.plan_shared(job, MULTIPROCESSORS)[0])
        assert layout.record_bytes * rows.total <= allowed
    if rows.length >= cpu_kthvalue.SHARED_ROW_LENGTH and rows.total < 2 * threads:
        assert cpu_kthvalue.plan_pieces(job).scratch_bytes <= allowed + math.prod((a, b)) // 256
    else:
        layout = cpu_kthvalue.plan_rows(job, threads)
        assert 0 < layout.tasks * layout.scratch_bytes <= allowed
        assert (layout.tile > 0) == (rows.step != 1)


@pytest.mark.parametrize("length", range(1, 13))
def test_the_networks_sort(length):
    rows = (np.arange(1 << length) >> np.arange(length)[:, None] & 1).tolist()  # all of 0s and 1s
    for i, j in comparators(length):
        rows[i], rows[j] = np.minimum(rows[i], rows[j]), np.maximum(rows[i], rows[j])
    assert (np.diff(rows, axis=0) >= 0).all()
