"""Machine code on disk, so that a kernel is compiled once and later runs need no Numba import.

An entry's name hashes everything that shapes the code, so a stale entry is never found. A
directory that cannot be written only costs time.
"""

import hashlib
import importlib.metadata
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType

import numpy as np

from minphi.core.locks import module_lock
from minphi.kernels.compile.captures import is_helper, with_captures
from minphi.kernels.compile.entries import entry_path, read_entry, write_entry
from minphi.kernels.compile.eviction import fits, size_limit, trim_if_due
from minphi.kernels.compile.notice import announced
from minphi.kernels.compile.settings import numba_settings

_TOOLCHAIN = (
    "numba", "llvmlite", "numba-cuda",
    "nvidia-nvvm", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink", "nvidia-nvjitlink-cu12",
)  # fmt: skip
# What kernels are compiled from, within the package.
_SOURCES = ("kernels/**/*.py", "bench/*_code.py", "core/dtypes.py", "backends/cuda/launch.py")

# Held while compiling and across a fork, so that no child inherits a half-done compilation.
compile_lock = module_lock(fork_waits=True)


def cache_directory() -> Path:
    if chosen := os.environ.get("MINPHI_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "minphi"


class Transient(bytes):
    """Code that is right for this process alone, and so is not written."""


def cached_code(key: object, compile_code: Callable[[], bytes], what: str = "a kernel") -> bytes:
    """`what` names the code to a user who is kept waiting for it."""
    text = f"{_environment()}{numba_settings()}{fingerprint(key)}"
    path, limit = entry_path(cache_directory(), text), size_limit()
    with compile_lock:
        code = read_entry(path)
        if code is None:
            with announced(what):
                code = compile_code()
            with suppress(OSError):
                if not isinstance(code, Transient) and fits(len(code), limit):
                    write_entry(path, code)
                    trim_if_due(path, len(code), limit)
    return code


@lru_cache(maxsize=1)
def _environment() -> str:
    digest = hashlib.sha256(repr((sys.version_info, sys.platform, np.__version__)).encode())
    for pattern in _SOURCES:
        for source in sorted(Path(__file__).parents[2].glob(pattern)):
            digest.update(source.read_bytes())
    for package in _TOOLCHAIN:
        with suppress(importlib.metadata.PackageNotFoundError):
            digest.update(f"{package} {importlib.metadata.version(package)}".encode())
    return digest.hexdigest()


def fingerprint(value: object) -> str:
    """Text that is the same in every process exactly when the value is."""
    if isinstance(value, tuple):
        return f"{getattr(value, '_fields', '')}({','.join(map(fingerprint, value))})"
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_argcount, value.co_exceptiontable
        scopes = value.co_freevars, value.co_cellvars, value.co_kwonlyargcount
        return fingerprint((value.co_code, value.co_consts, *names, *scopes))
    if is_helper(value):
        captured: list[tuple[str, object]] = []
        with_captures(value, lambda item, name: captured.append((name, item)))
        return fingerprint((value.__code__, *captured))
    # Numbers go by their bits: NaNs print alike, and NumPy's print options round the rest.
    if isinstance(value, np.ndarray | np.generic):
        content = hashlib.sha256(value.tobytes()).hexdigest()
        return repr((isinstance(value, np.ndarray), value.dtype, value.shape, content))
    if isinstance(value, float):
        return f"float:{struct.pack('d', value).hex()}"
    if isinstance(value, int):
        return f"{type(value).__name__}:{int(value):x}"
    if isinstance(value, frozenset):
        return f"{{{sorted(map(fingerprint, value))}}}"
    if callable(value):
        return f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', value)}"
    return f"{type(value).__name__}:{value!r}"
