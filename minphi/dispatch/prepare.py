"""Every decision about a call, made from metadata: no device is opened and nothing runs."""

import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from minphi.core.attributes import Attributes
from minphi.core.devices import backend_name, import_plugin
from minphi.core.dtypes import DType, compute_dtype
from minphi.core.kernel import Kernel
from minphi.core.keys import KernelKey, Layout
from minphi.core.meta import BY_VALUE, HOST, TensorMeta, dense_meta, number_meta, strides_like
from minphi.core.op import Op
from minphi.core.selection import Selection, select
from minphi.dispatch.arguments import DEFAULT, Options
from minphi.dispatch.promotion import promote
from minphi.infermeta import Outputs, infer_outputs, traits

_TIES = {Layout.NCHW: 0, Layout.NHWC: 1, Layout.STRIDED: 2}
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


@dataclass(slots=True)
class Plan:
    """Where a kernel's meta differs from the call's, a cast, copy or transfer lies between."""

    op: Op
    attributes: Attributes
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
    is_buffered: bool = False  # the kernel writes temporaries, even if they are like the outputs

    @property
    def is_direct(self) -> bool:
        """Whether the kernel takes the call's own memory, with nothing between."""
        is_alike = self.inputs == self.kernel_inputs and self.outputs == self.kernel_outputs
        return is_alike and not self.is_buffered

    def conversions(self) -> Iterator[Conversion]:
        """What is done to the inputs before the kernel, then to the outputs after it."""
        names = self.op.inputs + self.op.outputs
        before, after = self.inputs + self.kernel_outputs, self.kernel_inputs + self.outputs
        for name, source, target in zip(names, before, after, strict=True):
            if source and target and source != target:
                yield Conversion(name, source, target)


@dataclass(slots=True)
class CheckedCall:
    """A valid call, and the kernel that it selects, if any."""

    op: Op
    inputs: Metas
    attributes: Attributes
    tensors: dict[str, TensorMeta]
    promoted: Collection[str]
    dtype: DType
    device: str
    results: Outputs
    selection: Selection


def prepare(op: Op, inputs: Metas, attributes: Attributes, options: Options = DEFAULT) -> Plan:
    """`inputs` may go on with the metas of `out=`, which play no part here."""
    return plan_call(check_call(op, inputs, attributes), options)


def check_call(op: Op, inputs: Metas, attributes: Attributes) -> CheckedCall:
    inputs = inputs[: len(op.inputs)]
    tensors = {name: meta for name, meta in zip(op.inputs, inputs, strict=True) if meta}
    for name in op.inputs:
        if name not in tensors and name not in op.optional:
            raise TypeError(f"{op.name}: {name} is None; pass an array or a number")

    deciding = traits(op).promoted
    promoted = {name: meta for name, meta in tensors.items() if name in deciding}
    if not any([meta.device for meta in promoted.values()]):  # numbers yield to the first tensor
        promoted |= list(tensors.items())[:1]
    dtype, device = promote(op.name, promoted), _device(op.name, tensors)
    results = infer_outputs(op, dtype, dict(zip(op.arguments, inputs + attributes, strict=True)))
    selection = _selection(op, device, dtype, tensors.values())
    return CheckedCall(op, inputs, attributes, tensors, promoted, dtype, device, results, selection)


def plan_call(call: CheckedCall, options: Options = DEFAULT) -> Plan:
    op, selection, dtype, device = call.op, call.selection, call.dtype, call.device
    kernel = selection.kernel
    if kernel is None:
        raise selection.no_kernel()

    kernel_device = HOST if selection.is_fallback else device
    planned, elementwise, layout = kernel.is_planned, kernel.is_elementwise, kernel.key.layout
    unread = op.no_need_buffer if planned else {*op.inputs} - {*op.kernel_arguments}
    as_is = layout is Layout.STRIDED

    def as_handed(name: str, meta: TensorMeta) -> TensorMeta:
        if name in unread:
            return meta
        is_host_scalar = not meta.shape and meta.device == HOST != kernel_device
        if elementwise and (is_host_scalar or meta.is_number):
            return number_meta(meta.dtype)
        wanted = dtype if name in call.promoted and not elementwise else meta.dtype
        if not planned and meta.is_number:
            wanted = compute_dtype(wanted)  # a number is not rounded to half
        is_placed = meta.device == kernel_device and meta.dtype == wanted
        if is_placed and (as_is or meta.is_stored_as(layout)):
            return meta
        return dense_meta(meta.shape, wanted, kernel_device, meta.layout if as_is else layout)

    # A gradient has its input's dtype, but a kernel that is handed promoted inputs writes one.
    writes_promoted = op.forward and traits(op).is_elementwise and not elementwise
    order = selection.key.layout if as_is else layout
    outputs: list[TensorMeta | None] = [None] * len(op.outputs)
    written = outputs.copy()
    for i, result in enumerate(call.results):
        if not result or (options.wanted and not options.wanted[i]):
            continue
        own = meta = dense_meta(*result, device, order)
        if type(nbytes := meta.nbytes) is int and nbytes > sys.maxsize:  # a symbol has no bound
            raise MemoryError(
                f"{op.name}: a result of shape {meta.shape} fits no memory; split the call"
            )
        if options.order:
            meta = _ordered(meta, options.order, call.tensors.values())
        outputs[i] = meta
        strides = meta.strides if elementwise and as_is else own.strides
        written_dtype = dtype if writes_promoted else meta.dtype
        written[i] = TensorMeta(meta.shape, strides, written_dtype, kernel_device)

    handed = [m and as_handed(name, m) for name, m in zip(op.inputs, call.inputs, strict=True)]
    return Plan(
        op, call.attributes, selection, kernel, dtype, device, kernel_device, unread,
        call.inputs, tuple(handed), tuple(written), tuple(outputs),
    )  # fmt: skip


def _selection(op: Op, device: str, dtype: DType, metas: Collection[TensorMeta]) -> Selection:
    """A call has its largest input's layout; NCHW wins a tie, then NHWC."""
    layouts = [meta.layout for meta in metas]
    layout = layouts[0]
    if layouts.count(layout) < len(layouts):
        layout = min(metas, key=lambda meta: (-meta.size, _TIES[meta.layout])).layout
    has_rank_four = 4 in [len(meta.shape) for meta in metas]
    if found := op.selections.get(question := (device, layout, dtype, has_rank_four)):
        return found
    key = KernelKey(backend_name(device), layout, dtype)
    import_plugin(key.backend)
    return op.selections.add(question, select(op.name, op.kernel_table, key, has_rank_four))


def _ordered(meta: TensorMeta, order: str, inputs: Collection[TensorMeta]) -> TensorMeta:
    if order == "C":
        return dense_meta(meta.shape, meta.dtype, meta.device)
    largest = max(inputs, key=lambda one: one.size)
    return meta._replace(strides=strides_like(meta.shape, largest))


def _device(op: str, tensors: dict[str, TensorMeta]) -> str:
    away = {m.device: name for name, m in tensors.items() if m.device not in (HOST, BY_VALUE)}
    if len(away) > 1:
        places = " and ".join(f"{name} is on {device}" for device, name in away.items())
        raise ValueError(f"{op}: {places}; move them to one device with .to()")
    return next(iter(away), HOST)
