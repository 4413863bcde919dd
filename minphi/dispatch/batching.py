"""A batch of calls as one call, for any library's `vmap`."""

from collections.abc import Callable, Sequence
from types import ModuleType

from minphi.core.attributes import Attributes
from minphi.core.errors import KernelNotFoundError
from minphi.core.meta import Shape, TensorMeta, dense_meta
from minphi.core.op import BUILT_IN, Array, Arrays, Op
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.prepare import Metas, Plan, prepare
from minphi.infermeta import (
    is_built_in,
    is_elementwise,
    is_pointwise,
    is_rowwise,
    is_selection,
    traits,
)


def _works_along_axes(op: Op) -> bool:
    """Along `axis`, or else the last one. It leaves the other axes apart."""
    root = op.root
    return is_selection(op) or (root.origin == BUILT_IN and root.name in ("sum", "cross_entropy"))


def broadcasts(plan: Plan) -> bool:
    """Whether the operands line up from their last axes, and each element or row is apart."""
    op = plan.op
    is_formula = plan.kernel.is_elementwise and is_built_in(traits(op.root).rule)
    return is_elementwise(op) or is_rowwise(op) or (is_formula and is_pointwise(op))


def as_one_call(
    sample: Plan,
    call: Call,
    is_batched: Sequence[bool],
    xp: ModuleType,
    apply: Callable[..., Array],
) -> Arrays | None:
    """The outputs, with the batch first as in the operands. None if it needs a loop.

    `xp` is the arrays' module, and `apply` takes the arguments of `dispatch`.
    """
    op, is_broadcast = call.op, broadcasts(sample)
    along = _works_along_axes(op)
    if not (sample.kernel.is_ours and (is_broadcast or along)) or _computes_with_axis(op):
        return None
    size = call.operands[is_batched.index(True)].shape[0]
    named = op.named_attributes(call.attributes)
    has_new_axis = along and isinstance(named.get("q"), tuple)
    # Where each tensor has its batch during the call.
    place = {n: int(has_new_axis and op.is_result_of_root(n)) for n in op.inputs + op.outputs}
    ranks = [len(meta.shape) if meta else 0 for meta in sample.inputs]
    rank = max(ranks) if is_broadcast else ranks[0]
    if along or is_rowwise(op):
        named = _past_the_batch(op, named, rank)
    # A gradient is summed to its input's shape, so each sample needs an input of its own.
    expands = bool(op.forward) or not (is_elementwise(op) or is_rowwise(op))

    def shape_of(name: str, meta: TensorMeta) -> Shape:
        """A 0-d sample gets an axis, so that the batch is never taken for a row."""
        at, ones = place[name], max(rank, 1) - len(meta.shape) if is_broadcast else int(not rank)
        return (*meta.shape[:at], size, *(1,) * ones, *meta.shape[at:])

    operands, metas = list(call.operands), list(sample.inputs)
    for i, (name, meta) in enumerate(zip(op.inputs, sample.inputs, strict=True)):
        if meta and (is_batched[i] or (expands and hasattr(operands[i], "shape"))):
            array, shape = operands[i], shape_of(name, meta)
            if not is_batched[i]:
                array = xp.broadcast_to(array, (size, *meta.shape))
            operands[i] = xp.reshape(xp.swapaxes(array, 0, place[name]), shape)
            metas[i] = dense_meta(shape, meta.dtype, meta.device)
    batch = Call(op, tuple(operands), tuple(named.values()), call.options)
    wanted = [m and shape_of(n, m) for n, m in zip(op.outputs, sample.outputs, strict=True)]
    if not (fitted := _like_its_samples(batch, tuple(metas), sample, wanted)):
        return None
    results = zip(op.outputs, sample.outputs, op.outputs_of(apply(*fitted)), strict=True)
    return tuple(
        meta and xp.reshape(xp.swapaxes(result, 0, place[name]), (size, *meta.shape))
        for name, meta, result in results
    )


def _past_the_batch(op: Op, named: dict[str, Array], rank: int) -> dict[str, Array]:
    """The attributes, for tensors that have one more axis in front."""

    def shifted(axis: Array) -> Array:
        if axis is None or (axis == () and op.root.name == "sum"):
            return tuple(range(1, max(rank, 1) + 1))
        return tuple(map(shifted, axis)) if isinstance(axis, tuple) else axis + (axis >= 0)

    changes = {"axis": shifted(named.get("axis")), **({} if rank else {"keepdim": True})}
    return {name: changes.get(name, value) for name, value in named.items()}


def _computes_with_axis(op: Op) -> bool:
    """A spec's row formula may take `axis` as a number, which must then stay as it is."""
    if is_rowwise(op) and "axis" in getattr(op.derivable, "names", ()):
        return True
    return op.forward_op is not None and _computes_with_axis(op.forward_op)


def _like_its_samples(
    batch: Call, metas: Metas, sample: Plan, shapes: Sequence[Shape | None]
) -> Call | None:
    """The call, if our kernel would give results of these shapes, in the samples' dtypes."""
    op, _, attributes, options = batch
    try:
        plan = prepare(op, metas, attributes, options)
        if plan.dtype != sample.dtype:  # a 0-d tensor yields in promotion, and its batch does not
            plan = prepare(op, metas, attributes, options := options._replace(dtype=sample.dtype))
    except (TypeError, ValueError, KernelNotFoundError):  # the samples are valid, so a loop will do
        return None
    found = [meta and (meta.shape, meta.dtype) for meta in plan.outputs]
    wanted = [m and (shape, m.dtype) for m, shape in zip(sample.outputs, shapes, strict=True)]
    return batch._replace(options=options) if plan.kernel.is_ours and found == wanted else None


def sample_plan(
    op: Op, metas: Metas, attributes: Attributes, options: Options, is_batched: Sequence[bool]
) -> Plan:
    """It raises what a call on one sample would."""
    samples = [
        meta._replace(shape=meta.shape[1:], strides=meta.strides[1:]) if meta and flag else meta
        for meta, flag in zip(metas, is_batched, strict=True)
    ]
    return prepare(op, tuple(samples), attributes, options)
