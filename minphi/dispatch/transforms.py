"""Casts, layout copies and transfers between devices."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minphi.core.backend import Backend, Buffer
from minphi.core.devices import backend_name, get_backend
from minphi.core.dtypes import FLOATS
from minphi.core.kernel import Signature
from minphi.core.meta import HOST, TensorMeta, dense_meta, number_meta

Convert: TypeAlias = Callable[[Buffer], Buffer]
Copy: TypeAlias = Callable[[Buffer, Buffer], None]


def converter(source: TensorMeta, target: TensorMeta) -> Convert:
    """A function from a buffer or number described by `source` to a new one as `target`."""
    if target.is_number:
        return lambda array: array.item()
    allocate, copy = get_backend(target.device).allocator(target), copier(source, target)

    def convert(buffer: Buffer) -> Buffer:
        result = allocate()
        copy(buffer, result)
        return result

    return convert


def converted(buffer: Buffer, source: TensorMeta, target: TensorMeta) -> Buffer:
    backends = [get_backend(meta.device or HOST) for meta in (source, target)]
    return _cached_converter(source, target, *backends)(buffer)


@lru_cache(maxsize=1024)
def _cached_converter(source: TensorMeta, target: TensorMeta, *_: Backend) -> Convert:
    """The backends are in the key, because a device's name may pass to another."""
    return converter(source, target)


def copier(source: TensorMeta, target: TensorMeta) -> Copy:
    """A function of (source buffer, target buffer). They have one shape, and do not overlap.

    A number as the source fills the target.
    """
    if target.size == 0:
        return lambda *_: None
    if source.is_number:
        return _filler(source, target)
    if source.device == target.device:
        if _can_cast(source):
            return _cast(source, target)
    elif same_bytes(source, target) and _is_dense(source):
        if source.device == HOST:
            return lambda array, memory: _upload(array, memory, target)
        if target.device == HOST:
            return lambda memory, array: _download(memory, array, source)

    # No single step does it, so go by way of a dense tensor on the host.
    if source.device != HOST:
        if not _is_dense(source):
            return _compacting_copier(source, target)
        return _through(source, source._replace(device=HOST), target)
    if not _is_dense(target):
        return _scattering_copier(source, target)
    return _through(source, target._replace(device=HOST), target)


def _filler(source: TensorMeta, target: TensorMeta) -> Copy:
    if target.device == HOST:
        is_float = target.dtype in FLOATS

        def fill(number: float, array: NDArray[Any]) -> None:
            with np.errstate(over="ignore"):
                array[...] = float(number) if is_float else number

        return fill
    if _can_cast(target):  # which a CUDA graph can hold, unlike an upload
        return _cast(number_meta(target.dtype), target)
    return _through(source, dense_meta(target.shape, target.dtype, HOST), target)


def _can_cast(meta: TensorMeta) -> bool:
    return backend_name(meta.device) in ("CPU", "GPU")


def _cast(source: TensorMeta, target: TensorMeta) -> Copy:
    """By the built-in kernel, even if a user has overridden it, since theirs may need it."""
    from minphi.kernels.formulas import cast  # late, so that importing minphi loads no kernel

    backend = get_backend(target.device)
    signature = Signature(backend, source.dtype, {"x": source}, {}, (target,))
    run, address = cast.plan(signature).run, backend.address
    if source.is_number:
        return lambda number, result: run(number, address(result))
    return lambda buffer, result: run(address(buffer), address(result))


def _through(source: TensorMeta, middle: TensorMeta, target: TensorMeta) -> Copy:
    first, second = converter(source, middle), copier(middle, target)
    return lambda buffer, result: second(first(buffer), result)


def _compacting_copier(source: TensorMeta, target: TensorMeta) -> Copy:
    """From a device view with gaps."""
    dense = dense_meta(source.shape, source.dtype, source.device)
    if _can_cast(source):
        return _through(source, dense, target)
    finish = copier(source._replace(device=HOST), target)
    return lambda memory, result: finish(_mirror(memory, source)[1], result)


def _scattering_copier(source: TensorMeta, target: TensorMeta) -> Copy:
    """From the host into a device view with gaps, whose bytes must survive."""
    dense = dense_meta(target.shape, target.dtype, target.device)
    if _can_cast(dense):
        return _through(source, dense, target)
    backend, fill = get_backend(target.device), copier(source, target._replace(device=HOST))

    def copy(buffer: Buffer, memory: Buffer) -> None:
        span, view = _mirror(memory, target)
        fill(buffer, view)
        backend.copy_to_device(backend.address(memory) + target.byte_span()[0], span)

    return copy


def _mirror(memory: Buffer, meta: TensorMeta) -> tuple[NDArray[np.uint8], NDArray[Any]]:
    """A host copy of every byte that a device view spans, and the same view of that copy."""
    backend, (low, high) = get_backend(meta.device), meta.byte_span()
    span = np.empty(high - low, np.uint8)
    backend.copy_to_host(span, backend.address(memory) + low)
    return span, np.ndarray(meta.shape, meta.dtype, span, -low, meta.byte_strides())


def _upload(array: NDArray[Any], memory: Buffer, meta: TensorMeta) -> None:
    backend = get_backend(meta.device)
    backend.copy_to_device(backend.address(memory), array.ravel("K").view(np.uint8))


def _download(memory: Buffer, array: NDArray[Any], meta: TensorMeta) -> None:
    backend = get_backend(meta.device)
    backend.copy_to_host(array.ravel("K").view(np.uint8), backend.address(memory))


def same_bytes(source: TensorMeta, target: TensorMeta) -> bool:
    axes = zip(source.shape, source.strides, target.strides, strict=True)
    return source.dtype == target.dtype and all(size == 1 or a == b for size, a, b in axes)


def _is_dense(meta: TensorMeta) -> bool:
    """Whether the elements fill their span once each, in some order of the axes."""
    step = 1
    for stride, size in sorted(zip(meta.strides, meta.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True
