"""Where each operand of a call on DTensors must lie, for each rank to work on its own shards."""

from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from minphi.core.op import Array, Arrays
from minphi.dispatch.arguments import Call
from minphi.dispatch.batching import broadcasts
from minphi.dispatch.inplace import check_fit
from minphi.dispatch.libraries import metas_of
from minphi.dispatch.prepare import Metas, prepare
from minphi.infermeta import is_rowwise
from minphi.interop.torch.arrays import with_plain_numbers
from minphi.interop.torch.library import refuse_unsupported


class Placed(NamedTuple):
    """Each has a placement for each dimension of the mesh."""

    inputs: list[Arrays]
    gradients: list[Arrays]
    results: Arrays
    outputs: Metas  # of the whole results


def place(call: Call) -> Placed:
    """The results are sharded like a target, or else like the most sharded, largest input."""
    op, metas = call.op, metas_of(with_plain_numbers(call))
    refuse_unsupported(op.name, list(filter(torch.is_tensor, call.operands)))
    _check_operands(call, metas)
    plan = prepare(op, metas, call.attributes, call.options)
    check_fit(call, metas, plan.outputs)
    shapes = [meta.shape if meta else () for meta in plan.inputs]
    # The axes that can be cut, counted from the end, with their sizes. A gradient op may sum.
    whole = torch.broadcast_shapes(*shapes) if broadcasts(plan) and not op.forward else ()
    sizes = dict(enumerate(whole, -len(whole)))
    if sizes and is_rowwise(op):
        axis = op.named_attributes(call.attributes).get("axis", -1)
        del sizes[axis % len(whole) - len(whole)]

    def spans(shape: tuple[int, ...], axis: int) -> bool:
        return axis in sizes and len(shape) >= -axis and shape[axis] == sizes[axis]

    def cuts(array: Array) -> list[int | None]:
        """A rarer kind of shard, such as a strided one, serves only tensors of its own rank."""
        is_alike = {len(shape) for shape in shapes if shape} == {array.ndim}
        kept = [type(p) is Shard or (is_alike and hasattr(p, "dim")) for p in array.placements]
        pairs = zip(array.placements, kept, strict=True)
        axes = [p.dim % array.ndim - array.ndim if flag else None for p, flag in pairs]
        return [axis if axis and spans(array.shape, axis) else None for axis in axes]

    targets = [call.operands[target.position] for target in call.targets]
    arrays = targets or [one for one in call.operands if isinstance(one, DTensor)]
    model = max(arrays, key=lambda one: (sum(map(bool, cuts(one))), one.numel()))
    axes = list(zip(cuts(model), model.placements, strict=True))

    def placements(shape: tuple[int, ...], if_broadcast: Array) -> Arrays:
        def one(axis: int, own: Array) -> Array:
            if not spans(shape, axis):
                return if_broadcast
            return Shard(len(shape) + axis) if type(own) is Shard else own

        return tuple([one(axis, own) if axis else Replicate() for axis, own in axes])

    # Each rank sums only its own part of a broadcast operand's gradient.
    inputs, gradients = ([placements(s, p) for s in shapes] for p in (Replicate(), Partial()))
    return Placed(inputs, gradients, placements(whole, Replicate()), plan.outputs)


def _check_operands(call: Call, metas: Metas) -> None:
    for target in call.targets:
        if not isinstance(array := call.operands[target.position], DTensor):
            raise target.error(TypeError, "is no DTensor, but the result is", "distribute it")
        if any(placement.is_partial() for placement in array.placements):
            raise target.error(ValueError, f"is placed {array.placements}", "redistribute it")
    mesh = next(one.device_mesh for one in call.operands if isinstance(one, DTensor))
    for operand, meta, where in zip(call.operands, metas, call.labels, strict=True):
        if isinstance(operand, DTensor):
            if operand.device_mesh != mesh:
                raise ValueError(
                    f"{where} is on {operand.device_mesh}, and another operand on {mesh}; "
                    "distribute them over one mesh"
                )
        elif meta and (meta.shape or not _may_be_a_scalar(operand)):
            raise TypeError(
                f"{where} is a {meta} {type(operand).__name__} among DTensors, and could differ "
                "between ranks; make it a DTensor with distribute_tensor or DTensor.from_local"
            )


def _may_be_a_scalar(operand: Array) -> bool:
    """Another kind's key does not show its shape, so a later call would go unchecked."""
    return type(operand) is np.ndarray or isinstance(
        operand, torch.Tensor | np.generic | int | float
    )
