"""One op as a node of PyTorch's autograd graph, differentiated by its gradient recipe."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from minphi.core.attributes import Attributes
from minphi.core.modes import in_use, using
from minphi.core.op import Array, Arrays, Run
from minphi.dispatch.arguments import Call
from minphi.dispatch.call import dispatch
from minphi.dispatch.gradient import GradientRecipe, picker
from minphi.dispatch.libraries import describe
from minphi.interop.torch import private
from minphi.interop.torch.arrays import with_plain_numbers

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
        self.run, self.recipe, self.op = run, (recipe := recipe_for(call)), call.op
        arrays = {at: v for at, v in enumerate(call.inputs) if not isinstance(v, _BY_VALUE)}
        others = [at for at, v in enumerate(call.inputs) if not isinstance(v, torch.Tensor)]
        saved = [at for at in recipe.reads if at not in others]
        self.described = [at for at in recipe.described if at not in others]
        self.pick_saved, self.pick_others = picker(saved), picker(others) if others else None
        self.watched = [at for at in others if at in recipe.reads and at in arrays]
        self.moves_gradients = len({describe(array).device for array in arrays.values()}) > 1
        found: dict[int, _Description] = {}  # which the first call fills in
        self.descriptions, first_output = found, len(call.op.inputs)

        def zeros(output: int) -> Array:
            shape, dtype, device = found[first_output + output]
            return torch.zeros(shape, dtype=dtype, device=device)

        self.pullback = recipe.bind(saved + self.described + others, dispatch, zeros)


class MinphiOp(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, how: tuple[SharedNode, Attributes], *operands: Array) -> Array:
        node, attributes = ctx.how = how
        result = node.run(operands, attributes)
        values = operands + (result if node.op.result_type else (result,))
        if not node.descriptions:
            tensors = [(at, v) for at, v in enumerate(values) if isinstance(v, torch.Tensor)]
            node.descriptions |= {at: _Description(v.shape, v.dtype, v.device) for at, v in tensors}
        if node.pick_others:
            if node.watched:  # of which torch counts no versions
                ctx.watches = node.recipe.watches(listed := list(values), node.watched)
                values = tuple(listed)
            ctx.others = node.pick_others(values)
        # What `save_for_backward` and `set_materialize_grads` do, without the two calls.
        ctx.to_save, ctx.materialize_grads = node.pick_saved(values), False
        return result

    @staticmethod
    def backward(ctx: Any, *given: Array) -> Arrays:
        if in_use and (mode := private.callers_mode()):
            with using(mode):
                return MinphiOp.backward(ctx, *given)
        node, attributes = ctx.how
        for present in given:
            if present is not None:
                break
        else:
            return (None,) * len(ctx.needs_input_grad)
        kept, found = ctx.saved_tensors, node.descriptions
        for at in node.described:
            kept += (found[at].stand_in(present) if at in found else None,)
        if node.pick_others:
            kept += ctx.others
        gradients = node.pullback(kept, attributes, ctx.watches if node.watched else None, given)
        if node.moves_gradients:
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


def recipe_for(call: Call) -> GradientRecipe:
    needed = [isinstance(value, torch.Tensor) and value.requires_grad for value in call.inputs]
    return GradientRecipe(with_plain_numbers(call), needed, like=torch.Tensor)
