"""Spreads a kernel's tasks over threads.

Numba's `parallel=True` breaks forked children or concurrent callers, and waking Python threads
costs more than a small kernel. So the workers are Python threads that claim tasks in native code,
spin there briefly for the next call, and come back to Python only to sleep. The caller works too,
and never waits for a sleeper. Tasks are cut by shape alone, so the thread count changes no bits.
Where torch has threads of its own, those claim the tasks instead.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import lru_cache

from minphi.backends.openmp import runtimes
from minphi.core.settings import thread_count
from minphi.kernels.compile.cpu import NativeKernel, load_kernel

# Words of the state that the threads share. Contended ones have a cache line each.
KERNEL, ARGUMENT, UNCLAIMED, UNFINISHED, _STATE_WORDS = 0, 1, 8, 16, 24
WORKER = 0  # given to the native loop in place of a task count
_CODE = "minphi.kernels.cpu.threads_code"


class _Job(ctypes.Structure):
    """For another library's threads."""

    _fields_ = (("kernel", ctypes.c_void_p), ("words", ctypes.c_char_p), ("left", ctypes.c_int64))


class _Team:
    def __init__(self) -> None:
        self.state = (ctypes.c_int64 * _STATE_WORDS)()
        self.kernel = ctypes.c_void_p.from_buffer(self.state, 8 * KERNEL)
        self.words = ctypes.c_char_p.from_buffer(self.state, 8 * ARGUMENT)
        self.in_use = threading.Lock()
        self.sleepers: list[threading.Lock] = []
        self.started = 0

    def wake(self, count: int, serve: NativeKernel) -> None:
        """Sees to it that `count` workers are awake."""
        for _ in range(count - self.started + len(self.sleepers)):
            if self.sleepers:
                self.sleepers.pop().release()
            else:
                self.started += 1
                name = "minphi-worker"
                threading.Thread(target=self._work, args=(serve,), name=name, daemon=True).start()

    def _work(self, serve: NativeKernel) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            serve.run(self.state, WORKER)
            self.sleepers.append(alarm)
            alarm.acquire()


_team = lru_cache(maxsize=1)(_Team)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)


def runner(kernel: NativeKernel, tasks: int) -> Callable[[bytes, int], None]:
    """`kernel` with all of its tasks as task 0, so that a single task needs no wrapper."""
    # Loaded even for one task, so that a larger shape later compiles nothing.
    serve = load_kernel(f"{_CODE}:build", None)
    join = ctypes.c_void_p(load_kernel(f"{_CODE}:build_join", None).address)
    if tasks == 1:
        return kernel.run
    helpers = min(tasks, most := thread_count()) - 1

    def run(words: bytes, _: int) -> None:
        # torch takes a thread for each core, and we take one for each of a core's own threads.
        for openmp in runtimes if helpers > 0 else ():
            if (threads := openmp.thread_count()) > 1 and threads <= most <= 2 * threads:
                job = _Job(kernel.address, words, tasks)
                openmp.parallel(join, ctypes.byref(job), threads, 0)
                return
        team = _team()
        if helpers <= 0 or team.in_use.locked():
            for task in range(tasks):
                kernel.run(words, task)
            return
        with team.in_use:
            team.kernel.value, team.words.value = kernel.address, words
            team.wake(helpers, serve)
            serve.run(team.state, tasks)

    return run
