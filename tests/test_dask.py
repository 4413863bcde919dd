"""Dask arrays: lazy, and equal to the eager result whatever the chunks."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minphi as mp
from tests.support import AXPY, assert_same, random, run_python

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def refuse(*_, **__):
    raise AssertionError("something was computed")


def compare(f, *arrays, chunks=2):
    lazy = [
        da.from_array(a, chunks[i] if type(chunks) is list else chunks)
        for i, a in enumerate(arrays)
    ]
    with dask.config.set(scheduler=refuse):
        got = f(*lazy)
    want = f(*arrays)
    for result, expected in zip(
        *((r if isinstance(r, tuple) else (r,)) for r in (got, want)), strict=True
    ):
        if expected is None:
            assert result is None
            continue
        assert (type(result), result.shape, result.dtype) == (
            da.Array,
            expected.shape,
            expected.dtype,
        )
        assert_same(result.compute(scheduler="sync"), expected)
        for index in np.ndindex(result.numblocks) if hasattr(result, "blocks") else ():
            block = result.blocks[index] if result.ndim else result
            assert block.compute(scheduler="sync").shape == block.shape


def whole_numbers(shape, dtype="float32", seed=0):
    """Their sums are exact in any order."""
    return np.asarray(np.round(random(shape, "float64", seed) * 3)).astype(dtype)


@st.composite
def broadcast_shapes(draw):
    full = draw(st.lists(st.integers(0, 4), max_size=3))
    shapes = [
        tuple(draw(st.sampled_from([n, n, 1])) for n in full[draw(st.integers(0, len(full))) :])
        for _ in "xy"
    ]
    return *shapes, np.broadcast_shapes(*shapes)


@settings(max_examples=60)
@given(broadcast_shapes(), st.lists(st.integers(1, 4), min_size=3, max_size=3))
def test_elementwise_ops_and_gradients(shapes, chunks):
    x, y, g = (whole_numbers(shape, seed=seed) for seed, shape in enumerate(shapes))
    compare(lambda x, y: mp.lerp(x, y, 0.5), x, y, chunks=chunks)
    compare(mp.multiply_grad, x, y, g, chunks=chunks)
    compare(
        lambda x, y, g: mp.lerp_grad(x, y, 0.5, g, g, wanted=(False, True)), x, y, g, chunks=chunks
    )


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("axis", [0, -1, 1])
def test_kthvalue_and_sum(axis, keepdim):
    x = whole_numbers((5, 4, 3))
    values, indices = mp.kthvalue(x, 2, axis, keepdim)
    compare(lambda x: mp.kthvalue(x, 2, axis, keepdim), x)
    compare(lambda *a: mp.kthvalue_grad(*a, 2, axis, keepdim), x, indices, values, chunks=[2, 1, 3])
    compare(lambda *a: mp.sum_grad(*a, axis, keepdim), x, values, chunks=[2, 3])
    for axes in (axis, None, (0, 2)):
        compare(lambda x, axes=axes: mp.sum(mp.cast(x, "int32"), axes, keepdim), x)


def test_vectors_and_scalars():
    compare(lambda x: mp.kthvalue(x, 3), whole_numbers((7,)))
    compare(lambda x: (*mp.kthvalue(x, 1), mp.sum(x), mp.abs(x)), whole_numbers(()))
    compare(lambda x: mp.cast_grad(x, mp.cast(x, "float16")), whole_numbers((3, 3)))


def test_half_sums_across_blocks_round_once():
    x = np.array([[2048], [1], [-2048], [0], [6e4], [6e4], [-6e4], [-6e4]], np.float16)
    compare(mp.sum, x)
    compare(lambda x: mp.multiply_grad(x, np.ones(1, np.float16), np.ones_like(x)), x)


def test_kthvalue_keeps_blocks_within_the_chunk_size():
    with dask.config.set({"array.chunk-size": "80kB"}):
        values, _ = mp.kthvalue(da.ones((100, 1000), chunks=(100, 50)), 5)
    assert max(values.chunks[0]) <= 10


def test_inputs_that_a_gradient_does_not_read_are_not_computed():
    x = da.ones(4, chunks=2).map_blocks(refuse, meta=np.empty(0))
    assert mp.add_grad(x, x, da.ones(4))[0].compute().tolist() == [1] * 4


def test_numpy_yields_and_programs_stay_lazy():
    lazy = da.ones(4, chunks=2)
    assert type(mp.add(np.ones(4), lazy)) is type(mp.add(lazy, mp.to_tensor(1.0))) is da.Array
    assert mp.add(mp.to_tensor(1.0), lazy).numpy().tolist() == [2] * 4
    assert mp.add_(np.ones(4), lazy).tolist() == [2] * 4
    with dask.config.set(scheduler=refuse):
        assert mp.explain("abs", lazy).kernel
        total = mp.build(lambda x: mp.sum(mp.multiply(x, 3.0)), lazy)(lazy)
    assert total.compute() == 12


def test_errors_come_before_any_computing():
    x = da.ones(4, chunks=2)
    with pytest.raises(ValueError, match="k=5 is out of range"):
        mp.kthvalue(x, 5)
    with pytest.raises(ValueError, match=r"abs: x has the unknown shape.*compute_chunk_sizes"):
        mp.abs(x[x > 0])
    with pytest.raises(TypeError, match="add_: x is a Dask array"):
        mp.add_(x, 1.0)
    with pytest.raises(TypeError, match="backward ops"):
        mp.grad(mp.sum)(x)


def test_an_op_of_unknown_structure_gets_whole_arrays(load):
    @mp.register_infer_meta("Outer")
    def outer_rule(ctx, x):
        return x.shape * 2, x.dtype

    ops = load("""
        - {op: running, args: (Tensor x), output: Tensor(out), infer_meta: {func: UnchangedInferMeta}, kernel: {func: running}}
        - {op: outer, args: (Tensor x), output: Tensor(out), infer_meta: {func: Outer}, kernel: {func: outer}}
    """)  # noqa: E501
    mp.register_kernel("running", dtypes="float32")(lambda ctx, x, out: np.cumsum(x, out=out))
    mp.register_kernel("outer", dtypes="float32")(lambda ctx, x, out: np.outer(x, x, out))
    compare(lambda x: (ops.running(x), ops.outer(x)), whole_numbers((5,)))


def test_users_ops_reach_a_cluster_of_fresh_processes(load):
    distributed = pytest.importorskip("distributed")
    ops = load(AXPY)

    @mp.register_kernel("axpy", dtypes="float32")
    def axpy(ctx, x, y, alpha, out):
        out[...] = alpha * x + y

    @mp.register_kernel("abs", dtypes="int8")
    def absolute(ctx, x, out):
        np.abs(x, out=out)

    def define(scale):
        @mp.elementwise
        def bump(x, y):
            return math.floor(x) * scale + y

        return bump, bump.gradient(lambda x, y, out_grad: (0.0, out_grad))

    x, y = whole_numbers((6, 4)), whole_numbers((4,), seed=1)
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        for scale in (2.0, 3.0):  # the workers follow a redefinition
            bump, bump_grad = define(scale)

            def f(x, y, bump=bump, bump_grad=bump_grad):
                mixed = ops.axpy(bump(x, y), y, alpha=2.0)
                small = mp.abs(mp.cast(mixed, "int8"))
                return small, bump_grad(x, y, mixed)[1], *mp.kthvalue(mixed, 2, 0)

            results = dask.compute(*f(da.from_array(x, 2), da.from_array(y, 3)))
            for got, want in zip(results, f(x, y), strict=True):
                assert_same(got, want)
            assert_same(client.submit(bump, x, y).result(), bump(x, y))
        assert_same(client.submit(lambda: ops.axpy(x, y)).result(), x + y)


def test_empty_chunks():
    x = da.arange(6.0, chunks=2)
    last = x[x > 4].compute_chunk_sizes()
    assert mp.add(last, x).compute().tolist() == [5, 6, 7, 8, 9, 10]
    assert mp.sum(x[x > 2].compute_chunk_sizes()).compute() == 12


def test_a_graph_never_runs_a_later_definition():
    results = []
    for factor in (2.0, 3.0):

        @mp.elementwise
        def scale(x):
            return factor * x  # noqa: B023

        results.append(scale(da.ones(2)))
    with pytest.raises(RuntimeError, match="scale: the op was redefined"):
        results[0].compute()


def test_with_query_planning():
    script = """
    import dask.array as da, numpy as np, minphi as mp
    from tests.test_dask import compare, whole_numbers
    x, y = whole_numbers((5, 4)), whole_numbers((4,), seed=1)
    compare(lambda x, y: mp.lerp(x, y, 0.5), x, y, chunks=[2, 3])
    compare(mp.multiply_grad, x, y, x, chunks=[2, 3, 1])
    compare(lambda x: (*mp.kthvalue(mp.abs(x), 2, 0), mp.sum(x), mp.sum(mp.add(x, y), 1)), x)
    compare(lambda x: mp.sum(mp.cast(x, "float16")), x)
    # Dask rewrites the expressions on both sides of ours.
    a, b = da.from_array(x, 2).rechunk((4, 1)) + 1, da.from_array(x, 3)
    assert np.array_equal((mp.multiply(a, b)[1:] + 1).compute(), ((x + 1) * x)[1:] + 1)
    """
    run_python(script, DASK_ARRAY__QUERY_PLANNING="True")
