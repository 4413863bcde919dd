"""Every decision about a call, made from metadata: no device is opened and nothing runs."""

import math
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from minphi.core import tuned
from minphi.core.attributes import Attributes
from minphi.core.backend import Backend
from minphi.core.conditions import is_symbolic
from minphi.core.devices import backend_name, device_model, import_plugin
from minphi.core.dtypes import FLOATS, DType, compute_dtype
from minphi.core.kernel import Kernel, PlannedKernel, Signature, Usage
from minphi.core.keys import KernelKey, Layout
from minphi.core.meta import BY_VALUE, HOST, TensorMeta, dense_meta, number_meta, strides_like
from minphi.core.modes import current_mode
from minphi.core.op import BUILT_IN, Op
from minphi.core.selection import Request, Selection, select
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

    call: "CheckedCall"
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
    is_checked: bool = False  # for NaNs and infinities, which needs them too

    @property
    def is_direct(self) -> bool:
        """Whether the kernel takes the call's own memory, with nothing between."""
        is_alike = self.inputs == self.kernel_inputs and self.outputs == self.kernel_outputs
        return is_alike and not (self.is_buffered or self.is_checked)

    def signature(self, backend: Backend | None = None) -> Signature:
        inputs, integers = self.kernel_inputs, self.call.integers
        op, attributes, outputs = self.op, self.attributes, self.kernel_outputs
        return _signature(op, inputs, attributes, outputs, self.dtype, integers, backend)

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
    promoted: Collection[str]  # the tensors that a plain kernel gets in its key's dtype
    integers: frozenset[str]
    dtype: DType
    device: str
    results: Outputs
    selection: Selection


def prepare(op: Op, inputs: Metas, attributes: Attributes, options: Options = DEFAULT) -> Plan:
    """`inputs` may go on with the metas of `out=`, which play no part here."""
    return plan_call(check_call(op, inputs, attributes, options.dtype), options)


def check_call(
    op: Op, inputs: Metas, attributes: Attributes, fixed: DType | None = None
) -> CheckedCall:
    inputs = inputs[: len(op.inputs)]
    tensors = {name: meta for name, meta in zip(op.inputs, inputs, strict=True) if meta}
    for name in op.inputs:
        if name not in tensors and name not in op.optional:
            raise TypeError(f"{op.name}: {name} is None; pass an array or a number")
    if not tensors:
        raise TypeError(f"{op.name}: every operand is None; pass at least one array or number")

    (dtypes, promoted, integers), device = promote(op, tensors), _device(op.name, tensors)
    arguments = dict(zip(op.arguments, inputs + attributes, strict=True))
    for dtype in dtypes if fixed is None else (fixed,):
        results = infer_outputs(op, dtype, arguments)
        if (selection := _selection(op, device, dtype, tensors.values(), arguments)).kernel:
            break
    if integers and dtype in FLOATS and op.origin != BUILT_IN:  # as the user's formula gets them
        promoted = {name: meta for name, meta in promoted.items() if name not in integers}
    return CheckedCall(
        op, inputs, attributes, tensors, promoted, integers, dtype, device, results, selection
    )


def plan_call(call: CheckedCall, options: Options = DEFAULT) -> Plan:
    op, selection, dtype, device = call.op, call.selection, call.dtype, call.device
    kernel = selection.kernel
    if kernel is None:
        raise selection.no_kernel()

    kernel_device = HOST if selection.is_fallback else device
    planned, elementwise, layout = kernel.is_planned, kernel.is_elementwise, kernel.key.layout
    unread = op.no_need_buffer if planned else {*op.inputs} - {*op.kernel_arguments}
    as_is, wanted = layout is Layout.STRIDED, options.wanted or (True,) * len(op.outputs)
    if op.forward and kernel.function and planned:
        wanted = tuple([bool(a and b) for a, b in zip(wanted, call.results, strict=True)])
        if usage := usage_of(op, call.inputs, call.attributes, wanted, kernel):
            unread = {*op.inputs} - usage.reads if op.is_derived else unread
            if not selection.passed:  # a kernel that hands over has its outputs already
                wanted = tuple([a and b for a, b in zip(wanted, usage.gives, strict=True)])

    def as_handed(name: str, meta: TensorMeta) -> TensorMeta:
        if name in unread:
            return meta
        is_host_scalar = not meta.shape and meta.device == HOST != kernel_device
        if elementwise and (is_host_scalar or meta.is_number):
            return number_meta(meta.dtype)
        is_cast = name in call.promoted or name in op.cast_inputs
        handed = dtype if is_cast and not elementwise else meta.dtype
        if not planned and meta.is_number:
            handed = compute_dtype(handed)  # a number is not rounded to half
        is_placed = meta.device == kernel_device and meta.dtype == handed
        if is_placed and (as_is or meta.is_stored_as(layout)):
            return meta
        return dense_meta(meta.shape, handed, kernel_device, meta.layout if as_is else layout)

    # A gradient has its input's dtype, but a kernel that is handed promoted inputs writes one.
    writes_promoted = (
        op.forward and (op.is_derived or traits(op).is_elementwise) and not elementwise
    )
    order = selection.key.layout if as_is else layout
    outputs: list[TensorMeta | None] = [None] * len(op.outputs)
    written = outputs.copy()
    for i, result in enumerate(call.results):
        if not (result and wanted[i]):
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
        call, op, call.attributes, selection, kernel, dtype, device, kernel_device, unread,
        call.inputs, tuple(handed), tuple(written), tuple(outputs),
    )  # fmt: skip


