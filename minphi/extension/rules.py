"""Users' shape rules, and whether a spec's entry fits the rule that it names."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from minphi.core.errors import suggest
from minphi.core.factory import KernelFactory
from minphi.core.meta import TensorMeta
from minphi.core.op import Op, origin_of
from minphi.infermeta import RULES, elementwise, is_built_in, rows, rule_named
from minphi.infermeta.table import DEFAULT_RULES, OUTPUT_COUNTS, Rule

Function = TypeVar("Function", bound=Callable[..., object])


def register_infer_meta(name: str) -> Callable[[Function], Function]:
    """Decorates a shape rule, which a spec can then name under `infer_meta`.

    It takes (ctx, the entry's `param`s...), and gives a (shape, dtype) for each output.
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise TypeError(f"register_infer_meta: got {name!r}; pass the rule's name, an identifier")

    def register(rule: Function) -> Function:
        if not inspect.isfunction(rule):
            raise TypeError(f"register_infer_meta: {name} is {rule!r}; decorate a function")
        if name in RULES and not origin_of(rule).matches(holder := origin_of(RULES[name])):
            raise ValueError(
                f"register_infer_meta: {name} is taken by {holder}; choose another name"
            )
        RULES[name] = rule
        KernelFactory.invalidate()
        return rule

    return register


def check_rule(op: Op) -> None:
    """A rule that is given by its import path is left for the first call."""
    name, params = op.infer_meta, op.infer_meta_params
    if ":" in name:
        return
    if not (rule := rule_named(name)):
        raise ValueError(
            f"unknown infer_meta rule {name!r}; add it with minphi.register_infer_meta, "
            f"or {suggest(name, DEFAULT_RULES | RULES)}"
        )
    signature = inspect.signature(rule)
    try:
        signature.bind(None, *params)
    except TypeError:
        wanted = ", ".join(list(signature.parameters)[1:])
        raise ValueError(
            f"{name} takes ({wanted}), not {list(params)}; set `param` to fit"
        ) from None
    if is_built_in(rule):
        _check_built_in_rule(op, rule)


def _check_built_in_rule(op: Op, rule: Rule) -> None:
    name, params, count = op.infer_meta, op.infer_meta_params, len(op.outputs)
    if rule is elementwise.gradients:
        # One tensor may shape several results, so a slip is one that has its own tensor elsewhere.
        pairs = zip(params, (output.removesuffix("_grad") for output in op.outputs), strict=False)
        is_swapped = any(
            p != own and own in params and f"{p}_grad" in op.outputs for p, own in pairs
        )
        if len(params) != count or is_swapped or not set(params) <= set(op.inputs):
            raise ValueError(
                f"{name} has {list(params)}; set `param` to one tensor for each output, in order"
            )
        return
    may_be_absent = () if op.forward and rule is elementwise.unchanged else op.optional
    required = set(op.inputs) - set(may_be_absent)
    if params[0] not in required:
        raise ValueError(f"{name} has {params[0]} first; start `param` with a required tensor")
    if name not in RULES:
        _check_kinds(op, rule, required)
    repeats = (
        elementwise.elementwise,
        elementwise.broadcast,
        elementwise.unchanged,
        elementwise.loss,
        rows.row,
    )
    if not (rule in repeats and not op.forward) and count != OUTPUT_COUNTS.get(rule, 1):
        raise ValueError(f"{name} does not fit the {count} outputs; choose another rule")


def _check_kinds(op: Op, rule: Rule, required: set[str]) -> None:
    """That `param` has tensors just where the rule's annotations do."""
    parameters = list(inspect.signature(rule).parameters.values())[1:]
    for given, own in zip(op.infer_meta_params, parameters, strict=False):
        if own.kind is own.VAR_POSITIONAL:
            return
        takes_tensor = own.annotation in (TensorMeta, TensorMeta | None)
        is_absent = own.annotation is TensorMeta and given not in required
        if is_absent or takes_tensor != (given in op.inputs):
            kind = "a required tensor" if takes_tensor else "an attribute"
            raise ValueError(f"{op.infer_meta} has {given} as its {own.name}; put {kind} there")
