"""PyTorch: whether a call goes through autograd, `torch.library`, or straight to a kernel."""

from collections.abc import Sequence

import numpy as np
import torch

from minphi.backends.cpu import array_over
from minphi.backends.openmp import share_threads_of
from minphi.core.attributes import Attributes
from minphi.core.backend import Memory
from minphi.core.op import Array, Run
from minphi.dispatch.arguments import Call
from minphi.dispatch.call import bind_arrays, bind_importing, dispatch
from minphi.dispatch.inplace import check_apart, check_fit
from minphi.dispatch.libraries import library_of, metas_of, plain_operand, region_of
from minphi.dispatch.prepare import check_call
from minphi.eager.tensor import to_tensor
from minphi.interop.torch import check_version, private
from minphi.interop.torch.arrays import (
    TorchArrays,
    check_memory,
    is_abstract,
    needs_grad,
    with_plain_numbers,
)
from minphi.interop.torch.autograd import MinphiOp, quick_apply, recipe_for, recording
from minphi.interop.torch.func import apply_transformed, is_transformed
from minphi.interop.torch.operator import call_operator


class _Torch(TorchArrays):
    def check_ahead(self, call: Call) -> None:
        is_own = all(isinstance(call.operands[t.position], torch.Tensor) for t in call.targets)
        for operand, where in zip(call.operands, call.labels, strict=True):
            if isinstance(operand, torch.Tensor) and not is_own:
                self.imported(operand, where)
            elif isinstance(operand, torch.Tensor) and not is_abstract(operand):
                check_memory(operand, self.describe(operand, where), where)

    def intercept(self, call: Call) -> Run | None:
        tensors = [operand for operand in call.operands if isinstance(operand, torch.Tensor)]
        is_recorded = needs_grad(tensors)
        is_plain, is_traced, is_func = all(map(self.is_plain, tensors)), False, False
        if not is_plain:  # and then the call has no key, so what is returned here runs only once
            refuse_unsupported(call.op.name, tensors)
            is_func = is_transformed(tensors)
            is_traced = bool(private.dispatch_modes()) or any(map(is_abstract, tensors))
        else:
            for operand, where in zip(call.operands, call.labels, strict=True):
                if isinstance(operand, torch.Tensor):
                    check_memory(operand, self.describe(operand, where), where)
            if not is_recorded:
                return None
        if targets := [call.operands[target.position] for target in call.targets]:
            if not all(isinstance(target, torch.Tensor) for target in targets):
                return bind_importing(call, self)  # which refuses whatever torch is following
            if is_recorded or is_traced or is_func or any(target.is_neg() for target in targets):
                return copying_in(call, is_recorded, is_traced, is_func)
        if is_func:
            return lambda *_: apply_transformed(call)
        op, options = call.op, call.options

        def traced(operands: Sequence[Array], attributes: Attributes) -> Array:
            return call_operator(Call(op, tuple(operands), attributes, options))

        def record_apart(operands: Sequence[Array], attributes: Attributes) -> Array:
            call = Call(op, tuple(operands), attributes, options)
            return recording(call, run, MinphiOp.apply)(operands, attributes)

        run = traced if is_traced else bind_arrays(call, self)
        if not is_recorded:
            return run
        # Calls share a node only if their key gives every shape.
        is_shared = all(library_of(operand).is_plain(operand) for operand in call.operands)
        return recording(call, run, quick_apply) if is_shared else record_apart


