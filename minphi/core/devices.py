"""The registry of backends, and the meaning of device names."""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

from minphi.core.backend import Backend, DeviceModel, UnfitDeviceError
from minphi.core.dtypes import name_of
from minphi.core.errors import DeviceError, suggest
from minphi.core.factory import KernelFactory
from minphi.core.keys import as_backend_name
from minphi.core.locks import module_lock
from minphi.core.meta import HOST, gpu_device
from minphi.core.plugins import LazyBackend, Plugin, installed_plugins

# Backend name -> its first device, or the means to open it.
_registered: dict[str, Backend | LazyBackend] = {}
_opened: dict[str, Backend] = {}
_lock = module_lock()


def declare_backend(name: str, import_path: str) -> None:
    """Registers a built-in backend, which is imported on first use."""
    _registered[name] = LazyBackend(name, import_path)


def register_backend(backend: Backend) -> Backend:
    """Makes a device available under the backend's name.

    Registering another instance of a class of the same name replaces the first.
    """
    if not isinstance(backend, Backend):
        raise TypeError(f"register_backend: got {backend!r}; pass an instance of minphi.Backend")
    name = backend.name
    if not _can_name_a_device(name):
        raise ValueError(f"register_backend: {name!r} cannot name a device; choose an identifier")
    with _lock:
        holder = _registered.get(name, backend)
        if not isinstance(holder, Plugin) and str(type(holder)) != str(type(backend)):
            raise ValueError(f"register_backend: the name {name!r} is taken; choose another")
        _registered[name] = backend
        for device in [device for device in _opened if backend_name(device) == name]:
            del _opened[device]
        KernelFactory.invalidate()
    return backend


@cache
def refused_plugins() -> tuple[str, ...]:
    """Declares the installed plug-ins, importing none. Says why any could not be declared."""
    try:
        plugins = installed_plugins()
    except Exception as error:  # one package's damaged metadata fails the whole search
        return (f"the installed packages' entry points cannot be read: {error!r}",)
    return tuple(_declare(plugins))


def _declare(plugins: list[Plugin]) -> Iterator[str]:
    for plugin in plugins:
        holder = _can_name_a_device(plugin.name) and _registered.setdefault(plugin.name, plugin)
        if holder is not plugin and not isinstance(holder, Backend):
            yield f"{plugin.path} is ignored: the name {plugin.name!r} is taken or not valid"


def _can_name_a_device(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Z]\w*", name, re.ASCII)) and name not in ("AUTO", "CUDA")


def _is_registered(name: str) -> bool:
    return name in _registered or name in backend_names()


def backend_names() -> tuple[str, ...]:
    refused_plugins()
    return tuple(_registered)


def import_plugin(name: str) -> bool:
    """Lets a plug-in register its kernels, without opening its device. False if that fails."""
    plugin = _registered[name] if _is_registered(name) else None
    return plugin.load() if isinstance(plugin, Plugin) else True


def known_backend(value: object, where: str) -> str:
    name = as_backend_name(value)
    if not _is_registered(name):
        raise ValueError(f"{where}: unknown backend {value!r}; {suggest(name, _registered)}")
    return name


def backend_name(device: str) -> str:
    return device.partition(":")[0].upper()


def as_device(value: object, where: str) -> str:
    """The canonical name of a device: lower case, no alias, no ":0". Only "auto" opens one."""
    text, colon, index = name_of(value).lower().partition(":")
    if text == "auto" and not colon:
        try:
            return first_usable_gpu()
        except DeviceError:
            return HOST
    name = as_backend_name(text).lower()
    if not _is_registered(name.upper()):
        known = ["auto", *map(str.lower, _registered)]
        raise ValueError(f"{where}: unknown device {value!r}; {suggest(name, known)}")
    if colon and not index.isdecimal():
        raise ValueError(f"{where}: device {value!r} has a bad index; write it like '{name}:1'")
    return f"{name}:{int(index)}" if colon and int(index) else name


def get_backend(device: str) -> Backend:
    """The backend of a canonical device name. Raises DeviceError if it cannot be used."""
    if backend := _opened.get(device):
        return backend
    name, _, index = device.partition(":")
    import_plugin(name.upper())  # outside the lock, which its module may wait for in another thread
    with _lock:
        if device not in _opened:
            entry = _registered[name.upper()]
            if index and name == "gpu" and isinstance(entry, LazyBackend):
                _opened[device] = entry.open_at(int(index))  # GPU 0 may be unfit, or another job's
            elif index:
                _opened[device] = get_backend(name).sibling(int(index))
            else:
                _opened[device] = entry.open() if isinstance(entry, LazyBackend) else entry
        return _opened[device]


def device_model(device: str) -> DeviceModel:
    """A call can be explained for a device that cannot be opened, which then has no name."""
    try:
        return _model_of(get_backend(device))
    except DeviceError:
        return DeviceModel("", 1)


@lru_cache(maxsize=64)
def _model_of(backend: Backend) -> DeviceModel:
    return backend.device_model()


def first_usable_gpu() -> str:
    """Raises DeviceError if there is none."""
    unfit: list[DeviceError] = []
    while True:
        try:
            return get_backend(gpu_device(len(unfit))).device
        except UnfitDeviceError as error:
            unfit.append(error)
        except DeviceError as error:
            raise (unfit[0] if unfit else error) from None


def unusable_reason(name: str) -> str | None:
    """Why a backend's first device cannot be opened, if it cannot."""
    try:
        get_backend(name.lower())
    except DeviceError as error:
        return str(error)
    return None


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
