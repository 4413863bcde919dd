"""Users' shape rules, and whether a spec's entry fits the rule that it names."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from minphi.core.errors import suggest
from minphi.core.factory import KernelFactory
from minphi.core.op import Op, origin_of
from minphi.infermeta import RULES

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
    if name not in RULES:
        raise ValueError(
            f"unknown infer_meta rule {name!r}; add it with minphi.register_infer_meta, "
            f"or {suggest(name, RULES)}"
        )
    signature = inspect.signature(RULES[name])
    try:
        signature.bind(None, *params)
    except TypeError:
        wanted = ", ".join(list(signature.parameters)[1:])
        raise ValueError(
            f"{name} takes ({wanted}), not {list(params)}; set `param` to fit"
        ) from None
    if RULES[name].__module__ == "minphi.infermeta":
        _check_built_in_rule(op)


def _check_built_in_rule(op: Op) -> None:
    name, params, count = op.infer_meta, op.infer_meta_params, len(op.outputs)
    if name.startswith("General"):
        pairs = zip(params, op.outputs, strict=False)
        is_swapped = any(f"{p}_grad" in op.outputs and f"{p}_grad" != out for p, out in pairs)
        if len(params) != count or is_swapped or not set(params) <= set(op.inputs):
            raise ValueError(
                f"{name} has {list(params)}; set `param` to one tensor for each output, in order"
            )
        return
    if params[0] not in set(op.inputs) - set(op.optional):
        raise ValueError(f"{name} has {params[0]} first; start `param` with a required tensor")
    repeats = ("Elementwise", "Lerp", "Broadcast", "Unchanged")
    gives_any = name.startswith(repeats) and not op.forward
    if not gives_any and count != (2 if name == "KthvalueInferMeta" else 1):
        raise ValueError(f"{name} does not fit the {count} outputs; choose another rule")
