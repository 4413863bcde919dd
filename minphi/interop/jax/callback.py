"""One call as a step of XLA's, on XLA's own buffers and stream."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import jax
from jax.experimental.buffer_callback import buffer_callback

from minphi.backends import dlpack
from minphi.backends.cpu import address_of
from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Memory
from minphi.core.dtypes import INT64
from minphi.core.meta import HOST, TensorMeta, dense_meta, gpu_device
from minphi.core.modes import Mode, using
from minphi.core.op import Array, Arrays, Op
from minphi.dispatch.arguments import Call
from minphi.dispatch.call import dispatch
from minphi.dispatch.instruments import range_checker
from minphi.dispatch.libraries import describe
from minphi.dispatch.prepare import Metas, prepare
from minphi.eager import by_name
from minphi.eager.tensor import Tensor
from minphi.interop.jax.tracers import TRACERS

_libc = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
_Environment = ctypes.c_int64 * 16  # room for any platform's fenv_t
_libc.fegetenv(_ORDINARY := _Environment())


def operand_metas(call: Call) -> Metas:
    """Without x64, JAX holds as int32 the indices that a backward op takes as int64."""
    metas = []
    for name, operand, where in zip(call.op.inputs, call.operands, call.labels, strict=True):
        read = TRACERS.describe if isinstance(operand, jax.Array) else describe
        meta = None if operand is None else read(operand, where)
        is_narrowed = meta and meta.dtype == jax.dtypes.canonicalize_dtype(INT64)
        is_index = is_narrowed and call.op.is_result_of_root(name)
        metas.append(meta._replace(dtype=INT64) if meta and is_index else meta)
    return tuple(metas)


def call_back(call: Call, mode: Mode | None) -> Arrays:
    """The outputs. Whatever can be checked without values is checked now."""
    op, _, attributes, options = call
    plan = prepare(op, metas := operand_metas(call), attributes, options)
    range_checker(plan)(call.operands)
    # XLA would fill in the stand-ins of a gradient's unread inputs, so they are not passed.
    kernels, unread = op.kernels, plan.unread if _has_only_our_kernels(op) else ()
    is_array = [isinstance(one, jax.Array) for one in call.operands]
    numbers = [None if flag else one for one, flag in zip(call.operands, is_array, strict=True)]
    passed = [at for at, name in enumerate(op.inputs) if is_array[at] and name not in unread]

    def run(context: Array, results: Arrays, *buffers: Array) -> None:
        if unread and op.kernels is not kernels and not _has_only_our_kernels(op):
            raise op.redefined("JAX traced it")
        kind, index = next(one for one in results if one is not None).__dlpack_device__()
        device = HOST if kind == dlpack.CPU else gpu_device(index)
        stream = nullcontext() if device == HOST else gpu_backend(device).use_stream(context.stream)
        with _keeping_subnormals(), using(mode), stream:
            given, operands = dict(zip(passed, buffers, strict=True)), list(numbers)
            for at, meta in enumerate(metas):
                if meta and is_array[at]:
                    tensor = _tensor(given.get(at), meta, device)
                    is_narrow = tensor.dtype != meta.dtype
                    operands[at] = by_name.call("cast", tensor, meta.dtype) if is_narrow else tensor
            pairs = list(zip(results, plan.outputs, strict=True))
            outs = [meta and _tensor(result, meta, device) for result, meta in pairs]
            direct = [
                out if meta and out.dtype == meta.dtype else None
                for out, meta in zip(outs, plan.outputs, strict=True)
            ]
            outputs = op.outputs_of(dispatch(op, (*operands, *direct), attributes, options))
            for out, output in zip(outs, outputs, strict=True):
                if out is not output:
                    by_name.call("cast", output, out.dtype, out=out)

    held = jax.dtypes.canonicalize_dtype
    shapes = tuple([m and jax.ShapeDtypeStruct(m.shape, held(m.dtype)) for m in plan.outputs])
    if not any(plan.outputs):
        return shapes
    return tuple(buffer_callback(run, shapes)(*[call.operands[at] for at in passed]))


def _has_only_our_kernels(op: Op) -> bool:
    return all(kernel.is_ours for kernel in op.kernels)


def _tensor(buffer: Array, meta: TensorMeta, device: str) -> Tensor:
    """Over one of XLA's buffers, which are in C order, or over nothing."""
    if buffer is None:
        return Tensor(meta._replace(device=device), None)
    array = dlpack.consume(buffer, None)
    memory = array if device == HOST else Memory(address_of(array), array)
    return Tensor(dense_meta(meta.shape, array.dtype, device), memory)


@contextmanager
def _keeping_subnormals() -> Iterator[None]:
    """XLA has the processor flush them, and any worker thread started here would do so for good."""
    _libc.fegetenv(theirs := _Environment())
    _libc.fesetenv(_ORDINARY)
    try:
        yield
    finally:
        _libc.fesetenv(theirs)
