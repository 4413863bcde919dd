"""The OpenMP threads of a library that the caller also uses.

They spin for milliseconds after each of its ops, on the cores that our own workers would need.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40  # among the kernel's flags for a process


class OpenMp(NamedTuple):
    parallel: Callable[..., object]  # GOMP_parallel(function, argument, threads, flags)
    thread_count: Callable[[], int]


runtimes: list[OpenMp] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=runtimes.clear)


def share_threads_of(library: str) -> None:
    """Only on Linux, and not in a forked child, where GNU's runtime would wait for ever."""
    with suppress(OSError, AttributeError):
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        if not flags & _FORKED_WITHOUT_EXEC:
            loaded = ctypes.CDLL(library)
            runtimes[:] = [OpenMp(loaded.GOMP_parallel, loaded.omp_get_max_threads)]
