"""The memory pool and the CPU's threads."""

import itertools
import operator
import signal
import sys
import tracemalloc
from _thread import interrupt_main
from functools import partial

import numpy as np
import pytest

import minphi as mp
from minphi.backends.pool import Pool
from minphi.core.devices import get_backend
from tests.support import run_python


def test_a_pool_reuses_blocks_and_keeps_to_its_limit(monkeypatch):
    monkeypatch.setenv("MINPHI_POOL_MB", "1")
    addresses, released = iter(range(1, 100)), []
    pool = Pool(lambda size: next(addresses), released.append, precision=4)
    assert pool.size_class(1000_000) == pool.size_class(1040_000) == 1 << 20
    pointers = [pool.take(512).pointer for _ in range(2)]
    assert pointers == [1, 1]
    blocks = [pool.take(size << 10) for size in (400, 400, 400, 2000)]
    del blocks
    assert pool.usage()[:2] == (0, 800 << 10)
    pool.trim()
    assert (sorted(released), pool.usage().cached) == ([1, 2, 3, 4, 5], 0)


def test_a_view_keeps_its_block_out_of_the_pool():
    x, pool = np.ones(1 << 18, np.float32), get_backend("cpu").pool
    view = mp.add(x, 1.0)[5:].reshape(-1, 1).T
    assert not np.shares_memory(view, mp.add(x, 2.0))
    mp.release_memory()
    assert (view.min(), view.max(), pool.usage().cached) == (2, 2, 0)
    del view
    assert pool.usage().cached == x.nbytes


def test_a_gradient_allocates_no_full_size_temporary():
    x, y, out_grad = np.ones((512, 1), "f4"), np.ones((1, 4096), "f4"), np.ones((512, 4096), "f4")
    mp.multiply_grad(x, y, out_grad)
    mp.release_memory()
    tracemalloc.start()
    mp.multiply_grad(x, y, out_grad)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out_grad.nbytes // 8


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("limit", [0, 1024, 1 << 20])
def test_ctrl_c_as_blocks_come_back_is_raised_and_loses_none(limit, ctrl_c):
    released = []
    pool = Pool(partial(next, itertools.count(1)), released.append, precision=4)
    pool.limit = limit
    blocks = [pool.take(512) for _ in range(4)]
    with pytest.raises(KeyboardInterrupt):
        # No Python code runs between the two, so a block's finalizer meets the signal first.
        list(map(operator.call, [interrupt_main, blocks.clear]))
    pool.trim()
    assert (sorted(released), pool.usage()[:2]) == ([1, 2, 3, 4], (0, 0))


def test_ctrl_c_while_the_pool_makes_room_is_raised(ctrl_c):
    pool = Pool(partial(next, itertools.count(1)), lambda pointer: interrupt_main(), precision=4)
    pool.limit = 0
    with pytest.raises(KeyboardInterrupt):
        pool.take(512)
        pool.usage()


def test_ops_run_on_torchs_threads_but_not_in_a_forked_child():
    pytest.importorskip("torch")
    code = """
        import os, threading, torch, minphi as mp
        def workers():
            return sum(thread.name == "minphi-worker" for thread in threading.enumerate())
        torch.set_num_threads(2)
        x = torch.arange(2.0**20) + 1
        want = (x + x).numpy()
        assert (mp.add(x, x).numpy() == want).all()
        print(workers(), flush=True)
        if not (child := os.fork()):
            print((mp.add(x, x).numpy() == want).all(), workers(), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    if sys.platform != "linux":
        pytest.skip("only Linux shares them")
    assert run_python(code, MINPHI_NUM_THREADS="2").split() == ["0", "True", "1"]
