"""What only a real card can show. Run with `pytest -m gpu`."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minphi as mp
from minphi.core.devices import get_backend
from minphi.kernels.cuda.map import variants
from tests.references import check, make_inputs
from tests.support import assert_same, random

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return get_backend("gpu")


@pytest.fixture
def cu():
    from minphi.backends.cuda.driver import cu

    return cu


def on_gpu(array):
    return mp.to_tensor(array, "gpu")


def needs_free_memory(gpu, cu, gigabytes):
    mp.release_memory()
    if gpu.context.call(cu.cuMemGetInfo) < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def test_the_gpu_rounds_as_the_cpu_does():
    x, y, weight = (random((100, 77), "float32", seed) for seed in range(3))
    assert_same(mp.lerp(on_gpu(x), y, weight), mp.lerp(x, y, weight))
    assert_same(mp.divide(on_gpu(x), y), x / y)


def test_overlapped_launches_still_run_in_order():
    x, one = on_gpu(np.zeros((8, 1 << 17), np.int64)), on_gpu(np.ones(1, np.int64))
    totals = []
    for _ in range(200):
        x = mp.add_(x + one, one)
        totals.append(mp.sum(x))
    assert [int(total) for total in totals] == [2 * n << 20 for n in range(1, 201)]


def test_threads_share_a_stream():
    x = random((4, 1 << 18), "int64")
    tensor = on_gpu(x)
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: (mp.sum(tensor + n), mp.kthvalue(tensor, n + 1)[0]), range(64))
    for n, (total, values) in enumerate(results):
        assert int(total) == (x + n).sum()
        assert_same(values, np.partition(x, n)[:, n])


@pytest.mark.parametrize("shapes", [[(9, 5, 64), (5, 1)], [(300, 3, 8), (3, 8)], [(7, 1), (1, 9)]])
def test_64_bit_indexing(shapes, monkeypatch):
    monkeypatch.setattr(variants, "NARROW_LIMIT", 0)
    mp.KernelFactory.invalidate()
    for op in ("multiply", "multiply_grad"):
        check(op, "gpu", make_inputs(op, "float32", shapes), "float32")
    mp.KernelFactory.invalidate()


def test_more_than_2_to_the_31_elements(gpu, cu):
    needs_free_memory(gpu, cu, 40)
    rows, columns = (1 << 15) + 1, 1 << 16
    starts = on_gpu((np.arange(rows) * columns - (1 << 31)).astype(np.int32)[:, None])
    x = starts + on_gpu(np.arange(columns, dtype=np.int32)[::-1])
    size = rows * columns
    assert int(mp.sum(x)) == size * (size - 1) // 2 - (size << 31)
    assert_same(mp.kthvalue(x, 3)[0], starts.numpy()[:, 0] + 2)

    flat = mp.Tensor(x._meta._replace(shape=(size,), strides=(1,)), x._buffer)
    value, index = mp.kthvalue(flat, size - 5)
    assert (int(value), int(index)) == (size - 6 - (1 << 31), size - columns + 5)
    x_grad = mp.kthvalue_grad(flat, index, np.int32(-7), size - 5)
    assert [int(t) for t in mp.kthvalue(x_grad, 1)] == [-7, int(index)]
    assert [int(t) for t in mp.kthvalue(x_grad, size - 1)] == [0, size - 2]


def test_gradients_past_2_to_the_31_elements(gpu, cu):
    needs_free_memory(gpu, cu, 40)
    rows, columns = (1 << 15) + 1, 1 << 16
    down = (np.arange(rows) % 7).astype(np.float16)[:, None]
    across = (np.arange(columns) % 5).astype(np.float16)
    x = mp.lerp(on_gpu(2 * down), on_gpu(2 * across), 0.5)  # down + across
    by_row = down[:, 0].astype(int) * columns + across.sum(dtype=int)
    by_column = across.astype(int) * rows + down.sum(dtype=int)

    def totals(tensor, axis):
        return mp.sum(mp.cast(tensor, "float32"), axis).numpy()

    assert_same(totals(x, 1), by_row.astype(np.float32))
    for shape, expected in (((rows, 1), by_row), ((columns,), by_column)):
        x_grad, y_grad = mp.lerp_grad(x, on_gpu(np.ones(shape, np.float32)), 0.5, x, x)
        assert_same(y_grad.numpy().ravel(), (expected / 2).astype(np.float32))
        assert_same(totals(x_grad, 1), (by_row / 2).astype(np.float32))
    short_rows = mp.Tensor(x._meta._replace(shape=(rows << 12, 16), strides=(16, 1)), x._buffer)
    tail = mp.sum(short_rows, 1).numpy()[-4096:]
    assert_same(tail, (down[-1] + across).reshape(-1, 16).sum(1))


def test_two_streams_reduce_at_once(gpu, cu):
    arrays = [random((2, 1 << 20), "int64", seed) for seed in range(2)]
    tensors, flags = list(map(on_gpu, arrays)), cu.CUstream_flags.CU_STREAM_NON_BLOCKING
    mp.synchronize()

    def reduce(x):
        with gpu.use_stream(int(gpu.context.call(cu.cuStreamCreate, flags))):
            results = [(mp.sum(x), mp.kthvalue(x, 1000 + n)[0]) for n in range(200)]
            return [(int(total), values.numpy().tolist()) for total, values in results]

    with ThreadPoolExecutor(2) as pool:
        for x, results in zip(arrays, pool.map(reduce, tensors), strict=True):
            ordered = np.sort(x)
            assert results == [(x.sum(), ordered[:, 999 + n].tolist()) for n in range(200)]


@pytest.mark.parametrize("shape", [(600, 64), (16, 10_000), (2, 1 << 18)])
def test_ops_replay_from_a_graph(shape, gpu, cu):
    call, x = gpu.context.call, on_gpu(random(shape, "float32"))
    stream = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def step():
        values, indices = mp.kthvalue(x, 5)
        return indices, mp.sum(mp.kthvalue_grad(x, indices, values, 5))

    mp.synchronize()
    with gpu.use_stream(stream):
        step()
        gc.collect()  # a compilation's frames may still hold the blocks that the capture needs
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            indices, total = step()
        finally:
            captured = call(cu.cuStreamEndCapture, stream)
        graph = call(cu.cuGraphInstantiate, captured, 0)
    for _ in range(2):
        mp.multiply_(x, -2.0)
        mp.synchronize()
        call(cu.cuGraphLaunch, graph, stream)
        mp.synchronize()
        assert_same(indices, np.argsort(x.numpy(), kind="stable")[:, 4])
        np.testing.assert_allclose(float(total), np.sort(x.numpy())[:, 4].sum(), 1e-5)


def test_a_real_fallback(gpu, cu):
    @mp.register_kernel("abs", dtypes=["int8"])
    def absolute(ctx, x, out):
        np.abs(x, out=out)

    x = on_gpu(np.array([-3, 4], np.int8))
    with pytest.raises(mp.KernelNotFoundError, match="fallback: off"):
        mp.abs(x)
    with mp.fallback("warn"), pytest.warns(mp.FallbackWarning):
        out = mp.abs(x)
    assert (out.device, out.numpy().tolist()) == ("gpu", [3, 4])

    stream = int(gpu.context.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
    gpu.context.call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode(0))
    with gpu.use_stream(stream), mp.fallback("allow"):
        with pytest.raises(mp.KernelNotFoundError, match="graph capture"):
            mp.abs(x)
        gpu.context.call(cu.cuStreamEndCapture, stream)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_shares_our_memory(dtype):
    torch = pytest.importorskip("torch")
    tensor = mp.to_tensor([[1.0, 2.0]], "gpu", dtype)
    with torch.cuda.stream(torch.cuda.Stream()):
        shared = torch.from_dlpack(tensor).add_(1)
    torch.cuda.synchronize()
    assert (shared.dtype, tensor.numpy().tolist()) == (getattr(torch, dtype), [[2, 3]])
    del tensor
    gc.collect()
    mp.to_tensor([[0.0, 0.0]], "gpu", dtype)
    assert shared.tolist() == [[2, 3]]


def test_cupy_reads_the_array_interface():
    cupy = pytest.importorskip("cupy")
    assert cupy.asarray(on_gpu([1.0, 2.0]) * 2).get().tolist() == [2, 4]


def test_running_out_of_memory_leaves_the_process_usable(gpu, cu):
    mp.release_memory()
    total, held = gpu.context.call(cu.cuDeviceTotalMem, gpu.context.device), []
    column = on_gpu(np.ones((int((total * 0.6 / 4) ** 0.5), 1), np.float32))
    with pytest.raises(MemoryError, match="add: cannot allocate"):
        for _ in range(2):  # each fits the card, but not both
            held.append(mp.add(column, np.ones(column.shape[0], np.float32)))
    held.clear()
    mp.release_memory()
    assert float(mp.sum(column)) == column.shape[0]


def test_released_memory_leaves_the_pool(gpu):
    on_gpu(np.ones(1 << 20))
    mp.release_memory("gpu")
    assert gpu.pool.usage().cached == 0


def test_a_program_keeps_its_stream_under_another_context(gpu, cu):
    x = on_gpu(np.zeros(1 << 24, np.float32))
    program = mp.build(lambda x: mp.add(mp.add(x, 1.0), 1.0), x)
    program(x)
    with gpu.context.current():
        try:
            status, other = cu.cuCtxCreate(None, 0, gpu.context.device)
        except TypeError:  # before CUDA 13
            status, other = cu.cuCtxCreate(0, gpu.context.device)
        assert not status
        try:
            for _ in range(200):
                mp.add_(x, 1.0)
            result = program(x)
            assert int(cu.cuCtxGetCurrent()[1]) == int(other)
        finally:
            cu.cuCtxDestroy(other)
    assert np.all(result.numpy() == 202)


def test_streams_that_are_destroyed_with_work_left(gpu, cu):
    array = random((2, 1 << 22), "int64")
    x, call, totals = on_gpu(array), gpu.context.call, []
    mp.synchronize()
    for _ in range(20):
        stream = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        with gpu.use_stream(stream):
            totals += [mp.sum(x * 2) for _ in range(5)]
        call(cu.cuStreamDestroy, stream)
    mp.synchronize()
    assert {int(total) for total in totals} == {2 * array.sum()}
    totals.clear()
    mp.release_memory()


def test_a_capture_survives_much_retired_memory():
    torch = pytest.importorskip("torch")
    x, owner = torch.ones(80 << 20, device="cuda"), torch.ones(80 << 20, device="cuda")
    other = type("Other", (), {"__cuda_array_interface__": owner.__cuda_array_interface__})()
    mp.add(x, other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = mp.add(x, other)
    graph.replay()
    assert float(y[0]) == 2
