"""Rules for row formulas, whose results' shapes follow from their graphs.

Built-in specs name these by their import paths, so they take no name from users' rules.
"""

import math

from minphi.core.dtypes import DTYPES, FLOATS, compute_dtype
from minphi.core.kernel import Signature
from minphi.core.meta import Shape, TensorMeta, number_meta
from minphi.infermeta.context import InferContext, Outputs

ROW_RULE, CROSS_ENTROPY_RULE = f"{__name__}:row", f"{__name__}:cross_entropy"


def row(ctx: InferContext, *values: object) -> Outputs:
    """The operands' broadcast, but length 1 along the row for a result that the row shares."""
    op = ctx.definition
    given = dict(zip(op.infer_meta_params, values, strict=True))
    attributes = {a.name: math.nan if a.is_float else given.get(a.name) for a in op.attributes}
    shape = ctx.broadcast(ctx.tensors)
    axis = ctx.axis(attributes.get("axis", -1), shape)  # type: ignore[arg-type]
    dtypes = [
        DTYPES[one] if one else ctx.dtype for one in op.output_dtypes or [None] * len(op.outputs)
    ]
    whole = {name: meta for name, meta in ctx.tensors.items() if meta.dtype not in FLOATS}
    integers = frozenset(whole if any(not meta.is_number for meta in whole.values()) else ())
    inputs, outputs = {n: ctx.tensors.get(n) for n in op.inputs}, tuple(map(number_meta, dtypes))
    code = op.derivable
    usage = code and code.usage(Signature(None, ctx.dtype, inputs, attributes, outputs, integers))  # type: ignore[arg-type]
    shared = usage.shared if usage else (False,) * len(dtypes)
    shapes = [_collapsed(shape, axis) if is_shared else shape for is_shared in shared]
    if usage and usage.has_extreme:
        _check_not_empty(ctx, shape, axis, shapes)
    return list(zip(shapes, dtypes, strict=True))


def cross_entropy(ctx: InferContext, logits: TensorMeta, label: TensorMeta) -> Outputs:
    if label.dtype.kind not in "iu":
        raise TypeError(
            f"{ctx.op}: label has dtype {label.dtype}; pass each row's class, an integer"
        )
    if not logits.shape or label.shape != logits.shape[:-1]:
        raise ctx.misfit("give label the shape of logits without its last axis")
    _check_not_empty(ctx, logits.shape, len(label.shape), [label.shape])
    return [(label.shape, compute_dtype(ctx.dtype))]


def _collapsed(shape: Shape, axis: int) -> Shape:
    return shape and (*shape[:axis], 1, *shape[axis + 1 :])


def _check_not_empty(ctx: InferContext, shape: Shape, axis: int, results: list[Shape]) -> None:
    if shape and shape[axis] == 0 and any(0 not in result for result in results):
        raise ValueError(
            f"{ctx.op}: the rows along axis {axis} of shape {shape} are empty, so they have no "
            "largest or smallest element; pass rows that have some"
        )
