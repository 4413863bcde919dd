"""The name of each shape rule. A rule takes the context, then the spec's `param`s."""

from collections.abc import Callable
from typing import Any, TypeAlias

from minphi.infermeta import axes, elementwise, matrices, rows

Rule: TypeAlias = Callable[..., Any]

# The built-in ops' rules, whose names are reserved, and all that users register.
RULES: dict[str, Rule] = {
    "ElementwiseInferMeta": elementwise.elementwise,
    "LerpInferMeta": elementwise.elementwise,
    "BroadcastInferMeta": elementwise.broadcast,
    "UnchangedInferMeta": elementwise.unchanged,
    "GeneralUnaryGradInferMeta": elementwise.gradients,
    "GeneralBinaryGradInferMeta": elementwise.gradients,
    "GeneralTernaryGradInferMeta": elementwise.gradients,
    "KthvalueInferMeta": axes.kthvalue,
    "KthvalueGradInferMeta": axes.kthvalue_grad,
    "ReduceInferMeta": axes.reduce,
    "SumInferMeta": axes.total,
    "CastInferMeta": elementwise.cast,
    "CastGradInferMeta": elementwise.cast_grad,
}

# Each of these serves only until a user registers a rule of its name. New rules go here.
DEFAULT_RULES: dict[str, Rule] = {
    f"{name}InferMeta": rule
    for rule, names in (
        (elementwise.elementwise, "BitwiseShift"),
        (elementwise.unchanged, "RealAndImag UnchangedExceptLayout"),
        (elementwise.gradients, "GeneralQuaternaryGrad GeneralQuinaryGrad LayerNormGrad"),
        (elementwise.predicate, "Isfinite LogicalNot"),
        (elementwise.compare, "Compare LogicalBinary"),
        (elementwise.compare_alike, "ValueCompare"),
        (elementwise.atan2, "Atan2"),
        (elementwise.where, "Where"),
        (elementwise.loss, "BCELoss HuberLoss"),
        (rows.row, "Row"),
        (axes.reduce, "ReduceIntArrayAxis"),
        (axes.logsumexp, "Logsumexp"),
        (axes.reduce_whole, "MeanAll"),
        (axes.arg_extreme, "ArgMinMax"),
        (axes.mode, "Mode"),
        (axes.topk, "TopK"),
        (axes.along, "Softmax Flip"),
        (axes.roll, "Roll"),
        (axes.argsort, "Argsort"),
        (axes.scan, "Cum CumScalarAxis"),
        (axes.scan_with_indices, "CumWithIndices"),
        (axes.index_select, "IndexSelect"),
        (axes.take_along_axis, "TakeAlongAxis"),
        (axes.layer_norm, "LayerNorm"),
        (matrices.matmul, "Matmul"),
        (matrices.bmm, "Bmm"),
        (matrices.bmm_grad, "BmmGrad"),
        (matrices.mv, "Mv"),
        (matrices.dot, "Dot"),
        (matrices.triangle, "Tril Triu"),
        (matrices.trace, "Trace"),
        (matrices.transpose, "Transpose"),
        (matrices.transpose_grad, "TransposeGrad"),
    )
    for name in names.split()
} | {
    "ReduceIntArrayAxisInferMetaBase": axes.reduce,
    "UnchangedInferMetaCheckAxis": axes.along,
}

# For the rules that do not give exactly one output.
OUTPUT_COUNTS: dict[Rule, int] = {
    **dict.fromkeys((axes.kthvalue, axes.mode, axes.topk, axes.argsort), 2),
    **{axes.scan_with_indices: 2, matrices.bmm_grad: 2, axes.layer_norm: 3},
}
# The rules that promote the tensors among their `param`s, from this one on.
PROMOTES_FROM: dict[Rule, int] = {
    **dict.fromkeys((elementwise.elementwise, elementwise.atan2, rows.row), 0),
    **{elementwise.compare: 0, elementwise.compare_alike: 0, elementwise.where: 1},
}


def rule_named(name: str) -> Rule | None:
    return RULES.get(name) or DEFAULT_RULES.get(name)


def is_built_in(rule: Rule) -> bool:
    return str(getattr(rule, "__module__", "")).startswith("minphi.infermeta.")
