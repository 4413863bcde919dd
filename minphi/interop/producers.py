"""Any producer of DLPack or the CUDA array interface. It is read as a Tensor, without a copy."""

import numpy as np

from minphi.backends import dlpack
from minphi.backends.cpu import address_of
from minphi.backends.cuda.install import gpu_backend, gpu_holding
from minphi.core.backend import Memory
from minphi.core.dtypes import BFLOAT16, as_dtype
from minphi.core.meta import TensorMeta, dense_meta, gpu_device
from minphi.core.op import Array
from minphi.dispatch.host_arrays import host_meta
from minphi.dispatch.libraries import Imported
from minphi.eager.tensor import Tensor
from minphi.interop.foreign import ForeignLibrary, strided_as


class _Producers(ForeignLibrary):
    array_type = Tensor

    def describe(self, array: Array, where: str) -> TensorMeta:
        return self.plain(array, where)._meta

    def key(self, array: Array) -> object:
        return self, self.is_on_host(array)

    def is_on_host(self, array: Array) -> bool:
        has_dlpack = hasattr(array, "__dlpack_device__")
        return has_dlpack and array.__dlpack_device__()[0] in dlpack.HOST_CODES

    def imported(self, array: Array, where: str) -> Imported:
        if not hasattr(array, "__dlpack__"):
            return _by_interface(array, where)
        try:
            return _by_dlpack(array, where)
        except (BufferError, RuntimeError, AttributeError) as error:
            raise TypeError(
                f"{where} is a {type(array).__name__} that DLPack cannot share ({error}); "
                "pass a concrete array of real numbers on the CPU or one NVIDIA GPU"
            ) from error


PRODUCERS = _Producers()


def _by_dlpack(producer: Array, where: str) -> Imported:
    code, index = producer.__dlpack_device__()
    if code in dlpack.HOST_CODES:
        array = dlpack.consume(producer, None)
        return Imported(Tensor(host_meta(array, where), array))
    if code not in dlpack.CUDA_CODES:
        raise BufferError(f"its device type is {code}")
    backend = gpu_backend(gpu_device(index))
    array = dlpack.consume(producer, backend.current_stream() or dlpack.LEGACY_STREAM)
    meta, writeable = host_meta(array, where)._replace(device=backend.device), array.flags.writeable
    memory = backend.shared(Memory(address_of(array), array), meta.span, writeable)
    return Imported(Tensor(meta, memory), needs_sync=writeable)


def _by_interface(producer: Array, where: str) -> Imported:
    interface = producer.__cuda_array_interface__
    (pointer, is_read_only), typestr = interface["data"], interface["typestr"]
    if interface.get("mask") is not None:
        raise TypeError(f"{where} has a mask, which would be lost; pass the array without it")
    is_bfloat = np.dtype(typestr).kind == "V" and "bfloat16" in str(getattr(producer, "dtype", ""))
    dtype = BFLOAT16 if is_bfloat else as_dtype(typestr, where)
    if not np.dtype(typestr).isnative:
        raise TypeError(f"{where} is byte-swapped; pass a {dtype} array in native order")
    backend = gpu_holding(pointer)
    meta = dense_meta(tuple(interface["shape"]), dtype, backend.device)
    meta = strided_as(meta, pointer or 0, interface.get("strides") or meta.byte_strides(), where)
    stream = interface.get("stream")
    memory = backend.shared(Memory(pointer or 0, producer), meta.span, not is_read_only, stream)
    return Imported(Tensor(meta, memory), stream)
