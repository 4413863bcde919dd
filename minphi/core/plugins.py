"""Backends that are imported on first use: the built-in ones, and installed plug-ins."""

import pkgutil
from typing import Any

from minphi.core.backend import Backend
from minphi.core.errors import DeviceError
from minphi.core.factory import KernelFactory
from minphi.core.kernel import Kernel

ENTRY_POINT_GROUP = "minphi.backends"


class LazyBackend:
    def __init__(self, name: str, path: str) -> None:
        """`path` names a function or class that makes the backend."""
        self.name, self.path = name, path

    def open(self) -> Backend:
        backend: Backend = pkgutil.resolve_name(self.path)()
        return backend

    def open_at(self, index: int) -> Backend:
        backend: Backend = pkgutil.resolve_name(self.path)(index)
        return backend


class Plugin(LazyBackend):
    """Whatever goes wrong in it becomes a DeviceError, for those who ask for its device."""

    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        self._target: Any = None
        self._kernels: set[Kernel] = set()
        self._import_error: BaseException | None = None

    def load(self) -> bool:
        if self._target is None and self._import_error is None:
            try:
                before = _every_kernel()
                with KernelFactory.undone_on_error():
                    self._target = pkgutil.resolve_name(self.path)
                self._kernels = _every_kernel() - before
            except (Exception, SystemExit) as error:
                self._import_error = error
        return self._import_error is None

    def open(self) -> Backend:
        self.load()
        try:
            if self._import_error:
                raise self._import_error
            with KernelFactory.undone_on_error():
                backend = self._target if isinstance(self._target, Backend) else self._target()
                if not isinstance(backend, Backend) or backend.name != self.name:
                    raise TypeError(f"it gave {backend!r}, not a Backend named {self.name!r}")
        except (Exception, SystemExit) as error:
            KernelFactory.remove(lambda k: k in self._kernels and k.key.backend != self.name)
            raise DeviceError(
                f"{self.name.lower()} is unusable: its plug-in {self.path} failed with "
                f"{type(error).__name__}: {error}; repair or uninstall the plug-in"
            ) from error
        return backend


def _every_kernel() -> set[Kernel]:
    return {kernel for op in KernelFactory.every_op() for kernel in op.kernels}


def installed_plugins() -> list[Plugin]:
    from importlib.metadata import entry_points  # a slow import, which most programs never need

    entries = entry_points(group=ENTRY_POINT_GROUP)
    return [Plugin(e.name.upper(), e.value.partition("[")[0].replace(" ", "")) for e in entries]
