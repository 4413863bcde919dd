"""One op as a node of PyTorch's autograd graph, differentiated by its gradient recipe."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Run
from minphi.dispatch.arguments import Call
from minphi.dispatch.call import dispatch
from minphi.dispatch.gradient import GradientRecipe
from minphi.dispatch.libraries import describe
from minphi.interop.torch import private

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


class Node:
    """All that calls of one signature share in the graph. Their own values are in `ctx`."""

    def __init__(self, call: Call, run: Run) -> None:
        self.run, self.recipe, inputs = run, recipe_for(call), call.inputs
        self.result_type = call.op.result_type
        is_tensor = [isinstance(value, torch.Tensor) for value in inputs]
        self.saved = [at for at in self.recipe.reads if at >= len(inputs) or is_tensor[at]]
        # An itemgetter of one index would give no tuple.
        first = self.saved[0] if self.saved else 0
        lone = slice(first, first + len(self.saved))
        self.pick_saved = itemgetter(*self.saved) if len(self.saved) > 1 else itemgetter(lone)
        self.others = [at for at, v in enumerate(inputs) if not is_tensor[at] and v is not None]
        self.watched = [at for at in self.others if not isinstance(inputs[at], _BY_VALUE)]
        self.stand_ins = [at for at in self.recipe.described if at not in self.others]
        self.descriptions: list[_Description | None] = []  # which the first call fills in
        self.moves_gradients = (
            len({describe(v).device for v in inputs if not isinstance(v, _BY_VALUE)}) > 1
        )

    def zeros_like(self, at: int) -> Array:
        description = self.descriptions[at]
        assert description
        return torch.zeros(description.shape, dtype=description.dtype, device=description.device)


class MinphiOp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, how: tuple[Node, Attributes], *operands: Array) -> Array:
        node, attributes = ctx.how = how
        result = node.run(operands, attributes)
        values = operands + (result if node.result_type else (result,))
        if not node.descriptions:
            node.descriptions = [
                _Description(v.shape, v.dtype, v.device) if isinstance(v, torch.Tensor) else None
                for v in values
            ]
        if node.others:
            ctx.others = others = [None] * len(values)
            for at in node.others:
                others[at] = values[at]
            if node.watched:  # of which torch counts no versions
                ctx.watches = node.recipe.watches(others, node.watched)
        # What `save_for_backward` and `set_materialize_grads` do, without the two calls.
        ctx.to_save, ctx.materialize_grads = node.pick_saved(values), False
        return result

    @staticmethod
    def backward(ctx: Any, *given: Array) -> tuple[Array, ...]:
        node, attributes = ctx.how
        for present in given:
            if present is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        descriptions = node.descriptions
        values = ctx.others.copy() if node.others else [None] * len(descriptions)
        for at, tensor in zip(node.saved, ctx.saved_tensors, strict=False):
            values[at] = tensor
        for at in node.stand_ins:
            values[at] = descriptions[at] and descriptions[at].stand_in(present)
        watches = ctx.watches if node.watched else {}
        gradients = node.recipe.run(dispatch, values, attributes, watches, node.zeros_like, given)
        if node.moves_gradients:
            pairs = zip(gradients, descriptions, strict=False)
            gradients = [None if g is None else g.to(one.device) for g, one in pairs]
        return None, *gradients


quick_apply = private.quick_apply(MinphiOp)


def recording(call: Call, run: Run, apply: Callable[..., Array]) -> Run:
    """`run`, as a node of the graph. `apply` is `MinphiOp`'s, or its quick form."""
    node, result_type = Node(call, run), call.op.result_type

    def record(operands: Sequence[Array], attributes: Attributes) -> Array:
        result = apply((node, attributes), *operands)
        return tuple.__new__(result_type, result) if result_type else result

    return record


def recipe_for(call: Call) -> GradientRecipe:
    needed = [isinstance(value, torch.Tensor) and value.requires_grad for value in call.inputs]
    return GradientRecipe(call.op, needed, like=torch.Tensor)