def copying_in(
    call: Call,
    is_recorded: bool,
    is_traced: bool,
    is_func: bool = False,
    like: type | None = torch.Tensor,
) -> Run:
    """The results are computed apart, and `copy_` tells autograd or a tracer of the write."""
    op, options, targets = call.op, call.options, call.targets
    if is_func or (is_recorded and not is_traced):  # the recipe takes a valid call
        check_call(op, metas_of(with_plain_numbers(call)), call.attributes)
    recipe = recipe_for(call) if is_recorded and not is_func else None

    def run(operands: Sequence[Array], attributes: Attributes) -> Array:
        call = Call(op, tuple(operands), attributes, options)
        arrays = [operands[target.position] for target in targets]
        for target, array in zip(targets, arrays, strict=True):
            TORCH.check_target(array, target)
        if len(targets) > 1:
            check_apart(targets, _in_one_storage(arrays) if is_traced else arrays)
        inputs, apart = call.inputs, options._replace(inplace=False, like=like)
        if is_func:  # whose wrappers hide what an outer gradient will save
            shared = [any(_have_one_base(value, array) for array in arrays) for value in inputs]
            inputs = tuple([v.clone() if s else v for v, s in zip(inputs, shared, strict=True)])
        elif recipe:
            inputs = recipe.apart_from_targets(
                call, _have_one_base if is_traced else _overlap, _copy
            )
        result = dispatch(op, inputs, attributes, apart)
        outputs = op.outputs_of(result)
        results = tuple([None if one is None else TORCH.describe(one, "") for one in outputs])
        check_fit(call, metas_of(call), results)
        for target, array in zip(targets, arrays, strict=True) if is_func else ():
            if private.batch_levels(outputs[target.output]) - private.batch_levels(array):
                problem = "is not batched by vmap, but the result is"
                raise target.error(RuntimeError, problem, "map over it too")
        for target, array in zip(targets, arrays, strict=True):
            array.copy_(outputs[target.output])
            if not is_traced:
                region_of(array).note_write(target.caller)
        return call.with_targets(result)

    return run


def _have_one_base(value: Array, target: Array) -> bool:
    return isinstance(value, torch.Tensor) and _base(value) is _base(target)


def _base(tensor: Array) -> Array:
    return private.base_of(private.unwrapped(tensor))


def _overlap(value: Array, target: Array) -> bool:
    """Views of one base count even if they are apart, since they share a version counter."""
    array = value if isinstance(value, torch.Tensor) else plain_operand(value, "")
    return _have_one_base(value, target) or region_of(array).overlaps(region_of(target))


def _copy(value: Array) -> Array:
    if isinstance(value, torch.Tensor):
        return value.clone()
    tensor = to_tensor(value)
    return tensor._as(tensor.device, tensor.dtype, copy=True)


def _in_one_storage(tensors: list[Array]) -> list[Array]:
    """Traced tensors have no addresses. These arrays, never read, overlap where they would."""
    tensors = list(map(private.unwrapped, tensors))
    bases = [id(private.base_of(tensor)) for tensor in tensors]
    arrays = []
    for tensor, base in zip(tensors, bases, strict=True):
        if bases.count(base) == 1:
            arrays.append(np.empty(0))
            continue
        meta = TORCH.describe(tensor, "")
        meta = meta._replace(
            shape=tuple(map(int, meta.shape)), strides=tuple(map(int, meta.strides))
        )
        start = (bases.index(base) + 1 << 48) + int(tensor.storage_offset()) * tensor.itemsize
        arrays.append(array_over(Memory(start), meta))
    return arrays


def refuse_unsupported(name: str, tensors: list[Array]) -> None:
    is_sharded = any(library_of(private.unwrapped(tensor)).is_sharded for tensor in tensors)
    if is_sharded and is_transformed(tensors):
        raise NotImplementedError(
            f"{name}: DTensors are not supported under torch.func or forward mode; "
            "transform a function of their .to_local()"
        )
    if any(map(private.is_legacy_batched, tensors)):
        raise NotImplementedError(
            f"{name}: is_grads_batched and vectorize=True are not supported; "
            "use torch.func.jacrev, or torch.vmap over the gradient"
        )
    if private.is_functionalizing():
        raise NotImplementedError(f"{name}: functionalize is not supported; use torch.compile")
    if private.is_jit_tracing():
        raise NotImplementedError(f"{name}: torch.jit.trace is not supported; use torch.compile")


check_version()
share_threads_of(private.LIBRARY)
TORCH = _Torch()
