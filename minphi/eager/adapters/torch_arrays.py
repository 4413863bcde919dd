"""PyTorch's tensors as metas and buffers, and its streams and allocator."""

from typing import Any

import torch

from minphi.backends.cpu import array_over
from minphi.core.backend import Buffer, Memory
from minphi.core.dtypes import DTYPES, as_dtype
from minphi.core.meta import HOST, TensorMeta, device_index, gpu_device
from minphi.eager.adapters.in_memory import InMemoryAdapter
from minphi.eager.producers import Loan
from minphi.eager.tensor import Tensor

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in DTYPES.items()}
_OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
# The public `current_stream` builds an object, which takes as long as a launch.
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):  # type: ignore[misc]
    """Caught by a handler that was written for either library."""


class _Copy(Memory):
    writeable = False  # since a write would not reach the caller


def torch_device(device: str) -> Any:
    return torch.device("cpu") if device == HOST else torch.device("cuda", device_index(device))


class TorchArrays(InMemoryAdapter):
    def describe(self, array: Any, where: str) -> TensorMeta:
        if array.layout != torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else array.layout
            raise TypeError(f"{where} is a {kind} tensor; pass a dense one")
        device = array.device
        if device.type not in ("cpu", "cuda", "meta") or (array.is_cuda and torch.version.hip):
            raise TypeError(f"{where} is on {device}; move it to the CPU or an NVIDIA GPU")
        dtype = as_dtype(_OUR_DTYPES.get(array.dtype, array.dtype), where)
        place = gpu_device(device.index) if device.type == "cuda" else HOST
        return TensorMeta(tuple(array.shape), array.stride(), dtype, place)

    def borrow(self, array: Any, where: str) -> Loan:
        kind = Memory
        if self.records_ops(array):
            raise TypeError(
                f"{where} is a torch tensor that autograd or a transform is following, which would "
                "lose it here; make the first array a torch tensor, or pass its .detach()"
            )
        if array.is_neg() or array._is_zerotensor():  # its memory does not hold its values
            array, kind = array.clone(), _Copy
        meta = self.describe(array, where)
        if meta.size and not array.untyped_storage().data_ptr():
            raise ValueError(f"{where} is a {meta} tensor with no memory; pass one that has values")
        tensor = Tensor(meta, self.buffer(array, meta, kind))
        return Loan(tensor, None if meta.device == HOST else self.stream(meta.device))

    def is_on_host(self, array: Any) -> bool:
        return not array.is_cuda

    def records_ops(self, array: Any) -> bool:
        if array.requires_grad and torch.is_grad_enabled():
            return True
        return is_abstract(array) or has_tangent(array) or torch._C._is_tracing()

    def note_written(self, array: Any) -> None:
        torch.autograd.graph.increment_version(array)

    def version(self, array: Any) -> int:
        return 0 if array.is_inference() else int(array._version)

    def placement(self, array: Any) -> object:
        return array.data_ptr(), array.shape, array.stride()

    def buffer(self, array: Any, meta: TensorMeta, kind: type[Memory] = Memory) -> Buffer:
        """Not by `.numpy()`, after which the tensor could never be resized."""
        memory = kind(array.data_ptr(), array.untyped_storage())
        return array_over(memory, meta) if meta.device == HOST else memory

    def empty(self, meta: TensorMeta) -> Any:
        dtype, device = TORCH_DTYPES[meta.dtype], torch_device(meta.device)
        try:
            return torch.empty_strided(meta.shape, meta.strides, dtype=dtype, device=device)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "allocate" in str(error):
                message = f"cannot allocate {meta.nbytes:,} bytes on {meta.device}"
                raise OutOfMemoryError(message) from None
            raise

    def wrap(self, tensor: Tensor) -> Any:
        is_reversed = any(step < 0 for step in tensor._meta.strides)  # which torch cannot hold
        return torch.from_dlpack(tensor._as(tensor.device, tensor.dtype, copy=is_reversed))

    def stream(self, device: str) -> int:
        assert raw_stream
        return int(raw_stream(device_index(device)))

    def allocate(self, device: str, nbytes: int) -> Memory:
        block = self.empty(TensorMeta((nbytes,), (1,), DTYPES["uint8"], device))
        return Memory(block.data_ptr(), block)


def is_abstract(array: Any) -> bool:
    """Whether it has no memory to read: it is fake, on the meta device, or a wrapper."""
    if (
        type(array) not in PLAIN
        and type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        return True
    return bool(array.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(array))


def has_tangent(array: Any) -> bool:
    return torch.autograd.forward_ad.unpack_dual(array).tangent is not None
