"""Numba's settings, which shape the code. Reading them does not import Numba."""

import importlib.util
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_FILE = Path(".numba_config.yaml")
# Any other setting counts, so that one which a later Numba adds does too.
_HARMLESS = re.compile("THREAD|CACHE_DIR|WARNINGS|WARN_ON|_LOG_|DISABLE_JIT|DEFAULT_PTX_CC")
_TOOLKITS = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")  # where NVVM is sought, if not from PyPI
_compiled_under: set[str | None] = set()


def numba_settings() -> dict[str, str]:
    """As Numba and numba-cuda find them: in the working directory's file, then the environment."""
    found = {}
    if os.path.isfile(_FILE):
        import yaml

        written = yaml.safe_load(_FILE.read_bytes()) or {}
        found = {f"NUMBA_{name.upper()}": str(value) for name, value in written.items()}
    found |= {n: v for n, v in os.environ.items() if n.startswith(("NUMBA_", "LLVMLITE_"))}
    return {name: found[name] for name in sorted(found) if not _HARMLESS.search(name)}


def toolkits() -> tuple[str, ...]:
    return tuple(os.path.realpath(path) for path in map(os.environ.get, _TOOLKITS) if path)


@contextmanager
def compiling() -> Iterator[None]:
    """Kernels have no Python form, so they compile even where users' functions are not to."""
    from numba import config

    config.reload_config()
    disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
    try:
        yield
    finally:
        config.DISABLE_JIT = disabled
        _compiled_under.add(None if _is_assigned(config) else repr(numba_settings()))


def is_portable(modules: Iterable[str] = ()) -> bool:
    """Whether code from this LLVM IR is right for any process that has the same settings.

    Not once they have changed, since kernels share compiled parts, or have been overridden. Nor if
    Numba has embedded an address, such as that of a function that is taken as a value.
    """
    has_address = any("numba.dynamic.globals" in text for text in modules)
    return _compiled_under <= {repr(numba_settings())} and not has_address


def _is_assigned(config: Any) -> bool:
    """Whether a program has set some `numba.config.X`, which numba-cuda shares."""
    with warnings.catch_warnings(action="ignore"):
        config.__loader__.exec_module(fresh := importlib.util.module_from_spec(config.__spec__))
    names = [n for n in vars(fresh) if n.isupper() and not _HARMLESS.search(n)]
    return any(getattr(config, n, None) != getattr(fresh, n) for n in names if n[0] != "_")
