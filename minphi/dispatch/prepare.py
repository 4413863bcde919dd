"""Every decision about a call, made from metadata: no device is opened and nothing runs."""

import sys
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from minphi.core.devices import backend_name, import_plugin
from minphi.core.dtypes import DType, compute_dtype
from minphi.core.kernel import Kernel
from minphi.core.keys import KernelKey, Layout
from minphi.core.meta import HOST, TensorMeta, dense_meta, number_meta
from minphi.core.opdef import OpDef
from minphi.dispatch.promotion import promote
from minphi.dispatch.selection import Selection, select
from minphi.infermeta import Outputs, infer_outputs, is_elementwise, promoted_inputs

Metas = tuple[TensorMeta | None, ...]


class Conversion(NamedTuple):
    name: str
    source: TensorMeta
    target: TensorMeta

    @property
    def nbytes(self) -> int:
        return 0 if self.source.is_number or self.target.is_number else self.target.nbytes

    def __str__(self) -> str:
        source, target = self.source, self.target
        if target.is_number:
            return "pass by value"
        if source.is_number:
            return f"make a 0-d {target.dtype} tensor on {target.device}"
        fields = {"transfer": "device", "cast": "dtype", "copy": "layout"}
        changes = [(verb, getattr(source, f), getattr(target, f)) for verb, f in fields.items()]
        return ", ".join(f"{verb} {old} -> {new}" for verb, old, new in changes if old != new)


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
    unread: Collection[str]  # inputs whose data the kernel never sees
    inputs: Metas
    kernel_inputs: Metas
    kernel_outputs: Metas
    outputs: Metas

    def conversions(self) -> Iterator[Conversion]:
        """What is done to the inputs before the kernel, then to the outputs after it."""
        names = self.op.inputs + self.op.outputs
        before, after = self.inputs + self.kernel_outputs, self.kernel_inputs + self.outputs
        for name, source, target in zip(names, before, after, strict=True):
            if source and target and source != target:
                yield Conversion(name, source, target)


@dataclass(frozen=True)
class Call:
    """A valid call, and the kernel that it selects, if any."""

    op: OpDef
    inputs: Metas
    attributes: tuple[Any, ...]
    tensors: dict[str, TensorMeta]
    promoted: Collection[str]
    dtype: DType
    device: str
    results: Outputs
    selection: Selection


def prepare(
    op: OpDef, inputs: Metas, attributes: tuple[Any, ...], wanted: tuple[bool, ...] | None = None
) -> Plan:
    return plan_call(check_call(op, inputs, attributes), wanted)


def check_call(op: OpDef, inputs: Metas, attributes: tuple[Any, ...]) -> Call:
    op.check_count(len(inputs), len(op.inputs))
    op.check_count(len(attributes), len(op.attributes))
    tensors = {name: meta for name, meta in zip(op.inputs, inputs, strict=True) if meta}
    for name in op.inputs:
        if name not in tensors and name not in op.optional:
            raise TypeError(f"{op.name}: {name} is None; pass an array or a number")

    deciding = promoted_inputs(op)
    promoted = {name: meta for name, meta in tensors.items() if name in deciding}
    if all(meta.is_number for meta in promoted.values()):  # they yield to the first tensor
        promoted |= list(tensors.items())[:1]
    dtype, device = promote(op.name, promoted), _device(op.name, tensors)
    results = infer_outputs(op, dtype, dict(zip(op.arguments, inputs + attributes, strict=True)))

    key = KernelKey(backend_name(device), _layout(tensors.values()), dtype)
    import_plugin(key.backend)
    selection = select(op.name, key, any(len(meta.shape) == 4 for meta in tensors.values()))
    return Call(op, inputs, attributes, tensors, promoted, dtype, device, results, selection)


def plan_call(call: Call, wanted: tuple[bool, ...] | None = None) -> Plan:
    op, selection, dtype, device = call.op, call.selection, call.dtype, call.device
    kernel = selection.kernel
    if kernel is None:
        raise selection.no_kernel()

    kernel_device = HOST if selection.is_fallback else device
    planned, elementwise = kernel.is_planned, kernel.is_elementwise
    unread = op.no_need_buffer if planned else {*op.inputs} - {*op.kernel_arguments}

    def as_handed(name: str, meta: TensorMeta) -> TensorMeta:
        if name in unread:
            return meta
        host_scalar = not meta.shape and meta.device == HOST != kernel_device
        if elementwise and (meta.is_number or host_scalar):
            return number_meta(meta.dtype)
        wanted_dtype = dtype if name in call.promoted and not elementwise else meta.dtype
        if meta.is_number and not planned:
            wanted_dtype = compute_dtype(wanted_dtype)  # a number is not rounded to half
        return _in_layout(meta, wanted_dtype, kernel_device, kernel.key.layout)

    order = selection.key.layout if kernel.key.layout == Layout.STRIDED else kernel.key.layout
    # A gradient has its input's dtype, but a kernel that is handed promoted inputs writes one.
    writes_promoted = op.forward and is_elementwise(op) and not elementwise
    outputs: list[TensorMeta | None] = []
    for result, keep in zip(call.results, wanted or [True] * len(op.outputs), strict=True):
        outputs.append(meta := dense_meta(*result, device, order) if result and keep else None)
        if meta and meta.nbytes > sys.maxsize:
            raise MemoryError(
                f"{op.name}: a result of shape {meta.shape} fits no memory; split the call"
            )

    def as_written(meta: TensorMeta) -> TensorMeta:
        return meta._replace(dtype=dtype if writes_promoted else meta.dtype, device=kernel_device)

    return Plan(
        op=op,
        attributes=call.attributes,
        selection=selection,
        kernel=kernel,
        dtype=dtype,
        device=device,
        kernel_device=kernel_device,
        unread=unread,
        inputs=call.inputs,
        kernel_inputs=tuple(
            m and as_handed(n, m) for n, m in zip(op.inputs, call.inputs, strict=True)
        ),
        kernel_outputs=tuple(meta and as_written(meta) for meta in outputs),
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
