"""One call as a step of XLA's, on XLA's own buffers and stream."""

import ctypes
import os
from contextlib import nullcontext
from functools import cache

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from minphi.backends import dlpack
from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Buffer, Memory
from minphi.core.dtypes import INT64
from minphi.core.meta import HOST, dense_meta, gpu_device
from minphi.core.modes import Mode, current_mode, using
from minphi.core.op import Array, Arrays, Op
from minphi.dispatch.arguments import Call
from minphi.dispatch.call import dispatch
from minphi.dispatch.instruments import range_checker
from minphi.dispatch.libraries import describe
from minphi.dispatch.prepare import Metas, Plan, prepare
from minphi.eager import by_name
from minphi.eager.tensor import Tensor
from minphi.interop.jax.tracers import TRACERS, varying_with

_held = jax.dtypes.canonicalize_dtype
_libc = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)
_Environment = ctypes.c_int64 * 16  # room for any platform's fenv_t
_libc.fegetenv(_ORDINARY := _Environment())


def operand_metas(call: Call) -> Metas:
    """Without x64, JAX holds as int32 the indices that a backward op takes as int64."""
    metas = []
    for name, operand, where in zip(call.op.inputs, call.operands, call.labels, strict=True):
        read = TRACERS.describe if isinstance(operand, jax.Array) else describe
        meta = None if operand is None else read(operand, where)
        is_narrowed = meta and meta.dtype == _held(INT64)
        is_index = is_narrowed and call.op.is_result_of_root(name)
        metas.append(meta._replace(dtype=INT64) if meta and is_index else meta)
    return tuple(metas)


def call_back(call: Call, mode: Mode | None) -> Arrays:
    """The outputs. Whatever can be checked without values is checked now."""
    plan = prepare(call.op, operand_metas(call), call.attributes, call.options)
    range_checker(plan)(call.operands)
    shapes = tuple([m and jax.ShapeDtypeStruct(m.shape, _held(m.dtype)) for m in plan.outputs])
    if not any(plan.outputs):
        return shapes
    step = _Step(call, plan, mode)
    outputs = buffer_callback(step, shapes)(*[call.operands[at] for at in step.passed])
    return varying_with(call.operands, outputs)


class _Step:
    """It is given a buffer for each result and each passed operand, all in C order."""

    def __init__(self, call: Call, plan: Plan, mode: Mode | None) -> None:
        op, self._mode = call.op, mode
        arrays = {at: one for at, one in enumerate(call.operands) if isinstance(one, jax.Array)}
        numbers = [None if at in arrays else one for at, one in enumerate(call.operands)]
        self._call = call._replace(operands=(*numbers, *[None] * len(op.outputs)))
        # XLA would have to fill a gradient's stand-ins, so what no kernel reads is not passed.
        self._kernels, self._unread = op.kernels, plan.unread if _is_all_ours(op) else ()
        self.passed = [at for at in arrays if op.inputs[at] not in self._unread]
        metas = dict(enumerate(plan.inputs + plan.outputs))
        self._outputs = range(len(op.inputs), len(metas))
        ours = {at: m for at, m in metas.items() if m and (at in arrays or at in self._outputs)}
        held = {at: arrays[at].dtype if at in arrays else _held(m.dtype) for at, m in ours.items()}
        # The dtypes that the op has, where JAX holds a narrower one.
        self._wider = {at: meta.dtype for at, meta in ours.items() if meta.dtype != held[at]}
        self._metas_on = cache(
            lambda device: [(at, dense_meta(m.shape, held[at], device)) for at, m in ours.items()]
        )

    def __call__(self, context: Array, results: Arrays, *buffers: Array) -> None:
        op = self._call.op
        if self._unread and op.kernels is not self._kernels and not _is_all_ours(op):
            raise op.redefined("JAX traced it")
        given = dict(zip((*self.passed, *self._outputs), buffers + results, strict=True))
        kind, index = next(filter(None, results)).__dlpack_device__()
        device = HOST if kind == dlpack.CPU else gpu_device(index)
        stream = nullcontext() if device == HOST else gpu_backend(device).use_stream(context.stream)
        operands = list(self._call.operands)
        for at, meta in self._metas_on(device):
            operands[at] = Tensor(meta, _memory(given[at], device) if at in given else None)
        # XLA has the processor flush subnormals. A worker thread started here would do so for good.
        _libc.fegetenv(theirs := _Environment())
        _libc.fesetenv(_ORDINARY)
        try:
            with stream, using(self._mode) if self._mode or current_mode() else nullcontext():
                self._run(operands)
        finally:
            _libc.fesetenv(theirs)

    def _run(self, operands: list[Array]) -> None:
        op, _, attributes, options = self._call
        narrow = {}
        for at, dtype in self._wider.items():
            if at in self._outputs:
                narrow[at - len(op.inputs)], operands[at] = operands[at], None
            elif at in self.passed:
                operands[at] = by_name.call("cast", operands[at], dtype)
            else:
                operands[at] = Tensor(operands[at]._meta._replace(dtype=dtype), None)
        outputs = op.outputs_of(dispatch(op, tuple(operands), attributes, options))
        for at, out in narrow.items():
            by_name.call("cast", outputs[at], out.dtype, out=out)


def _is_all_ours(op: Op) -> bool:
    return all(kernel.is_ours for kernel in op.kernels)


def _memory(buffer: Array, device: str) -> Buffer:
    if device == HOST:
        return np.asarray(buffer)
    return Memory(buffer.__cuda_array_interface__["data"][0], buffer)
