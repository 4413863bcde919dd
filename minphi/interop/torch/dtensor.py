"""DTensors: each rank calls the op on its local shards."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.distributed.tensor import DTensor, Replicate

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Arrays, Op, Run
from minphi.dispatch.arguments import Call
from minphi.dispatch.call import check_operands, dispatch
from minphi.dispatch.libraries import Imported, Joiner
from minphi.interop.torch import private
from minphi.interop.torch.arrays import TorchArrays, needs_grad
from minphi.interop.torch.autograd import recipe_for
from minphi.interop.torch.library import copying_in
from minphi.interop.torch.placements import Placed, place


class _DTensors(TorchArrays):
    array_type = DTensor
    keys = {}  # noqa: RUF012
    priority = 3
    is_sharded = True

    def key(self, array: Array) -> object:
        if private.is_watched():
            return None
        return private.dtensor_spec(array), array.requires_grad and torch.is_grad_enabled()

    def imported(self, array: Array, where: str) -> Imported:
        raise TypeError(f"{where} is a DTensor; pass its .to_local() or .full_tensor()")

    def local(self, array: Array) -> Array:
        shard = private.local_tensor(array)  # which may require grad though the DTensor is frozen
        return shard.detach() if torch.is_grad_enabled() and shard.requires_grad else shard

    def joiner(self, call: Call) -> Joiner | None:
        check_operands(call)
        placed = place(call)
        is_ready = _fits_targets(call, placed) and all(
            not isinstance(one, DTensor) or one.placements == wanted
            for one, wanted in zip(call.inputs, placed.inputs, strict=True)
        )
        return partial(_joined, placed) if is_ready and not needs_grad(call.operands) else None

    def intercept(self, call: Call) -> Run:
        op, options = call.op, call.options
        placed, is_recorded = place(call), needs_grad(call.operands)
        if call.targets and (is_recorded or not _fits_targets(call, placed)):
            return copying_in(call, is_recorded, is_traced=True, like=None)
        reads = recipe_for(call).reads if is_recorded else []

        def run(operands: Sequence[Array], attributes: Attributes) -> Array:
            call = Call(op, tuple(operands), attributes, options)
            for target in call.targets:
                self.check_target(operands[target.position], target)
            mesh = _mesh(operands)
            local = [*map(partial(_shard, mesh), operands, placed.inputs, placed.gradients)]
            local += [one if one is None else self.local(one) for one in operands[len(local) :]]
            shards = op.outputs_of(dispatch(op, tuple(local), attributes, options))
            outputs = _joined(placed, call, shards)
            if reads:
                _watch(op, shards, {at: (*call.inputs, *outputs)[at] for at in reads})
            return op.result(outputs)

        return run


def _fits_targets(call: Call, placed: Placed) -> bool:
    return all(call.operands[t.position].placements == placed.results for t in call.targets)


def _mesh(operands: Sequence[Array]) -> Array:
    return next(one.device_mesh for one in operands if isinstance(one, DTensor))


def _shard(mesh: Array, operand: Array, placements: Arrays, gradient: Arrays) -> Array:
    is_recorded = needs_grad([operand])
    if not isinstance(operand, DTensor):
        if not is_recorded:
            return operand
        # A 0-d tensor, whose gradient the ranks must add up.
        operand = DTensor.from_local(operand, mesh, [Replicate()] * mesh.ndim)
    if operand.placements != placements:
        was_partial = any(one.is_partial() for one in operand.placements)
        operand = operand.redistribute(mesh, placements)
        if was_partial and is_recorded:
            # This adds up a partial gradient, which torch 2.8 would only relabel as replicated.
            operand = operand.redistribute(mesh, placements)
    if is_recorded:
        return operand.to_local(grad_placements=gradient)
    return DTENSORS.local(operand)


def _joined(placed: Placed, call: Call, shards: Arrays) -> Arrays:
    written = {target.output: call.operands[target.position] for target in call.targets}
    torch.autograd.graph.increment_version(written.values())
    whole = partial(DTensor.from_local, device_mesh=_mesh(call.operands), placements=placed.results)
    return tuple(
        written[at]
        if at in written
        else m and whole(one, shape=torch.Size(m.shape), stride=m.strides)
        for at, (one, m) in enumerate(zip(shards, placed.outputs, strict=True))
    )


def _watch(op: Op, shards: Arrays, saved: dict[int, Array]) -> None:
    """The gradient saves shards, but torch counts a write to a DTensor only on the DTensor."""
    names = op.inputs + op.outputs
    # Detached, since a result would keep its own node alive.
    aliases = {names[at]: one.detach() for at, one in saved.items() if isinstance(one, DTensor)}
    versions = {name: private.version(one) for name, one in aliases.items()}

    def check(_: Arrays) -> None:
        for name, one in aliases.items():
            if private.version(one) != versions[name]:
                raise RuntimeError(
                    f"{op.name}: its gradient needs {name}, which was overwritten in place; "
                    "use the out-of-place op, or take the gradient first"
                )
        if not private.keeps_graph():
            aliases.clear()

    for node in {one.grad_fn for one in shards if one is not None} - {None}:
        node.register_prehook(check)


DTENSORS = _DTensors()
