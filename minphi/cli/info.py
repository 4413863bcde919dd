"""`minphi info`."""

import importlib.metadata
import platform
import sys
from argparse import Namespace

from minphi.cli.output import print_table
from minphi.core.devices import backend_names, get_backend, refused_plugins, unusable_reason
from minphi.core.factory import KernelFactory
from minphi.core.listing import list_kernels
from minphi.core.settings import thread_count
from minphi.dispatch.fallback import current_policy
from minphi.kernels.compile.cache import cache_directory
from minphi.kernels.compile.eviction import size_limit


def run(options: Namespace) -> int:
    rows = [("minphi", sys.modules["minphi"].__version__), ("python", platform.python_version())]
    rows += [(name, _version(name)) for name in ("numpy", "ml_dtypes", "numba", "numba-cuda")]
    rows += [(name, _status(name)) for name in backend_names()]
    rows += [("plug-in", reason) for reason in refused_plugins()]
    rows += [
        ("registry", f"{len(KernelFactory)} ops, {len(list_kernels())} kernels"),
        ("fallback", current_policy()),
        ("CPU threads", str(thread_count())),
        ("compile cache", str(cache_directory())),
        ("cache limit", f"{size_limit() >> 20} MB"),
    ]
    print_table(("item", "value"), rows)
    return 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _status(backend: str) -> str:
    try:
        return unusable_reason(backend) or get_backend(backend.lower()).describe()
    except Exception as error:  # a plug-in's `describe`
        return f"opened, but cannot describe itself: {error!r}"
