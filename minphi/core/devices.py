"""The registry of backends, and the meaning of device names."""

import pkgutil
import re
import threading

from minphi.core.backend import Backend
from minphi.core.dtypes import name_of
from minphi.core.errors import DeviceError, suggest
from minphi.core.factory import KernelFactory
from minphi.core.keys import as_backend_name
from minphi.core.meta import HOST

# Backend name -> its first device, or the import path of a function that opens it.
_registered: dict[str, Backend | str] = {}
_opened: dict[str, Backend] = {}
_lock = threading.RLock()


def declare_backend(name: str, import_path: str) -> None:
    """Registers a backend that is imported on first use."""
    _registered[name] = import_path


def register_backend(backend: Backend) -> Backend:
    """Makes a device available under the backend's name.

    Registering another instance of the same class under that name replaces the first.
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend: got {backend!r}; pass an instance of minphi.Backend")
    name = backend.name
    if not re.fullmatch(r"[A-Z]\w*", name, re.ASCII) or name in ("AUTO", "CUDA"):
        raise ValueError(f"register_backend: {name!r} cannot name a device; choose an identifier")
    with _lock:
        if type(_registered.get(name, backend)) is not type(backend):
            raise ValueError(f"register_backend: the name {name!r} is taken; choose another")
        _registered[name] = backend
        for device in [device for device in _opened if backend_name(device) == name]:
            del _opened[device]
        KernelFactory.invalidate()
    return backend


def backend_names() -> tuple[str, ...]:
    return tuple(_registered)


def known_backend(value: object, where: str) -> str:
    name = as_backend_name(value)
    if name not in _registered:
        raise ValueError(f"{where}: unknown backend {value!r}; {suggest(name, _registered)}")
    return name


def backend_name(device: str) -> str:
    return device.partition(":")[0].upper()


def as_device(value: object, where: str) -> str:
    """The canonical name of a device: lower case, no alias, no ":0". Only "auto" opens one."""
    text, colon, index = name_of(value).lower().partition(":")
    if text == "auto" and not colon:
        try:
            return get_backend("gpu").device
        except DeviceError:
            return HOST
    name = as_backend_name(text).lower()
    if name.upper() not in _registered:
        known = ["auto", *map(str.lower, _registered)]
        raise ValueError(f"{where}: unknown device {value!r}; {suggest(name, known)}")
    if colon and not index.isdecimal():
        raise ValueError(f"{where}: device {value!r} has a bad index; write it like '{name}:1'")
    return f"{name}:{int(index)}" if colon and int(index) else name


def get_backend(device: str) -> Backend:
    """The backend of a canonical device name. Raises DeviceError if it cannot be used."""
    if backend := _opened.get(device):
        return backend
    with _lock:
        if device not in _opened:
            name, _, index = device.partition(":")
            entry = _registered[name.upper()]
            if index:
                _opened[device] = get_backend(name).sibling(int(index))
            else:
                _opened[device] = pkgutil.resolve_name(entry)() if isinstance(entry, str) else entry
        return _opened[device]


def synchronize(device: object = None) -> None:
    """Waits for all work on `device`, or on every device in use."""
    for backend in _chosen(device, "synchronize"):
        backend.synchronize()


def release_memory(device: object = None) -> None:
    """Empties the memory pool of `device`, or of every device in use. Live tensors are kept."""
    for backend in _chosen(device, "release_memory"):
        backend.release_memory()


def _chosen(device: object, where: str) -> list[Backend]:
    return list(_opened.values()) if device is None else [get_backend(as_device(device, where))]
