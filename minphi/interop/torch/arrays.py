"""PyTorch's tensors, streams and allocator."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import torch

from minphi.backends.cpu import advise_huge_pages, array_over
from minphi.core.backend import Buffer, Memory
from minphi.core.dtypes import DTYPES, as_dtype
from minphi.core.meta import HOST, TensorMeta, device_index, gpu_device
from minphi.core.op import Array
from minphi.dispatch.arguments import Call, Target
from minphi.dispatch.libraries import Imported
from minphi.eager.tensor import Tensor
from minphi.interop.foreign import ForeignLibrary
from minphi.interop.torch import private

TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
_OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_MAPPED_BYTES = 32 << 20  # from here on, the C library maps fresh pages for each allocation


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):  # type: ignore[misc]
    """Caught by a handler that was written for either library."""


class _ReadOnly(Memory):
    writeable = False  # since a write to a copy would not reach the caller


class TorchArrays(ForeignLibrary):
    array_type = torch.Tensor
    keys = dict.fromkeys((torch.Tensor, torch.nn.Parameter), private.tensor_key)

    def describe(self, array: Array, where: str) -> TensorMeta:
        if array.layout != torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else array.layout
            raise TypeError(f"{where} is a {kind} tensor; pass a dense one")
        is_gpu = array.is_cuda and not torch.version.hip
        if not (array.is_cpu or is_gpu or array.is_meta):
            raise TypeError(f"{where} is on {array.device}; move it to the CPU or an NVIDIA GPU")
        dtype = as_dtype(_OUR_DTYPES.get(array.dtype, array.dtype), where)
        device = gpu_device(array.device.index) if is_gpu else HOST
        return TensorMeta(tuple(array.shape), array.stride(), dtype, device)

    def address(self, meta: TensorMeta) -> str:
        return "{}.data_ptr()"

    def allocator(self, meta: TensorMeta) -> Callable[[], Array]:
        empty = _empty_strided(meta.device)
        allocate = partial(empty, meta.shape, meta.strides, TORCH_DTYPES[meta.dtype])
        if meta.device != HOST or (nbytes := meta.nbytes) < _MAPPED_BYTES:
            return allocate

        def allocate_large() -> Array:
            advise_huge_pages((tensor := allocate()).data_ptr(), nbytes)
            return tensor

        return allocate_large

    def stream(self, device: str) -> Callable[[], int]:
        return private.stream_reader(device_index(device))

    def buffer_reader(self, meta: TensorMeta) -> Callable[[Array], Buffer]:
        """Not by `.numpy()`, after which the tensor could never be resized."""

        def read(array: Array) -> Buffer:
            memory = Memory(array.data_ptr(), array.untyped_storage())
            return array_over(memory, meta) if meta.device == HOST else memory

        return read

    def imported(self, array: Array, where: str) -> Imported:
        if self.records_ops(array):
            raise TypeError(
                f"{where} is a torch tensor that autograd or a transform is following, which would "
                "lose it here; make the first array a torch tensor, or pass its .detach()"
            )
        meta = self.describe(array, where)
        if array.is_neg() or private.is_zero_tensor(array):  # its memory does not hold its values
            imported = self.imported(copy := array.clone(), where)
            tensor, memory = imported.operand, _ReadOnly(copy.data_ptr(), copy)
            tensor._buffer = array_over(memory, tensor._meta) if copy.is_cpu else memory
            return imported
        check_memory(array, meta, where)
        return super().imported(array, where)

    def wrap(self, tensor: Tensor) -> Array:
        is_reversed = any(step < 0 for step in tensor._meta.strides)  # which torch cannot hold
        return torch.from_dlpack(tensor._as(tensor.device, tensor.dtype, copy=is_reversed))

    def records_ops(self, array: Array) -> bool:
        if array.requires_grad and torch.is_grad_enabled():
            return True
        return is_abstract(array) or has_tangent(array) or private.is_jit_tracing()

    def check_target(self, array: Array, target: Target) -> None:
        if array.is_inference() and not torch.is_inference_mode_enabled():
            remedy = "update it under torch.inference_mode()"
            raise target.error(RuntimeError, "is an inference tensor", remedy)
        if array.requires_grad and torch.is_grad_enabled():
            base = array if array.is_leaf else private.base_of(array)
            if base.is_leaf and base.requires_grad:
                problem = f"is {'a view of ' * (base is not array)}a leaf tensor that requires grad"
                raise target.error(RuntimeError, problem, "update it under torch.no_grad()")

    note_written = note_all_written = staticmethod(torch.autograd.graph.increment_version)
    list_reader = staticmethod(private.list_reader)

    def version(self, array: Array) -> Callable[[], int]:
        return partial(private.version, array)

    def placement(self, array: Array) -> object:
        return array.data_ptr(), array.shape, array.stride()

    def liveness(self, array: Array) -> Callable[[], bool]:
        storage = array.untyped_storage()
        address, nbytes = storage.data_ptr(), storage.nbytes()
        return lambda: storage.data_ptr() == address and storage.nbytes() >= nbytes

    def allocate(self, meta: TensorMeta) -> Array:
        try:
            return self.allocator(meta)()
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "allocate" in str(error):
                message = f"cannot allocate {meta.nbytes:,} bytes on {meta.device}"
                raise OutOfMemoryError(message) from None
            raise


@cache  # one for each device
def _empty_strided(device: str) -> Callable[..., Array]:
    if device == HOST or torch.cuda.device_count() == 1:
        return private.quick_empty("cpu" if device == HOST else "cuda")
    place = torch.device("cuda", device_index(device))
    return lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device=place)


def check_memory(array: Array, meta: TensorMeta, where: str) -> None:
    """A storage can be freed or shrunk under its tensors, as sharded training does."""
    storage = array.untyped_storage()
    needed = array.storage_offset() * meta.dtype.itemsize + meta.byte_span()[1]
    if meta.size and (storage.nbytes() < needed or not storage.data_ptr()):
        raise ValueError(
            f"{where} is a {meta} tensor with no memory for its elements (its storage has "
            f"{storage.nbytes():,} bytes); pass one that has values"
        )


def is_abstract(array: Array) -> bool:
    """Whether it has no memory to read: it is fake, on the meta device, or a wrapper."""
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return True
    return bool(array.is_meta or private.is_wrapped(array))


def needs_grad(operands: Iterable[Array]) -> bool:
    """Whether autograd would record a call on them."""
    return torch.is_grad_enabled() and any([getattr(o, "requires_grad", False) for o in operands])


def has_tangent(array: Array) -> bool:
    if private.is_below_autograd():  # as in a dispatch mode, where torch would fail an assertion
        return False
    return torch.autograd.forward_ad.unpack_dual(array).tangent is not None


def with_plain_numbers(call: Call) -> Call:
    """For describing its operands: a zero stands for each symbolic number."""
    zeros = {torch.SymInt: 0, torch.SymFloat: 0.0}
    return call._replace(operands=tuple([zeros.get(type(one), one) for one in call.operands]))
