"""Threads, forks, exhausted memory, damaged caches, long runs and missing parts."""

import gc
import itertools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minphi as mp
from minphi.core.devices import get_backend
from minphi.kernels.compile.cpu import load_kernel
from minphi.kernels.compile.cuda import load_cubin
from tests.support import assert_same, random, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
FIRST_CALLS = """
    import numpy as np, minphi as mp
    x = np.arange(100_000.0)
    print(mp.lerp(x, x + 2, 0.5)[-1], mp.sum(x))
"""
ANSWERS = "100000.0 4999950000.0"


def test_eight_threads_call_while_kernels_come_and_go(device):
    x, stop = np.arange(-(1 << 17), 1 << 17), threading.Event()
    tensor, negative = mp.to_tensor(x, device), np.arange(-9, 0)

    def marked(ctx, x, out):
        out[...] = 7

    def churn():
        while not stop.wait(0.001):
            mp.register_kernel("abs", dtypes="int64", override=True)(marked)
            mp.list_kernels("abs")
            stop.wait(0.001)
            mp.unregister_kernel(marked)

    def call(n):
        assert int(mp.sum(mp.add(tensor, n))) == (x + n).sum()
        return tuple(mp.abs(negative))

    with ThreadPoolExecutor(9) as pool:
        churning = pool.submit(churn)
        try:
            seen = set(pool.map(call, range(1000)))
        finally:
            stop.set()
        churning.result()
    assert seen <= {tuple(-negative), (7,) * 9}
    assert_same(mp.abs(negative), -negative)


@linux_only
def test_a_forked_child_after_parallel_work():
    code = """
        import os, numpy as np, minphi as mp
        x = np.arange(1 << 20)
        total = mp.sum(x)
        if not os.fork():
            os._exit(7 if mp.sum(x) == total and mp.maximum(x, 5)[0] == 5 else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]), mp.sum(x) == total)
    """
    assert run_python(code, MINPHI_NUM_THREADS="4") == "7 True"


def test_processes_fill_one_cold_cache_and_survive_its_damage(tmp_path):
    def run(code=FIRST_CALLS):
        return run_python(code, MINPHI_CACHE_DIR=str(tmp_path))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, [FIRST_CALLS] * 4)) == [ANSWERS] * 4
    assert run(FIRST_CALLS + "    import sys; assert 'numba' not in sys.modules") == ANSWERS
    entries = sorted(tmp_path.iterdir())
    assert {entry.suffix for entry in entries} == {".minphi"}  # and no half-written file

    stale = entries[0].read_bytes()  # whole, but another kernel's
    for entry, content in zip(entries, itertools.cycle((stale[:100], stale, os.urandom(500)))):
        entry.write_bytes(content)
    assert run() == ANSWERS


def test_a_read_only_cache(tmp_path):
    refuse_writes = """
    import os
    def refuse(path, flags, *rest, open=os.open, **options):
        if flags & os.O_CREAT:  # which the mode alone would not refuse to root
            raise PermissionError(path)
        return open(path, flags, *rest, **options)
    import numba
    os.open = refuse
    """
    tmp_path.chmod(0o555)
    assert run_python(refuse_writes + FIRST_CALLS, MINPHI_CACHE_DIR=str(tmp_path)) == ANSWERS
    assert not any(tmp_path.iterdir())


def test_another_versions_entries_are_not_used(tmp_path, monkeypatch):
    from minphi.kernels.compile import cache

    monkeypatch.setenv("MINPHI_CACHE_DIR", str(tmp_path))
    cache.cached_code("key", lambda: b"old")
    monkeypatch.setattr(cache, "_environment", lambda: "other sources, or another compiler")
    assert cache.cached_code("key", lambda: b"new") == b"new"


@linux_only
def test_the_host_runs_out_of_memory():
    code = """
        import resource, numpy as np, minphi as mp
        x, held = np.ones(1 << 24), []
        mp.add(x, 1.0), mp.sum(x)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), -1))
        try:
            while len(held) < 10:
                held.append(mp.add(x, 1.0))
        except MemoryError as error:
            print(error)
        held.clear()
        print(mp.sum(x), mp.add(x[:-(1 << 22)], 1.0)[-1])
    """
    assert run_python(code).splitlines() == [
        "add: cannot allocate 134,217,728 bytes on cpu; free some tensors, or split the call",
        "16777216.0 2.0",
    ]


