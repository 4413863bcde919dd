"""Other libraries' streams, allocators and graphs, on a real card.

Each test of ordering first queues a long delay, so that an op which does not wait reads old data.
"""

import gc
import weakref

import numpy as np
import pytest

import minphi as mp
from minphi.core.devices import get_backend
from tests.support import NUMBERS, assert_same, random

pytestmark = pytest.mark.gpu
SIZE = 1 << 16


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of torch cannot use the GPU")
    return torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def delay(handle):
    from minphi.bench.gpu_timing import _instruments

    gpu = get_backend("gpu")
    with gpu.use_stream(handle):
        _instruments(gpu)[0]([100_000_000])


def twice(test):
    """The first pass compiles and allocates, either of which may wait for the device."""
    for value in (1.0, 2.0):
        test(value)
        mp.synchronize()


class ByDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ByInterface:
    def __init__(self, array, **changes):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def test_torchs_side_stream_and_allocator(torch):
    x, side, pool = torch.zeros(SIZE, device="cuda"), torch.cuda.Stream(), get_backend("gpu").pool
    program = mp.build(lambda x: mp.sum(mp.add(x, 1.0)), x)

    def test(value):
        with torch.cuda.stream(side):
            delay(side.cuda_stream)
            x.fill_(value)
            before, ours = torch.cuda.memory_allocated(), pool.usage().in_use
            out = mp.add(x, 1.0)
            assert (torch.cuda.memory_allocated() - before, pool.usage().in_use) == (x.nbytes, ours)
            results = [mp.sum(out), program(x), mp.kthvalue(out, 7)[0] * SIZE]
            assert value == 1 or not side.query()  # nothing waited
            assert [result.item() for result in results] == [(value + 1) * SIZE] * 3

    torch.cuda.synchronize()
    twice(test)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_cupy_in_and_out(dtype, cupy):
    x, y = random((6, 8), dtype), random((8,), dtype, 1)
    a, b = (cupy.from_dlpack(mp.to_tensor(array, "gpu")) for array in (x, y))
    program = mp.build(mp.multiply, a, b)
    calls = [lambda x, y: mp.multiply(x[::-1, 1:], y[1:]), lambda x, y: mp.kthvalue(x.T, 2)[1]]
    calls += [lambda x, y: mp.sum(x), lambda x, y: mp.abs(x[:0]), lambda x, _: mp.add(y, x)]
    for call in calls:
        got = call(a, b)
        assert type(got) is cupy.ndarray
        np.testing.assert_allclose(
            *(np.asarray(mp.to_tensor(r), float) for r in (got, call(x, y))), 1e-2
        )
    product = program(a, b)
    assert type(product) is cupy.ndarray
    assert_same(mp.to_tensor(product), mp.multiply(x, y))
    assert mp.add_(a, b) is a
    assert_same(mp.to_tensor(a), mp.add(x, y))


@pytest.mark.parametrize("stream", ["side", "per thread"])
def test_cupys_stream_and_pool(stream, cupy):
    side = cupy.cuda.Stream(non_blocking=True) if stream == "side" else cupy.cuda.Stream.ptds
    x, pool = cupy.zeros(SIZE), cupy.get_default_memory_pool()

    def test(value):
        with side:
            delay(side.ptr)
            x.fill(value)
            before = pool.used_bytes()
            out = mp.add(x, 1.0)
            assert pool.used_bytes() - before == x.nbytes
            assert float(mp.sum(out)) == (value + 1) * SIZE

    mp.synchronize()
    twice(test)


