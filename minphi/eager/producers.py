"""Reads any producer of DLPack or the CUDA array interface as a Tensor, without a copy."""

from typing import Any, NamedTuple

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.backend import Memory
from minphi.core.devices import get_backend
from minphi.core.dtypes import BFLOAT16, as_dtype
from minphi.core.meta import TensorMeta, dense_meta, gpu_device
from minphi.eager import dlpack
from minphi.eager.arrays import host_meta
from minphi.eager.tensor import Tensor


class Loan(NamedTuple):
    """Another library's array as a Tensor, and what its owner may do to it meanwhile."""

    tensor: Tensor
    stream: int | None = None  # the owner's, on a GPU
    has_unknown_writer: bool = False  # the owner may write to it on a stream that it does not name


def is_producer(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def is_on_host(producer: Any) -> bool:
    has_dlpack = hasattr(producer, "__dlpack_device__")
    return has_dlpack and producer.__dlpack_device__()[0] in dlpack.HOST_CODES


def borrow(producer: Any, where: str) -> Loan:
    if not hasattr(producer, "__dlpack__"):
        return _by_interface(producer, where)
    try:
        return _by_dlpack(producer, where)
    except (BufferError, RuntimeError, AttributeError) as error:
        raise TypeError(
            f"{where} is a {type(producer).__name__} that DLPack cannot share ({error}); "
            "pass a concrete array of real numbers on the CPU or one NVIDIA GPU"
        ) from error


def _by_dlpack(producer: Any, where: str) -> Loan:
    code, index = producer.__dlpack_device__()
    if code in dlpack.HOST_CODES:
        array = dlpack.consume(producer, None)
        return Loan(Tensor(host_meta(array, where), array))
    if code not in dlpack.CUDA_CODES:
        raise BufferError(f"its device type is {code}")
    backend: Any = get_backend(gpu_device(index))
    array = dlpack.consume(producer, backend.current_stream() or dlpack.LEGACY_STREAM)
    meta, writeable = host_meta(array, where)._replace(device=backend.device), array.flags.writeable
    memory = backend.shared(Memory(address_of(array), array), meta.span, writeable)
    return Loan(Tensor(meta, memory), has_unknown_writer=writeable)


def _by_interface(producer: Any, where: str) -> Loan:
    interface = producer.__cuda_array_interface__
    (pointer, is_read_only), typestr = interface["data"], interface["typestr"]
    if interface.get("mask") is not None:
        raise TypeError(f"{where} has a mask, which would be lost; pass the array without it")
    is_bfloat = np.dtype(typestr).kind == "V" and "bfloat16" in str(getattr(producer, "dtype", ""))
    dtype = BFLOAT16 if is_bfloat else as_dtype(typestr, where)
    if not np.dtype(typestr).isnative:
        raise TypeError(f"{where} is byte-swapped; pass a {dtype} array in native order")
    first_gpu: Any = get_backend("gpu")
    backend: Any = get_backend(gpu_device(first_gpu.index_holding(pointer)))
    meta = dense_meta(tuple(interface["shape"]), dtype, backend.device)
    meta = strided_as(meta, pointer, interface.get("strides") or meta.byte_strides(), where)
    memory = backend.shared(Memory(pointer or 0, producer), meta.span, not is_read_only)
    return Loan(Tensor(meta, memory), interface.get("stream"))


def strided_as(meta: TensorMeta, pointer: int | None, byte_strides: Any, where: str) -> TensorMeta:
    itemsize = meta.dtype.itemsize
    if any((step or 0) % itemsize for step in (pointer, *byte_strides)):
        raise TypeError(f"{where} has {meta.dtype} elements at unaligned addresses; pass a copy")
    return meta._replace(strides=tuple(step // itemsize for step in byte_strides))
