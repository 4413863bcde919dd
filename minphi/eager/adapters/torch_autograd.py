"""One op as a node of PyTorch's autograd graph, differentiated by the spec's backward ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from minphi.core.factory import KernelFactory, remember
from minphi.eager.backward import Backward
from minphi.eager.operands import plain_operand
from minphi.eager.tracing import Arguments
from minphi.eager.writes import Watch

Run = Callable[[Arguments], Any]
_BY_VALUE = (int, float, torch.SymInt, torch.SymFloat, type(None))


class _Unread(NamedTuple):
    """A tensor whose values the gradient does not need, so that it may be freed."""

    shape: Any
    dtype: Any
    device: Any

    def stand_in(self, gradient: Any) -> Any:
        if (gradient.shape, gradient.dtype, gradient.device) == self and not gradient.requires_grad:
            return gradient
        strides = [0] * len(self.shape)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


class MinphiOp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, how: tuple[Arguments, Run, Run], *operands: Any) -> Any:
        call, run, ctx.apply_op = how
        op, result = call.op, run(call)
        results = result if len(op.outputs) > 1 else (result,)
        ctx.rule = rule = _rule(call)
        ctx.known = dict(
            zip(op.arguments + op.outputs, operands + call.attributes + results, strict=True)
        )
        saved, ctx.watches = {}, {}
        for name in op.inputs + op.outputs:
            value = ctx.known[name]
            if isinstance(value, torch.Tensor):
                ctx.known[name] = _Unread(value.shape, value.dtype, value.device)
                if name in rule.reads:
                    saved[name] = value
            elif name in rule.reads and not isinstance(value, _BY_VALUE):
                ctx.known[name] = value = plain_operand(value, op.name)
                ctx.watches[name] = Watch(value)  # torch counts no versions of it
        ctx.saved_names = tuple(saved)
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        rule, known = ctx.rule, ctx.known
        present = [gradient for gradient in given if gradient is not None]
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        tensors = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))

        def saved(name: str) -> Any:
            value = tensors.get(name, known[name])
            return value.stand_in(present[0]) if type(value) is _Unread else value

        def zeros_like(name: str) -> Any:
            return torch.zeros(
                known[name].shape, dtype=known[name].dtype, device=known[name].device
            )

        def apply(name: str, operands: Any, attributes: Any, wanted: Any) -> Any:
            return ctx.apply_op(
                Arguments(KernelFactory.op(name), operands, attributes, wanted, False)
            )

        gradients = zip(
            rule.op.inputs, rule.run(apply, saved, zeros_like, ctx.watches, given), strict=True
        )
        return None, *[None if g is None else _on(g, known[name].device) for name, g in gradients]


def record(call: Arguments, run: Run, apply: Run) -> Any:
    """`run` computes the call, and `apply` takes the calls of its backward ops."""
    return MinphiOp.apply((call, run, apply), *call.operands)


def apart_from_target(call: Arguments) -> Arguments:
    """An in-place call, with a copy of whatever its gradient needs and it would overwrite."""
    reads, memory = _rule(call).reads, _base(call.target)
    operands = tuple(
        value.clone()
        if name in reads and isinstance(value, torch.Tensor) and _base(value) is memory
        else value
        for name, value in zip(call.op.inputs, call.operands, strict=True)
    )
    return call._replace(operands=operands)


def _rule(call: Arguments) -> Backward:
    pairs = zip(call.op.inputs, call.operands, strict=True)
    needed = tuple(
        [n for n, value in pairs if isinstance(value, torch.Tensor) and value.requires_grad]
    )
    cache, key = KernelFactory.cache, (Backward, call.op.name, needed)
    rule: Backward = cache.get(key) or remember(cache, key, Backward(call.op, needed))
    return rule


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _on(gradient: Any, device: Any) -> Any:
    return gradient if gradient.device == device else gradient.to(device)