def usage_of(
    op: Op, inputs: Metas, attributes: Attributes, wanted: tuple[bool, ...], kernel: Kernel
) -> Usage | None:
    """What a gradient's kernel reads and gives. Of the inputs, only the dtypes matter."""
    tensors = {name: meta for name, meta in zip(op.inputs, inputs, strict=True) if meta}
    dtypes, _, integers = promote(op, tensors)
    outputs = tuple([number_meta(dtypes[-1]) if flag else None for flag in wanted])
    signature = _signature(op, inputs, attributes, outputs, dtypes[-1], integers)
    return cast(PlannedKernel, kernel.load()).usage(signature)


def _signature(
    op: Op, inputs: Metas, attributes: Attributes, outputs: Metas, dtype: DType,
    integers: frozenset[str], backend: Backend | None = None,
) -> Signature:  # fmt: skip
    pairs = zip(op.attributes, attributes, strict=True)
    values = {a.name: math.nan if a.is_float and v is not None else v for a, v in pairs}
    named = dict(zip(op.inputs, inputs, strict=True))
    return Signature(cast(Backend, backend), dtype, named, values, outputs, integers)


def plan_following(plan: Plan) -> Plan:
    """The next kernel's plan, on the inputs and outputs that this one was handed."""
    call = replace(plan.call, inputs=plan.kernel_inputs, selection=plan.selection.following())
    wanted = tuple(meta is not None for meta in plan.kernel_outputs)
    following = plan_call(call, Options(wanted))
    if following.kernel.is_elementwise and following.kernel_device == plan.kernel_device:
        following.kernel_outputs = plan.kernel_outputs
    # A number has been made a tensor by now, but is still not to be rounded to half.
    forms = zip(plan.call.inputs, plan.kernel_inputs, following.kernel_inputs, strict=True)
    following.kernel_inputs = tuple(
        new._replace(dtype=old.dtype) if given and given.is_number and old and new else new
        for given, old, new in forms
    )
    following.call, following.outputs = plan.call, plan.kernel_outputs
    return following


def deciding_arguments(op: Op) -> frozenset[str]:
    """Those whose values the shape rule or a user's condition reads."""
    if (deciding := op.deciding) is None:
        kernels = op.kernels
        conditions = [c for kernel in kernels for c in (kernel.when, kernel.default_when) if c]
        deciding = traits(op).read.union(*[c.reads(op.arguments) for c in conditions])
        op.deciding = deciding if kernels is op.kernels else None  # another thread may register
    return deciding


def _selection(
    op: Op,
    device: str,
    dtype: DType,
    metas: Collection[TensorMeta],
    arguments: Mapping[str, object],
) -> Selection:
    """A call has its largest input's layout; NCHW wins a tie, then NHWC."""
    layouts = [meta.layout for meta in metas]
    layout = layouts[0]
    if layouts.count(layout) < len(layouts):
        layout = min(metas, key=lambda meta: (-meta.size, _TIES[meta.layout])).layout
    has_rank_four = 4 in [len(meta.shape) for meta in metas]
    selections, mode, entries = op.selections, current_mode(), tuned.entries_for(op.name)
    question = device, layout, dtype, has_rank_four
    if not (mode or entries) and (found := selections.get(question)):
        return found
    key = KernelKey(backend_name(device), layout, dtype)
    import_plugin(key.backend)
    preferred, winner = dict(mode.preferred).get(op.name, "") if mode else "", ""
    if entries and not is_symbolic(arguments):
        signature = tuned.signature_text(op, arguments, deciding_arguments(op))
        winner = entries.get((device_model(device).name, signature), "")
    request = Request(
        op.name, op.kernels, key, has_rank_four, device, device_model, arguments, preferred, winner
    )
    # A selection that no argument had a say in serves other shapes too.
    is_general = not (mode or entries or any(kernel.name for kernel in request.kernels))
    return selections.add(question, select(request)) if is_general else select(request)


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
