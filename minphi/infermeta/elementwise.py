"""Rules for results that are shaped like an input, or like the inputs' broadcast."""

from minphi.core.dtypes import BOOL, DTYPES, FLOAT64, FLOATS, DType
from minphi.core.meta import TensorMeta
from minphi.infermeta.context import InferContext, Outputs


def elementwise(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    op = ctx.definition
    shape = ctx.broadcast([name for name in op.infer_meta_params if name in ctx.tensors])
    if op.output_dtypes:
        return [(shape, DTYPES[name] if name else ctx.dtype) for name in op.output_dtypes]
    return [(shape, ctx.dtype)] * len(op.outputs)


def broadcast(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    """A rule apart, because it promotes only the tensors in `data_type`, and so not a mask."""
    return elementwise(ctx, x)


def unchanged(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    op = ctx.definition
    if op.forward:
        return [ctx.gradient_of(x)] * len(op.outputs)
    is_promoted = x.is_number or op.infer_meta_params[0] in op.dtype_from
    return [(x.shape, ctx.dtype if is_promoted else x.dtype)] * len(op.outputs)


def gradients(ctx: InferContext, *inputs: TensorMeta | None) -> Outputs:
    if ctx.definition.is_derived:  # which gives an integer no gradient
        inputs = tuple([x if x and x.dtype in FLOATS else None for x in inputs])
    return list(map(ctx.gradient_of, inputs))


def cast(ctx: InferContext, x: TensorMeta, dtype: DType) -> Outputs:
    return [(x.shape, dtype)]


def cast_grad(ctx: InferContext, x: TensorMeta, *_: object) -> Outputs:
    return [(x.shape, x.dtype)]


def predicate(ctx: InferContext, x: TensorMeta) -> Outputs:
    return [(x.shape, BOOL)]


def compare(ctx: InferContext, x: TensorMeta, y: TensorMeta) -> Outputs:
    return [(ctx.broadcast(ctx.definition.infer_meta_params), BOOL)]


def compare_alike(ctx: InferContext, x: TensorMeta, y: TensorMeta) -> Outputs:
    _check_alike(ctx, x, y)
    return [(x.shape, BOOL)]


def atan2(ctx: InferContext, x: TensorMeta, y: TensorMeta) -> Outputs:
    _check_alike(ctx, x, y)
    return [(x.shape, ctx.dtype if ctx.dtype in FLOATS else FLOAT64)]


def where(ctx: InferContext, condition: TensorMeta, x: TensorMeta, y: TensorMeta) -> Outputs:
    if condition.dtype != BOOL:
        raise TypeError(f"{ctx.op}: the condition has dtype {condition.dtype}; cast it to bool")
    _check_alike(ctx, condition, x, y)
    return [(x.shape, ctx.dtype)]


def loss(ctx: InferContext, x: TensorMeta, label: TensorMeta, *_: object) -> Outputs:
    _check_alike(ctx, x, label)
    return [(x.shape, ctx.dtype)] * len(ctx.definition.outputs)


def _check_alike(ctx: InferContext, first: TensorMeta, *others: TensorMeta) -> None:
    if any(other.shape != first.shape for other in others):
        raise ctx.misfit("broadcast them to one shape first")
