"""What an op accepts as an operand, and its plain form: a Tensor, a NumPy array or a number."""

from typing import Any

import numpy as np

from minphi.core.backend import is_writeable
from minphi.core.devices import get_backend
from minphi.core.errors import DeviceError
from minphi.core.meta import TensorMeta
from minphi.core.opdef import OpDef
from minphi.dispatch.inplace import overlaps_itself, self_overlap_error
from minphi.dispatch.prepare import Metas
from minphi.eager.arrays import host_array
from minphi.eager.foreign import adapter_of, borrow, is_foreign
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import Tensor
from minphi.eager.tracing import Traced, buffer_of, meta_of


def is_operand(value: Any) -> bool:
    """Whether it is meant as an array or a number, as opposed to an option."""
    return isinstance(value, int | float | list) or hasattr(value, "__array__") or is_foreign(value)


def plain_operand(operand: Any, where: str) -> Any:
    if operand is None or type(operand) is Tensor or isinstance(operand, Traced):
        return operand
    if isinstance(operand, Tensor):
        return Tensor(operand._meta, operand._buffer)
    if isinstance(operand, int | float) and not isinstance(operand, np.generic):
        return int(operand) if isinstance(operand, int) else float(operand)
    return _lasting_view(operand, where) if is_foreign(operand) else host_array(operand, where)


def _lasting_view(array: Any, where: str) -> Tensor:
    """A Tensor for our own stream, which first waits for the work that the owner has queued."""
    tensor, stream, _ = borrow(array, where)
    backend: Any = get_backend(tensor.device)
    if stream is None or backend.is_current(stream):
        return tensor
    if backend.stream(stream).is_capturing():
        raise DeviceError(f"{where} is on a stream under graph capture; call ops on it directly")
    backend.follow(stream)
    tensor._share()
    return tensor


Tensor._view = lambda data, where: _lasting_view(data, where) if is_foreign(data) else data


def describe(operand: Any, where: str) -> TensorMeta:
    """An operand's meta. Nothing is computed."""
    if isinstance(operand, TensorSpec):
        return operand._meta
    adapter = adapter_of(operand)
    if adapter:
        return adapter.describe(operand, where)
    return meta_of(plain_operand(operand, where), where)


def metas_of(op: OpDef, operands: tuple[Any, ...]) -> Metas:
    op.check_count(len(operands), len(op.inputs))
    pairs = zip(operands, op.labels, strict=True)
    return tuple(None if operand is None else describe(operand, where) for operand, where in pairs)


def check_target(op: OpDef, target: Any) -> None:
    if isinstance(target, Traced):
        if not target._meta.is_number:
            return
        target = 0.0
    if is_foreign(target):
        return  # it is checked as a Tensor
    if not isinstance(target, Tensor | np.ndarray):
        raise TypeError(
            f"{op.name}_: {op.inplace} is a {type(target).__name__}, which cannot be written to; "
            f"pass an array, or use {op.name}"
        )
    if isinstance(target, np.ndarray) and overlaps_itself(
        target.shape, target.strides, target.itemsize
    ):
        raise self_overlap_error(op.name, op.inplace, target.shape)
    if not is_writeable(buffer_of(target)):
        raise read_only_error(op)


def read_only_error(op: OpDef) -> ValueError:
    return ValueError(f"{op.name}_: {op.inplace} is read-only; copy it, or use {op.name}")