@pytest.mark.parametrize("name", ["add", "add_"])
def test_a_users_kernel_raises(name, device):
    @mp.register_kernel("add", device, dtypes="float32", override=True)
    def broken(ctx, x, y, out):
        raise ZeroDivisionError("oops")

    x = mp.to_tensor([1, 2], device, "float32")
    with pytest.raises(ZeroDivisionError, match="oops") as caught:
        mp.call(name, x, x)
    assert "add: raised by the kernel" in caught.value.__notes__[0]
    mp.unregister_kernel(broken)
    assert mp.call(name, x, x).numpy().tolist() == [2, 4]


@linux_only
@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_100_000_changing_calls_leave_memory_flat_and_compile_nothing(where):
    ones = np.ones(1 << 17, np.float32)
    base = mp.to_tensor(ones, where)

    def view(*shape):
        meta = mp.TensorSpec(shape, "float32", where)._meta
        return ones[: meta.size].reshape(shape) if where == "cpu" else mp.Tensor(meta, base._buffer)

    def run(shapes):
        for rows, columns in shapes:
            x = view(rows, columns)
            mp.lerp(x, view(columns), 0.5)
            total = mp.sum(x, 1)
        assert np.asarray(total).tolist() == [columns] * rows
        del total
        assert all(len(op.calls) <= 2048 for op in mp.KernelFactory.ops())
        mp.KernelFactory.invalidate()
        gc.collect()
        compiled = load_kernel.cache_info().currsize + load_cubin.cache_info().currsize
        return compiled, sys.getallocatedblocks(), get_backend(where).pool.usage()

    run(itertools.product((2, 3, 4, 300), range(2, 102)))  # every divisibility, short and long
    compiled, blocks, usage = run(itertools.product(range(2, 12), range(2, 252)))
    after = run(itertools.product(range(12, 212), range(2, 252)))
    assert (after[0], after[2].in_use) == (compiled, usage.in_use)
    assert after[1] - blocks < 1000  # where a leak would add an object for each call


def test_a_result_never_shares_memory_with_a_later_one(device):
    x = mp.to_tensor(np.zeros(1 << 16, np.float32), device)
    program, kept = mp.build(mp.add, x, 1.0), {}
    for n in range(60):
        result = (mp.add if n % 2 else program)(x, float(n))
        if n % 3:  # the others go back to the pool
            kept[n] = result.numpy()[1:] if device == "cpu" else result
    assert all(np.all(np.asarray(result) == n) for n, result in kept.items())


@pytest.mark.parametrize("shape", [(10**8,), (10**8 // 4, 4)])
def test_a_sum_of_10_to_the_8_terms(shape, device):
    period = np.abs(random((10**6,), "float32")) + np.float32(0.1)
    x = np.tile(period, 100).reshape(shape)
    exact = 100 * period.reshape(-1, *shape[1:]).sum(0, np.float64)
    np.testing.assert_allclose(mp.sum(mp.to_tensor(x, device), 0), exact, rtol=2.0**-22)


OPEN_THE_GPU = """
    import minphi as mp
    try:
        mp.to_tensor(1.0, "gpu")
    except mp.DeviceError as error:
        print(error)
    assert mp.lerp(mp.to_tensor(0.0, "auto"), 2.0, 0.5).device == "cpu"
    assert mp.list_kernels("lerp", "GPU")
"""


def test_without_numba_cuda():
    printed = run_python("    import sys; sys.modules['numba_cuda'] = None" + OPEN_THE_GPU)
    assert "numba-cuda is missing; install minphi with its cuda13 extra" in printed


def test_without_a_driver_or_a_visible_card():
    pytest.importorskip("numba_cuda")
    assert "the NVIDIA driver did not start" in run_python(OPEN_THE_GPU, CUDA_VISIBLE_DEVICES="")


def test_a_gpu_that_is_too_old():
    pytest.importorskip("numba_cuda")
    volta = """
    from unittest import mock
    from minphi.backends.cuda import backend, driver
    attributes = {"COMPUTE_CAPABILITY_MAJOR": 7, "COMPUTE_CAPABILITY_MINOR": 0}
    card = mock.Mock(attribute=lambda name: attributes.get(name, 1))
    backend.Context = lambda index: driver.Context(99) if index else card
    backend.CudaBackend.describe = lambda self: "sm_{}{}".format(*self.capability)
    """
    assert "needs sm_75 or later with stream-ordered memory, and this is sm_70" in run_python(
        volta + OPEN_THE_GPU
    )