@pytest.mark.parametrize("route", ["cupy", "dlpack", "interface", "to_tensor"])
@pytest.mark.parametrize("first", ["tensor", "torch"])
def test_a_slow_producer_on_a_side_stream(route, first, cupy, torch):
    side, x = cupy.cuda.Stream(non_blocking=True), cupy.zeros(SIZE)
    zero = torch.zeros(1, device="cuda") if first == "torch" else mp.to_tensor([0.0], "gpu")
    wrap = {"dlpack": ByDLPack, "interface": ByInterface, "to_tensor": mp.to_tensor}.get(route)
    ours = torch.cuda.Stream()

    def test(value):
        with side, torch.cuda.stream(ours):
            delay(side.ptr)
            x.fill(value)
            out = mp.add(zero, wrap(x) if wrap else x)
            assert type(out) is type(zero)
            assert float(mp.sum(out)) == value * SIZE

    mp.synchronize()
    twice(test)


@pytest.mark.parametrize("wrap", [lambda x: x, ByDLPack, ByInterface])
def test_a_producers_next_write_waits_for_our_read(wrap, cupy):
    side, x, zero = cupy.cuda.Stream(non_blocking=True), cupy.zeros(SIZE), mp.to_tensor(0.0, "gpu")

    def test(value):
        with side:
            x.fill(value)
            delay(0)
            out = mp.add(zero, wrap(x))
            x.fill(-1)
        assert float(mp.sum(out)) == value * SIZE

    mp.synchronize()
    twice(test)


def test_a_viewed_array_outlives_our_queued_work(torch):
    side = torch.cuda.Stream()

    def test(value):
        with torch.cuda.stream(side):
            x = torch.full((SIZE,), value, device="cuda")
            watched, view = weakref.ref(x.untyped_storage()), mp.to_tensor(x)
            delay(0)
            out = mp.sum(view)
            del x, view
            torch.full((SIZE,), -1.0, device="cuda")  # which would reuse the block
        assert float(out) == value * SIZE
        mp.synchronize()
        assert watched() is None

    twice(test)


@pytest.mark.parametrize("route", ["dlpack", "interface"])
def test_an_export_is_ready_and_outlives_its_consumers_work(route, cupy):
    side, zeros = cupy.cuda.Stream(non_blocking=True), mp.to_tensor(np.zeros(SIZE), "gpu")

    def test(value):
        delay(0)
        tensor = zeros + value
        with side:
            shared = (
                cupy.from_dlpack(tensor) if route == "dlpack" else cupy.asarray(ByInterface(tensor))
            )
            early = shared.sum()
            delay(side.ptr)
            late = shared.sum()
            del tensor, shared
            zeros - 1.0  # which would reuse the block
            assert float(early) == float(late) == value * SIZE

    twice(test)


def test_borrowed_memory_does_not_pile_up(cupy):
    pool = cupy.get_default_memory_pool()
    mp.synchronize()
    before = pool.used_bytes()
    for _ in range(40):
        mp.sum(ByInterface(cupy.ones(8 << 20)))
    assert pool.used_bytes() - before <= 6 * 64 << 20


def test_the_array_interfaces_flags(cupy):
    x = cupy.zeros(4)
    locked = ByInterface(x, data=(x.data.ptr, True))
    with pytest.raises(ValueError, match="add_: x is read-only"):
        mp.add_(locked, 1.0)
    assert mp.to_tensor(locked).__cuda_array_interface__["data"] == (x.data.ptr, True)
    with pytest.raises(TypeError, match="abs: x has a mask"):
        mp.abs(ByInterface(x, mask=x))
    with pytest.raises(TypeError, match="unaligned"):
        mp.abs(ByInterface(x, shape=(2,), strides=(12,)))
    assert mp.abs(ByInterface(x[:0])).shape == (0,)


def test_numba_device_arrays():
    from numba import cuda

    stream = cuda.stream()
    array = cuda.to_device(np.zeros((4, 6)), stream=stream)

    def test(value):
        source = cuda.to_device(np.full((4, 6), value))
        mp.synchronize()
        delay(int(stream))
        array.copy_to_device(source, stream=stream)
        out = mp.sum(array[:, ::2])
        delay(0)
        mp.add_(array, 1.0)
        host = array.copy_to_host(stream=stream)
        stream.synchronize()
        assert (type(out), float(out), host.min()) == (mp.Tensor, 12 * value, value + 1)

    twice(test)


