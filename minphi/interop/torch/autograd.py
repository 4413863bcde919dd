"""One op as a node of PyTorch's autograd graph, differentiated by its gradient recipe."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Run
from minphi.dispatch.arguments import Call
from minphi.dispatch.call import dispatch
from minphi.dispatch.gradient import Arrays, GradientRecipe, picker
from minphi.dispatch.libraries import describe
from minphi.interop.torch import private

_SAVED, _DESCRIBED, _OTHER = range(3)  # how a node keeps a value
_BY_VALUE = (int, float, torch.SymInt, torch.SymFloat, type(None))


class _Description(NamedTuple):
    """Of a tensor whose values the gradient does not need, so that it may be freed."""

    shape: tuple[int, ...]
    dtype: object
    device: object

    def stand_in(self, gradient: Array) -> Array:
        if (gradient.shape, gradient.dtype, gradient.device) == self and not gradient.requires_grad:
            return gradient
        strides = [0] * len(self.shape)
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)


class SharedNode:
    """What the graph's nodes for one signature have in common. Their own values are in `ctx`."""

    def __init__(self, call: Call, run: Run) -> None:
        inputs = call.inputs
        is_tensor = [isinstance(v, torch.Tensor) for v in inputs] + [True] * len(call.op.outputs)

        def group(at: int, is_read: bool) -> int:
            return _OTHER if not is_tensor[at] else _SAVED if is_read else _DESCRIBED

        self.run, self.recipe = run, (recipe := recipe_for(call, group))
        saved, self.described, others = (
            [at for at in recipe.kept if group(at, at in recipe.reads) == one] for one in range(3)
        )
        self.pick_saved, self.pick_others = picker(saved), picker(others) if others else None
        # torch counts no versions of these.
        self.watched = [
            at for at in others if at in recipe.reads and not isinstance(inputs[at], _BY_VALUE)
        ]
        self.moves_gradients = (
            len({describe(v).device for v in inputs if not isinstance(v, _BY_VALUE)}) > 1
        )
        self.has_several_outputs = call.op.result_type is not None
        self.descriptions: dict[int, _Description] = {}  # which the first call fills in

    def zeros_like(self, at: int) -> Array:
        shape, dtype, device = self.descriptions[at]
        return torch.zeros(shape, dtype=dtype, device=device)

    def stand_ins(self, gradient: Array) -> Arrays:
        found = self.descriptions
        return tuple(
            [found[at].stand_in(gradient) if at in found else None for at in self.described]
        )


class MinphiOp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, how: tuple[SharedNode, Attributes], *operands: Array) -> Array:
        node, attributes = ctx.how = how
        result = node.run(operands, attributes)
        values = operands + (result if node.has_several_outputs else (result,))
        if not node.descriptions:
            node.descriptions = {
                at: _Description(value.shape, value.dtype, value.device)
                for at, value in enumerate(values)
                if isinstance(value, torch.Tensor)
            }
        if node.watched:
            ctx.watches = node.recipe.watches(listed := list(values), node.watched)
            values = tuple(listed)
        if node.pick_others:
            ctx.others = node.pick_others(values)
        # What `save_for_backward` and `set_materialize_grads` do, without the two calls.
        ctx.to_save, ctx.materialize_grads = node.pick_saved(values), False
        return result

    @staticmethod
    def backward(ctx: Any, *given: Array) -> Arrays:
        node, attributes = ctx.how
        for present in given:
            if present is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        kept = ctx.saved_tensors
        if node.described:
            kept += node.stand_ins(present)
        if node.pick_others:
            kept += ctx.others
        watches = ctx.watches if node.watched else None
        gradients = node.recipe.run(dispatch, kept, attributes, watches, node.zeros_like, given)
        if node.moves_gradients:
            found = node.descriptions
            gradients = [g if g is None else g.to(found[i].device) for i, g in enumerate(gradients)]
        return None, *gradients


quick_apply = private.quick_apply(MinphiOp, slots=("how", "others"))


def recording(call: Call, run: Run, apply: Callable[..., Array]) -> Run:
    """`run`, as a node of the graph. `apply` is `MinphiOp`'s, or its quick form."""
    node, result_type = SharedNode(call, run), call.op.result_type

    def record(operands: Sequence[Array], attributes: Attributes) -> Array:
        result = apply((node, attributes), *operands)
        return tuple.__new__(result_type, result) if result_type else result

    return record


def recipe_for(call: Call, rank: Callable[[int, bool], int] | None = None) -> GradientRecipe:
    needed = [isinstance(value, torch.Tensor) and value.requires_grad for value in call.inputs]
    return GradientRecipe(call.op, needed, torch.Tensor, rank)
