"""Programs as CUDA graphs."""

import numpy as np
import pytest

import minphi as mp
from minphi.core.devices import get_backend
from tests.support import assert_same, place, random, shifted

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*Grid size")]


def on_gpu(array):
    return mp.to_tensor(array, "gpu")


@pytest.fixture
def calls(monkeypatch):
    """The launches that reach the default stream."""
    from minphi.backends.cuda.graph import Graph

    seen, stream = [], get_backend("gpu").thread.stream
    for owner, label in ((stream, "kernel"), (Graph, "graph")):
        launch = owner.launch
        monkeypatch.setattr(
            owner, "launch", lambda *a, launch=launch, label=label: seen.append(label) or launch(*a)
        )
    return seen


@pytest.mark.parametrize("shape", [(600, 64), (16, 10_000), (2, 1 << 18)])
def test_one_graph_follows_fresh_and_misaligned_arguments(shape, calls):
    f = mp.value_and_grad(lambda x, y: mp.sum(mp.kthvalue(x, 50)[0]) * mp.sum(x * y), (0, 1))
    program = mp.build(
        f, mp.TensorSpec(shape, "float32", "gpu"), mp.TensorSpec(1, "float32", "gpu")
    )
    inputs = [
        (place(shifted(random(shape, "float32", n), n % 3), "gpu"), on_gpu(np.full(1, n, "f4")))
        for n in range(12)
    ]
    calls.clear()
    results = [program(*arguments) for arguments in inputs]  # all in flight together
    assert calls == ["graph"] * len(inputs)
    for arguments, (value, gradients) in zip(inputs, results, strict=True):
        want, wanted = f(*arguments)
        for got, expected in zip((value, *gradients), (want, *wanted), strict=True):
            assert_same(got, expected)


@pytest.mark.parametrize("form", ["fallback", "uncapturable", "capturable"])
def test_only_the_step_that_needs_it_leaves_the_graph(form, calls):
    from tests.test_gpu_kernels import register_abs

    if form == "fallback":
        mp.register_kernel("abs", dtypes="int16")(lambda ctx, x, out: np.abs(x, out=out))
    else:
        register_abs("int16", capturable=form == "capturable")

    def f(x, y):
        return mp.cast(abs(mp.cast(x * 2, "int16")), "int32") + x, abs(y)

    with mp.fallback("allow"):
        inputs = [(random((300,), "int32", n), random((70,), "int16", n)) for n in range(4)]
        tensors = [tuple(map(on_gpu, pair)) for pair in inputs]
        program = mp.build(f, *tensors[0])
        calls.clear()
        results = [program(*pair) for pair in tensors]
    assert calls == ["graph"] * (4 if form == "capturable" else 8)
    for (x, y), (first, second) in zip(inputs, results, strict=True):
        assert_same(first, np.abs(x * 2) + x)
        assert_same(second, np.abs(y))


def test_a_lone_fused_kernel_takes_no_graph(calls):
    arrays = [shifted(random((1001,), "int32", n), n) for n in range(3)]
    inputs = [place(x, "gpu") for x in arrays]
    program = mp.build(lambda x: x * x + x, inputs[0])
    calls.clear()
    results = list(map(program, inputs))
    assert calls == ["kernel"] * 3 and "graph" not in repr(program)
    for x, result in zip(arrays, results, strict=True):
        assert_same(result, x * x + x)


def test_a_lone_kernel_with_scratch_keeps_its_graph(calls):
    x = on_gpu(random((2, 1 << 18), "float32"))
    result = mp.build(mp.softmax, x)(x)
    assert calls == ["graph"]
    assert_same(result, mp.softmax(x))


def test_a_kernel_that_is_not_as_capturable_as_it_claims():
    from minphi.backends.cuda.driver import cu

    @mp.register_kernel("abs", "GPU", dtypes="int8", capturable=True)
    def waiting(ctx, x, out):
        cu.cuStreamSynchronize(int(ctx.stream))

    x = on_gpu(np.ones(2, np.int8))
    with pytest.raises(mp.DeviceError, match=r"abs: .*without capturable=True"):
        mp.build(mp.abs, x)(x)
    assert mp.cast(x, "int32").numpy().tolist() == [1, 1]


def test_on_another_stream_under_a_profile_and_inside_a_capture(pytestconfig):
    from minphi.backends.cuda.driver import cu

    if pytestconfig.getoption("--exact-allocations"):
        pytest.skip("a capture takes its results from the pool")
    gpu, array = get_backend("gpu"), random((64, 4096), "int64")
    x, call = on_gpu(array), gpu.context.call
    program = mp.build(lambda x: mp.sum(x * 3), x)
    with mp.profile() as p:
        assert int(program(x)) == 3 * array.sum()
    assert [event.op for event in p.events] == ["multiply", "sum"]
    stream = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    with gpu.use_stream(stream):
        assert int(program(x)) == 3 * array.sum()
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode(0))
        total = program(x)
        graph = call(cu.cuGraphInstantiate, call(cu.cuStreamEndCapture, stream), 0)
        mp.multiply_(x, 2)
        call(cu.cuGraphLaunch, graph, stream)
        assert int(total) == 6 * array.sum()


def test_a_dropped_program_returns_its_memory():
    import gc

    pool, x = get_backend("gpu").pool, on_gpu(random((2, 1 << 18), "float32"))
    mp.sum(x)
    gc.collect()
    before = pool.usage().in_use
    mp.build(lambda x: mp.kthvalue(x * 2, 9)[0], x)(x)
    gc.collect()
    assert pool.usage().in_use == before


def test_threads_on_their_own_default_streams_share_a_program():
    from concurrent.futures import ThreadPoolExecutor

    gpu, inputs = get_backend("gpu"), [on_gpu(np.full(1 << 22, n, "i8")) for n in range(4)]
    program = mp.build(lambda x: mp.sum(x * 3 + x), inputs[0])
    gpu.synchronize()

    def totals(x):
        with gpu.use_stream(2):
            return {int(total) for total in [program(x) for _ in range(50)]}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(totals, inputs)) == [{n << 24} for n in range(4)]


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_another_librarys_arrays_as_arguments_results_and_captures(name):
    library = pytest.importorskip(name)

    def full(value):
        where = {"device": "cuda"} if name == "torch" else {}
        return library.full((10_000,), value, dtype=library.float32, **where)

    program = mp.build(lambda x, y: (mp.add_(x, y), mp.multiply(x, y)), full(0), full(0))
    pairs = [(full(1), full(n)) for n in range(4)]
    for n, (same, product) in enumerate([program(*pair) for pair in pairs]):
        assert same is pairs[n][0] and type(product) is type(same)
        assert set(product.tolist()) == {(1 + n) * n}

    def changes_its_mask(x):
        result = mp.multiply(x, mask := full(0))
        mask[7] = 1
        return result

    with pytest.raises(TypeError, match="its library changed"):
        mp.build(changes_its_mask, full(0))
