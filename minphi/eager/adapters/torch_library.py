"""Every op as one `torch.library` operator, which is what PyTorch's tracers put in a graph.

One operator serves them all, so an op that is defined or redefined later needs no registration.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from minphi.core.factory import KernelFactory
from minphi.dispatch.prepare import Plan, prepare
from minphi.eager.adapters.torch_arrays import TORCH_DTYPES
from minphi.eager.operands import metas_of, plain_operand
from minphi.eager.tracing import Arguments
from minphi.infermeta import is_elementwise

_STAND_INS = {torch.SymInt: 0, torch.SymFloat: 0.0}
_library = torch.library.Library("minphi", "DEF")
# `form` is JSON: the op, and its arguments, where {"tensor": n} and {"size": n} index the lists.
_library.define(
    "call(Tensor[] tensors, SymInt[] sizes, str form) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)


def register(compute: Callable[[Arguments], Any], apply: Callable[[Arguments], Any]) -> None:
    """`compute` runs a call on real tensors, and `apply` also records it for autograd."""

    def kernel(tensors: list[Any], sizes: list[Any], form: str) -> list[Any]:
        with torch.no_grad():
            return _present(compute(_call_of(tensors, sizes, form)))

    def with_autograd(tensors: list[Any], sizes: list[Any], form: str) -> list[Any]:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return _present(apply(_call_of(tensors, sizes, form)))
        with torch._C._AutoDispatchBelowAutograd():
            results: list[Any] = torch.ops.minphi.call(tensors, sizes, form)
        return results

    _library.impl("call", kernel, "CompositeExplicitAutograd")
    _library.impl("call", with_autograd, "Autograd")
    torch.library.register_fake("minphi::call", _fake, lib=_library)


def call_through(call: Arguments) -> Any:
    """Runs an out-of-place call by way of PyTorch's dispatcher."""
    op, tensors, sizes = call.op, list[Any](), list[Any]()
    operands = tuple(map(_as_argument, call.operands, op.labels))
    if any(isinstance(operand, torch.SymFloat) for operand in operands):
        operands = _without_symbolic_floats(call._replace(operands=operands))
    parts = op.name, operands, call.attributes, call.wanted, op.no_need_buffer
    form = json.dumps(_encoded(parts, tensors, sizes))
    results = iter(torch.ops.minphi.call(tensors, sizes, form))
    if len(op.outputs) == 1:
        return next(results)
    return tuple(meta and next(results) for meta in _plan(call._replace(operands=operands)).outputs)


def _as_argument(operand: Any, where: str) -> Any:
    if isinstance(operand, torch.Tensor | torch.SymInt | torch.SymFloat | None):
        return operand
    plain = plain_operand(operand, where)
    if isinstance(plain, np.ndarray):
        return torch.tensor(plain.tolist(), dtype=TORCH_DTYPES[plain.dtype]).reshape(plain.shape)
    if not isinstance(plain, int | float):
        raise TypeError(
            f"{where} is a {type(operand).__name__}, which torch cannot trace; pass a torch tensor"
        )
    return plain


def _without_symbolic_floats(call: Arguments) -> tuple[Any, ...]:
    """A 0-d tensor serves every value, where it computes the same. Otherwise the value is fixed."""
    plan = _plan(call)
    ranked = [meta for meta in plan.inputs if meta and meta.shape]
    is_alike = plan.kernel.is_elementwise and is_elementwise(call.op) and ranked

    def fixed(value: Any) -> Any:
        return (
            torch.ones((), dtype=torch.float64, device="cpu") * value if is_alike else float(value)
        )

    return tuple(fixed(one) if isinstance(one, torch.SymFloat) else one for one in call.operands)


def _encoded(value: Any, tensors: list[Any], sizes: list[Any]) -> Any:
    if isinstance(value, tuple):
        return [_encoded(item, tensors, sizes) for item in value]
    if isinstance(value, torch.Tensor | torch.SymInt):
        kind, items = ("tensor", tensors) if isinstance(value, torch.Tensor) else ("size", sizes)
        items.append(value)
        return {kind: len(items) - 1}
    return value.name if isinstance(value, np.dtype) else value


def _decoded(value: Any, tensors: list[Any], sizes: list[Any]) -> Any:
    if type(value) is list:
        return tuple([_decoded(item, tensors, sizes) for item in value])
    if type(value) is dict:
        return tensors[value["tensor"]] if "tensor" in value else sizes[value["size"]]
    return value


def _call_of(tensors: list[Any], sizes: list[Any], form: str) -> Arguments:
    name, operands, attributes, wanted, unread = _decoded(_parsed(form), tensors, sizes)
    op = KernelFactory.op(name)
    if unread != op.no_need_buffer:
        raise RuntimeError(f"{name}: the op was redefined after it was traced; compile again")
    return Arguments(op, operands, op.check_attributes(attributes), wanted, False)


_parsed = lru_cache(maxsize=4096)(json.loads)


def _plan(call: Arguments) -> Plan:
    """By the op's own shape rule, which runs on symbolic sizes as it does on integers."""
    operands = tuple(_STAND_INS.get(type(value), value) for value in call.operands)
    inputs = metas_of(call.op, operands)
    try:
        return prepare(call.op, inputs, call.attributes, call.wanted)
    except TypeError:  # perhaps a user's rule that needs integers, which fixes the shapes
        inputs = tuple(meta and meta._replace(shape=tuple(map(int, meta.shape))) for meta in inputs)
        return prepare(call.op, inputs, call.attributes, call.wanted)


def _fake(tensors: list[Any], sizes: list[Any], form: str) -> list[Any]:
    home = max(tensors, key=lambda tensor: not tensor.is_cpu)
    return [
        home.new_empty_strided(meta.shape, meta.strides, dtype=TORCH_DTYPES[meta.dtype])
        for meta in _plan(_call_of(tensors, sizes, form)).outputs
        if meta
    ]


def _present(result: Any) -> list[Any]:
    return [one for one in result if one is not None] if isinstance(result, tuple) else [result]
