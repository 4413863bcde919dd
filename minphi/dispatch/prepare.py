"""Every decision about a call, made from metadata: no device is opened and nothing runs."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from minphi.core.devices import backend_name
from minphi.core.dtypes import DType, compute_dtype
from minphi.core.kernel import Kernel, PlannedKernel
from minphi.core.keys import KernelKey, Layout
from minphi.core.meta import HOST, TensorMeta, dense_meta, number_meta
from minphi.core.opdef import OpDef
from minphi.dispatch.promotion import promote
from minphi.dispatch.selection import Selection, select
from minphi.infermeta import RULES, InferContext

Metas = tuple[TensorMeta | None, ...]


@dataclass(frozen=True)
class Plan:
    """Where a kernel's meta differs from the call's, a cast, copy or transfer lies between."""

    op: OpDef
    attributes: tuple[Any, ...]
    selection: Selection
    kernel: Kernel
    dtype: DType
    device: str  # of the results
    kernel_device: str
    inputs: Metas
    kernel_inputs: Metas
    kernel_outputs: Metas
    outputs: Metas


def prepare(
    op: OpDef, inputs: Metas, attributes: tuple[Any, ...], wanted: tuple[bool, ...] | None = None
) -> Plan:
    tensors = {name: meta for name, meta in zip(op.inputs, inputs, strict=True) if meta}
    for name in op.inputs:
        if name not in tensors and name not in op.optional:
            raise TypeError(f"{op.name}: {name} is None; pass an array or a number")

    rule = RULES[op.infer_meta]
    promoted = {n: m for n, m in tensors.items() if rule.promotes_all or n in op.dtype_from}
    if all(meta.is_number for meta in promoted.values()):  # they yield to the first tensor
        promoted |= list(tensors.items())[:1]
    dtype, device = promote(op.name, promoted), _device(op.name, tensors)
    arguments = dict(zip(op.arguments, inputs + attributes, strict=True))
    results = rule.infer(
        InferContext(op.name, dtype, tensors), *(arguments[name] for name in op.infer_meta_params)
    )

    key = KernelKey(backend_name(device), _layout(tensors.values()), dtype)
    selection = select(op.name, key, any(len(meta.shape) == 4 for meta in tensors.values()))
    kernel = selection.kernel
    if kernel is None:
        raise selection.no_kernel()

    kernel_device = HOST if selection.is_fallback else device
    planned, elementwise = isinstance(kernel.load(), PlannedKernel), kernel.is_elementwise
    unread = op.no_need_buffer if planned else ()

    def as_handed(name: str, meta: TensorMeta) -> TensorMeta:
        if name in unread:
            return meta
        host_scalar = not meta.shape and meta.device == HOST != kernel_device
        if elementwise and (meta.is_number or host_scalar):
            return number_meta(meta.dtype)
        wanted_dtype = dtype if name in promoted and not elementwise else meta.dtype
        if meta.is_number and not planned:
            wanted_dtype = compute_dtype(wanted_dtype)  # a number is not rounded to half
        return _in_layout(meta, wanted_dtype, kernel_device, kernel.key.layout)

    order = key.layout if kernel.key.layout == Layout.STRIDED else kernel.key.layout
    outputs: list[TensorMeta | None] = []
    kernel_outputs: list[TensorMeta | None] = []
    for (shape, out_dtype), keep in zip(results, wanted or [True] * len(results), strict=True):
        meta = dense_meta(shape, out_dtype, device, order)
        if keep and meta.size * out_dtype.itemsize > sys.maxsize:
            raise MemoryError(
                f"{op.name}: a result of shape {shape} fits no memory; split the call"
            )
        # A gradient has its input's dtype, but a kernel that is handed promoted inputs writes one.
        written = dtype if rule.promotes_all and not elementwise else out_dtype
        outputs.append(meta if keep else None)
        kernel_outputs.append(meta._replace(dtype=written, device=kernel_device) if keep else None)

    return Plan(
        op=op,
        attributes=attributes,
        selection=selection,
        kernel=kernel,
        dtype=dtype,
        device=device,
        kernel_device=kernel_device,
        inputs=inputs,
        kernel_inputs=tuple(as_handed(n, tensors[n]) if n in tensors else None for n in op.inputs),
        kernel_outputs=tuple(kernel_outputs),
        outputs=tuple(outputs),
    )


def _device(op: str, tensors: dict[str, TensorMeta]) -> str:
    away = {m.device: name for name, m in tensors.items() if m.device != HOST and not m.is_number}
    if len(away) > 1:
        places = " and ".join(f"{name} is on {device}" for device, name in away.items())
        raise ValueError(f"{op}: {places}; move them to one device with .to()")
    return next(iter(away), HOST)


def _layout(metas: Iterable[TensorMeta]) -> Layout:
    """The largest input's; NCHW wins a tie, then NHWC."""
    return min(metas, key=lambda meta: (-meta.size, list(Layout).index(meta.layout))).layout


def _in_layout(meta: TensorMeta, dtype: DType, device: str, layout: Layout) -> TensorMeta:
    as_is = layout == Layout.STRIDED
    if (meta.dtype, meta.device) == (dtype, device) and (as_is or meta.is_stored_as(layout)):
        return meta
    return dense_meta(meta.shape, dtype, device, meta.layout if as_is else layout)
