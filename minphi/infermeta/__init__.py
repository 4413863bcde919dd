"""Shape rules: each validates a call and states its outputs, from metadata alone."""

from minphi.infermeta.context import InferContext, Output, Outputs
from minphi.infermeta.inference import (
    infer_outputs,
    is_elementwise,
    is_pointwise,
    is_rowwise,
    is_selection,
    like_inputs,
    traits,
)
from minphi.infermeta.table import RULES, is_built_in, rule_named

__all__ = [
    "RULES",
    "InferContext",
    "Output",
    "Outputs",
    "infer_outputs",
    "is_built_in",
    "is_elementwise",
    "is_pointwise",
    "is_rowwise",
    "is_selection",
    "like_inputs",  # generated modules name it by this path
    "rule_named",
    "traits",
]
