"""Every use of PyTorch's private API. Each is much quicker than the public one, if there is one."""

import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

from minphi.core import modes
from minphi.core.op import Array
from minphi.interop.torch import check_version
from minphi.interop.torch.layout import LOW_ADDRESS, layout_reader

check_version()
_C = torch._C
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
is_transforming: Callable[[], bool] = _C._are_functorch_transforms_active
is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_legacy_batched: Callable[[Array], bool] = _C._functorch.is_legacy_batchedtensor
is_wrapped: Callable[[Array], bool] = _C._functorch.is_functorch_wrapped_tensor
# A pullback's saved tensors are still wrapped for a transform that has returned.
unwrap_if_dead: Callable[[Array], Array] = _C._functorch.unwrap_if_dead
forward_mode_on = partial(forward_ad._set_fwd_grad_enabled, True)
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
# Of a DTensor: its mesh, placements, shape, strides and dtype; and its shard, without autograd.
dtensor_spec, local_tensor = attrgetter("_spec"), attrgetter("_local_tensor")
below_autograd = _C._AutoDispatchBelowAutograd
is_below_autograd: Callable[[], bool] = partial(
    _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.AutogradFunctionality
)
is_zero_tensor: Callable[[Array], bool] = torch.Tensor._is_zerotensor
LIBRARY: str = _C.__file__
_is_nested = attrgetter("is_nested")
_grad_enabled = torch.is_grad_enabled


def _has_no_memory(tensor: Array) -> bool:
    if tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize:
        return False
    return bool(is_wrapped(tensor) or tensor.numel())


def _first_layout(tensor: Array) -> object:
    """The reader is compiled, which must not happen, or fail, during `import torch`."""
    global _layout
    _layout = layout_reader(_has_no_memory)
    return _layout(tensor)


_layout: Callable[[Array], object] = _first_layout


def tensor_key(tensor: Array) -> tuple[object, ...] | None:
    """All that a bound call depends on; None if a tracer is on, or its memory is not its values."""
    if dispatch_modes() or is_transforming() or is_jit_tracing() or forward_ad._current_level >= 0:
        return None
    if tensor.is_neg() or not (layout := _layout(tensor)):
        return None
    return layout, tensor.requires_grad and _grad_enabled()


def list_reader(arrays: Sequence[Array]) -> Callable[[Sequence[Array]], list[int] | None]:
    """Dynamo's guards compare a whole list in C++, in a tenth of the time of its keys."""
    guards = _C._dynamo.guards.TensorGuards(
        *arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    modes, address = (_grad_enabled(), torch.is_inference_mode_enabled()), torch.Tensor.data_ptr

    def read(given: Sequence[Array]) -> list[int] | None:
        if modes != (_grad_enabled(), torch.is_inference_mode_enabled()):
            return None
        # The first one's key shows whether a tracer is on. The guards abort the process at a
        # tensor that has no strides, and that is nested or has no address.
        if tensor_key(given[0]) is None or any(map(_is_nested, given)):
            return None
        try:
            addresses = list(map(address, given))
        except RuntimeError:
            return None
        if not guards.check(*given):
            return None
        if min(addresses) < LOW_ADDRESS:
            pairs = zip(given, addresses, strict=True)
            if any(_has_no_memory(tensor) for tensor, at in pairs if at < LOW_ADDRESS):
                return None
        return addresses

    return read


def callers_mode() -> modes.Mode | None:
    """On a thread of autograd's own, the mode of the thread that waits in `backward`.

    None if several wait in different modes. torch's thread-local Python objects would tell them
    apart, but in 2.11 storing one frees it.
    """
    engine = torch.autograd.graph._engine_run_backward.__code__
    if modes.current_mode() or _C._current_graph_task_id() < 0:
        return None
    if any(frame.f_code is engine for frame, _ in traceback.walk_stack(sys._getframe())):
        return None  # this is the caller's own thread
    waiting = [thread for thread, top in sys._current_frames().items() if top.f_code is engine]
    found = {[None, *modes.in_use.get(thread, ())][-1] for thread in waiting}
    return found.pop() if len(found) == 1 else None


def is_watched() -> bool:
    """Whether a tracer, a transform or forward mode is on."""
    return bool(dispatch_modes() or is_transforming() or forward_ad._current_level >= 0)


def is_functionalizing() -> bool:
    kinds = [one.key() for one in _C._functorch.get_interpreter_stack() or ()]
    return _C._functorch.TransformType.Functionalize in kinds


def unwrapped(tensor: Array) -> Array:
    """What lies under all of `torch.func`'s wrappers."""
    return unwrapped(_C._functorch.get_unwrapped(tensor)) if is_wrapped(tensor) else tensor


def batch_levels(tensor: Array) -> set[int]:
    """One for each `vmap` that maps over it."""
    if not is_wrapped(tensor):
        return set()
    own = [_C._functorch.maybe_get_level(tensor)] * _C._functorch.is_batchedtensor(tensor)
    return {*own, *batch_levels(_C._functorch.get_unwrapped(tensor))}


def name_result_type(kind: Array) -> None:
    """So that an exported program that returns this named tuple can be saved and loaded."""
    if kind not in _pytree.SUPPORTED_NODES:
        name = ".".join(("minphi.Result", *kind._fields))
        _pytree._register_namedtuple(kind, serialized_type_name=name)


def version(tensor: Array) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def base_of(tensor: Array) -> Array:
    return tensor if tensor._base is None else tensor._base


def stream_reader(index: int) -> Callable[[], int]:
    """The public `current_stream` builds an object, which takes as long as a launch."""
    return partial(_C._cuda_getCurrentRawStream, index)


def quick_empty(device_type: str) -> Callable[..., Array]:
    """What compiled code allocates with. It takes half the time, but knows only the current GPU."""
    allocate: Callable[..., Array] = getattr(_C._dynamo.guards, f"_empty_strided_{device_type}")
    return allocate


def quick_apply(function: Array, slots: tuple[str, ...]) -> Callable[..., Array]:
    """`function.apply` without its handling of `torch.func`, for when no transform is active.

    Its `ctx` gets `slots`, which spare it a dict, and calls `backward` without looking it up.
    """
    node, members = function._backward_cls, {"__slots__": slots, "apply": function.backward}
    function._backward_cls = type(node.__name__, (node,), members)
    apply: Callable[..., Array] = super(torch.autograd.Function, function).apply
    return apply
