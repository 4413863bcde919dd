"""An op under `torch.func` and forward-mode autograd.

torch takes off one transform at a time, and each rule here calls ops on what is left.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import forward_ad

from minphi.core.op import Array, Arrays
from minphi.dispatch.arguments import Call
from minphi.dispatch.batching import as_one_call, sample_plan
from minphi.dispatch.call import dispatch
from minphi.dispatch.gradient import GradientRecipe
from minphi.dispatch.libraries import metas_of, plain_operand
from minphi.eager.tensor import to_tensor
from minphi.interop.torch import private
from minphi.interop.torch.arrays import TORCH_DTYPES, has_tangent, with_plain_numbers
from minphi.interop.torch.autograd import MinphiOp, SharedNode


def is_transformed(tensors: list[Array]) -> bool:
    if private.is_transforming() or any(map(has_tangent, tensors)):
        return True
    return any(private.unwrap_if_dead(tensor) is not tensor for tensor in tensors)


def apply_transformed(call: Call) -> Array:
    """Runs an out-of-place call."""
    how = _How(call._replace(operands=()), torch.is_grad_enabled())
    return call.op.result(_Transformed.apply(how, *map(_as_tensor, call.operands, call.labels)))


def _as_tensor(operand: Array, where: str) -> Array:
    """Another library's array is copied, since torch would not notice a later write to it."""
    if isinstance(operand, torch.Tensor | torch.SymInt | torch.SymFloat):
        return operand
    if isinstance(plain := plain_operand(operand, where), int | float | None):
        return plain
    tensor = to_tensor(plain)
    return torch.from_dlpack(tensor._as(tensor.device, tensor.dtype, copy=True))


@dataclass
class _How:
    """No tuple, which torch would search for tensors."""

    call: Call
    is_grad_enabled: bool  # torch switches it on for the transforms outside the innermost

    def on(self, operands: Arrays) -> Call:
        return self.call._replace(operands=tuple(operands))


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(how: _How, *operands: Array) -> Arrays:
        return tuple(how.call.op.outputs_of(dispatch(*how.on(operands))))

    @staticmethod
    def setup_context(ctx: Any, inputs: Arrays, output: Arrays) -> None:
        how, operands = inputs[0], inputs[1:]
        call, values = how.on(operands), operands + output
        ctx.set_materialize_grads(False)
        ctx.is_recorded = how.is_grad_enabled and any(ctx.needs_input_grad)
        if ctx.is_recorded:  # it saves what it would outside a transform
            node = SharedNode(call, lambda *_: call.op.result(output))
            MinphiOp.forward(ctx, (node, call.attributes), *operands)
        ctx.save_for_forward(*[v if isinstance(v, torch.Tensor) else None for v in values])
        ctx.call = how.on(tuple([None if isinstance(v, torch.Tensor) else v for v in operands]))

    @staticmethod
    def backward(ctx: Any, *given: Array) -> Arrays:
        if not ctx.is_recorded:
            return (None,) * len(ctx.needs_input_grad)
        return MinphiOp.backward(ctx, *given)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array) -> Arrays:
        # torch has switched forward mode off, so an outer `jvp` would find only zeros.
        with private.forward_mode_on():
            values = [v if v is None else forward_ad.unpack_dual(v)[0] for v in ctx.saved_tensors]
            for at, number in enumerate(ctx.call.operands):
                values[at] = values[at] if number is None else number
            return _pushforward(ctx.call, tuple(values), tangents)

    @staticmethod
    def vmap(info: Any, in_dims: Arrays, how: _How, *given: Array) -> tuple[Arrays, int]:
        pairs = list(zip(given, in_dims[1:], strict=True))
        call = how.on(tuple([one if dim is None else one.movedim(dim, 0) for one, dim in pairs]))
        op, operands, attributes, options = call
        is_batched = [dim is not None for _, dim in pairs]
        metas = metas_of(with_plain_numbers(call))
        sample = sample_plan(op, metas, attributes, options, is_batched)
        if outputs := as_one_call(sample, call, is_batched, torch, dispatch):
            return outputs, 0
        if not (size := info.batch_size):
            model = max(operands, key=lambda one: torch.is_tensor(one) + getattr(one, "is_cuda", 0))
            empty = model.new_empty
            return tuple(
                m and empty((0, *m.shape), dtype=TORCH_DTYPES[m.dtype]) for m in sample.outputs
            ), 0
        columns = [
            one.unbind() if flag else [one] * size
            for one, flag in zip(operands, is_batched, strict=True)
        ]
        rows = [op.outputs_of(dispatch(*how.on(row))) for row in zip(*columns, strict=True)]
        stacks = zip(sample.outputs, *rows, strict=True)
        return tuple([meta and torch.stack(column) for meta, *column in stacks]), 0


def _pushforward(call: Call, values: Arrays, tangents: Arrays) -> Arrays:
    """As in `mp.jvp`: the gradient is linear in `out_grad`, so its own gradient carries tangents.

    `values` are the inputs, then the outputs.
    """
    count = len(call.op.inputs)
    call, outputs = call._replace(operands=values[:count]), values[count:]
    zeros = {
        at: torch.zeros_like(output)
        for at, output in enumerate(outputs)
        if output is not None and output.is_floating_point()
    }
    needed = [tangent is not None for tangent in tangents]
    recipe = GradientRecipe(with_plain_numbers(call), needed, like=torch.Tensor)
    pullback = recipe.bind(range(len(values)), dispatch, lambda at: torch.zeros_like(outputs[at]))

    def gradients(given: dict[int, Array]) -> dict[int, Array]:
        found = pullback(values, call.attributes, None, tuple(map(given.get, range(len(outputs)))))
        pairs = [(at, one) for at, one in enumerate(found) if needed[at]]
        return {at: torch.zeros_like(values[at]) if one is None else one for at, one in pairs}

    if zeros and any(needed):
        found, transposed = torch.func.vjp(gradients, zeros)
        (zeros,) = transposed({at: tangents[at].to(one) for at, one in found.items()})
    return tuple(map(zeros.get, range(len(outputs))))
