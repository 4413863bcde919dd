"""PyTorch: whether a call goes through autograd, `torch.library`, or straight to a kernel."""

from typing import Any

import torch
from torch.autograd import forward_ad

from minphi.core.factory import KernelFactory
from minphi.dispatch.inplace import check_target_shape
from minphi.eager.adapters import torch_autograd, torch_library
from minphi.eager.adapters.torch_arrays import PLAIN, TorchArrays, has_tangent, is_abstract
from minphi.eager.adapters.torch_direct import (
    dispatch_modes,
    is_jit_tracing,
    is_transforming,
    shortcut,
)
from minphi.eager.apply import BY_TYPE, apply_as_tensors, apply_converted
from minphi.eager.foreign import SHORTCUTS
from minphi.eager.tracing import Arguments

_SIMPLE = PLAIN | BY_TYPE


class _Torch(TorchArrays):
    def apply(self, call: Arguments) -> Any:
        tensors = [operand for operand in call.operands if isinstance(operand, torch.Tensor)]
        _refuse_transforms(call.op.name, tensors)
        is_recorded = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
        is_traced = bool(dispatch_modes()) or any(map(is_abstract, tensors))
        run = torch_library.call_through if is_traced else self.compute_directly
        if not call.inplace:
            return torch_autograd.record(call, run, self.apply) if is_recorded else run(call)
        if isinstance(target := call.target, torch.Tensor):
            self._check_target(call, is_recorded)
            if is_recorded or is_traced or target.is_neg():
                return target.copy_(self._result_for_target(call, is_recorded))
        return apply_as_tensors(call)

    def compute_directly(self, call: Arguments) -> Any:
        return _untraced(call.op.name, *call[1:])

    def _check_target(self, call: Arguments, is_recorded: bool) -> None:
        op, target = call.op, call.target
        if is_recorded and target.is_leaf and target.requires_grad:
            raise RuntimeError(
                f"{op.name}_: {op.inplace} is a leaf tensor that requires grad; "
                f"update it under torch.no_grad(), or use {op.name}"
            )
        if target.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                f"{op.name}_: {op.inplace} is an inference tensor; "
                f"update it under torch.inference_mode(), or use {op.name}"
            )

    def _result_for_target(self, call: Arguments, is_recorded: bool) -> Any:
        target = self.describe(call.target, call.op.name)
        call = torch_autograd.apart_from_target(call) if is_recorded else call
        result = self.apply(call._replace(inplace=False))
        check_target_shape(call.op, target, tuple(result.shape))
        return result


def _refuse_transforms(name: str, tensors: list[Any]) -> None:
    if is_transforming() or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        raise NotImplementedError(
            f"{name}: torch.func and batched gradients are not supported; "
            "use torch.autograd, and broadcast in place of vmap"
        )
    if is_jit_tracing():
        raise NotImplementedError(f"{name}: torch.jit.trace is not supported; use torch.compile")
    if forward_ad._current_level >= 0 and any(map(has_tangent, tensors)):
        raise NotImplementedError(
            f"{name}: forward-mode gradients are not supported; use backward()"
        )


def _compute(name: str, *arguments: Any) -> Any:
    return adapter.compute(Arguments(KernelFactory.op(name), *arguments))


def _with_care(name: str, operands: Any, attributes: Any, wanted: Any, inplace: bool) -> Any:
    """Autograd's calls come this way, and need no search for the library that decides."""
    op = KernelFactory.op(name)
    if inplace or len(operands) != len(op.inputs) or not _SIMPLE.issuperset(map(type, operands)):
        return apply_converted(name, operands, attributes, wanted, inplace)
    return adapter.apply(Arguments(op, operands, attributes, wanted, inplace))


adapter = _Torch()
_untraced = shortcut(adapter, _compute, heeds_tracers=False)
torch_library.register(adapter.compute_directly, adapter.apply)
SHORTCUTS.update(dict.fromkeys(PLAIN, shortcut(adapter, _with_care, heeds_tracers=True)))