def test_a_slow_jax_producer_and_consumer(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    identity = jax.numpy.eye(4096)
    slow = jax.jit(lambda x, m: jax.lax.fori_loop(0, 100, lambda _, x: x @ m, x))

    def test(value):
        x = slow(jax.numpy.full((4096, 4096), value), identity)
        delay(0)
        out = mp.add(x, 1.0)
        del x
        gc.collect()
        jax.numpy.full((4096, 4096), -1.0)  # which would reuse the block
        back = jax.numpy.from_dlpack(out)
        assert float(back.min()) == float(back.max()) == value + 1

    twice(test)


@pytest.mark.parametrize("warm", [True, False])
def test_a_training_step_in_torchs_graph(warm, torch):
    x = torch.randn(2, (1 << 18) + 4 * warm, device="cuda")
    w = torch.rand(2, 1, device="cuda", requires_grad=True)
    average, scale = torch.zeros(2, 1, device="cuda"), mp.to_tensor([2.0], "gpu", "float32")
    program = mp.build(lambda x: mp.sum(mp.abs(x)), x)

    def step():
        mixed = mp.multiply(mp.lerp(x, 1.0, w), scale)
        loss = mp.add(mp.sum(mixed), mp.sum(mp.kthvalue(mixed, 1000)[0]))
        (gradient,) = torch.autograd.grad(loss, w)
        mp.lerp_(average, gradient, 1.0)
        return loss.detach(), gradient, program(x)

    if warm:
        step()
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    captured = []
    for graph in graphs:
        with torch.cuda.graph(graph):
            captured.append(step())
    for graph, results in [*zip(graphs, captured, strict=True)][::-1] * 2:
        x.normal_()
        graph.replay()
        assert torch.equal(average, results[1])
        assert all(map(torch.equal, results, step()))


def test_a_fallback_returns_to_the_gpu_but_not_in_a_graph(torch):
    mp.register_kernel("abs", dtypes="int8")(lambda ctx, x, out: np.abs(x, out=out))
    x = torch.tensor([-3, 4], dtype=torch.int8, device="cuda")
    with mp.fallback("allow"):
        out = mp.abs(x)
        assert (out.device, out.tolist()) == (x.device, [3, 4])
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.add_(1)
            with pytest.raises(mp.KernelNotFoundError, match="graph capture"):
                mp.abs(x)


def test_a_users_gpu_kernel_runs_on_torchs_stream(torch, cupy):
    @mp.register_kernel("abs", backend="GPU", dtypes="int8")
    def absolute(ctx, x, out):
        assert int(ctx.stream) == side.cuda_stream
        cupy.abs(cupy.asarray(x), out=cupy.asarray(out))

    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert mp.abs(torch.tensor([[-3, 4]] * 2, dtype=torch.int8).cuda().T)[:, 0].tolist() == [
            3,
            4,
        ]


@pytest.mark.filterwarnings("ignore")
def test_compiled_into_cuda_graphs(torch):
    def f(x, w):
        return mp.sum(mp.lerp(x, 1.0, w)) + mp.kthvalue(x, 9)[0]

    compiled = torch.compile(f, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x, w = torch.randn(1 << 20, device="cuda"), torch.rand(1, device="cuda", requires_grad=True)
        got, want = ((out, *torch.autograd.grad(out, w)) for out in (compiled(x, w), f(x, w)))
        torch.testing.assert_close(got, want)


def test_dask_arrays_of_cupy_blocks(cupy):
    da = pytest.importorskip("dask.array")
    x = da.from_array(cupy.arange(12.0).reshape(3, 4), 2)
    gradient = mp.multiply_grad(x, np.ones(4), x)[1].compute()
    assert (type(gradient), gradient.tolist()) == (cupy.ndarray, [80, 107, 140, 179])
