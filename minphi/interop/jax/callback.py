"""One call as a step of XLA's, on XLA's own buffers and stream."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from minphi.backends import dlpack
from minphi.backends.cuda.install import gpu_backend
from minphi.core.attributes import Attributes
from minphi.core.backend import Memory
from minphi.core.dtypes import INT64
from minphi.core.meta import HOST, dense_meta, gpu_device
from minphi.core.modes import Mode, checks_numerics, current_mode, using
from minphi.core.op import Array, Arrays, Op, Run
from minphi.dispatch.arguments import Call
from minphi.dispatch.bind import BoundCall
from minphi.dispatch.call import out_of_memory
from minphi.dispatch.instruments import instrumented, range_checker
from minphi.dispatch.libraries import describe
from minphi.dispatch.observers import profiler
from minphi.dispatch.prepare import Metas, Plan, prepare
from minphi.interop.jax.tracers import TRACERS, varying_with

_held = jax.dtypes.canonicalize_dtype
_libc = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None)
_Environment = ctypes.c_int64 * 16  # room for any platform's fenv_t
_libc.fegetenv(_ORDINARY := _Environment())
_AS_IT_IS = nullcontext()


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
    """It is given a buffer for each result and each passed operand, all in C order.

    Those never overlap and always have one signature, so it keeps a bound call as a program does.
    """

    def __init__(self, call: Call, plan: Plan, mode: Mode | None) -> None:
        op, self._mode, self._metas = call.op, mode, plan.inputs
        arrays = {at: one for at, one in enumerate(call.operands) if isinstance(one, jax.Array)}
        numbers = [None if at in arrays else one for at, one in enumerate(call.operands)]
        self._call = call._replace(operands=tuple(numbers))
        # XLA would have to fill a gradient's stand-ins, so what no kernel reads is not passed.
        self._unread = plan.unread if _is_all_ours(op) else ()
        self.passed = {at: a.dtype for at, a in arrays.items() if op.inputs[at] not in self._unread}
        self._results = _types(plan.outputs)
        self._first = next(i for i, meta in enumerate(plan.outputs) if meta)

    def __call__(self, context: Array, results: Arrays, *buffers: Array) -> None:
        op, _, attributes, _ = self._call
        kind, index = results[self._first].__dlpack_device__()
        stream = None if kind == dlpack.CPU else context.stream
        key: tuple[object, ...] = self, index, stream, profiler.observer
        calls = op.calls
        # XLA has the processor flush subnormals. A worker thread started here would do so for good.
        _libc.fegetenv(theirs := _Environment())
        _libc.fesetenv(_ORDINARY)
        try:
            with using(self._mode) if self._mode or current_mode() else _AS_IT_IS:
                run = calls.get(key) or calls.add(key, self._bind(index, stream))
                run(buffers + results, attributes)
        except MemoryError as error:
            raise out_of_memory(op, error) from None
        finally:
            _libc.fesetenv(theirs)

    def _bind(self, index: int, handle: int | None) -> Run:
        """A function of the passed operands' buffers, and then the results'."""
        device = HOST if handle is None else gpu_device(index)
        plan, numbers = self._plan(device), self._call.operands
        run = instrumented(BoundCall(plan).on_buffers(), self._call, plan, plan.inputs)
        blank, count = [*numbers, *[None] * len(plan.outputs)], len(self.passed)
        places = [*enumerate(self.passed)]
        places += [(count + i, len(numbers) + i) for i, meta in enumerate(plan.outputs) if meta]

        def on_host(buffers: Sequence[Array], attributes: Attributes) -> None:
            operands = blank.copy()
            for given, at in places:
                operands[at] = np.asarray(buffers[given])
            run(operands, attributes)

        if handle is None:
            return on_host
        backend = gpu_backend(device)
        thread, stream = backend.thread, backend.stream(handle)
        stream.claim()  # once, since XLA keeps its streams for as long as its programs

        def on_gpu(buffers: Sequence[Array], attributes: Attributes) -> None:
            operands = blank.copy()
            for given, at in places:
                operands[at] = Memory(buffers[given].__cuda_array_interface__["data"][0])
            previous, thread.stream = thread.stream, stream
            try:
                run(operands, attributes)
            finally:
                thread.stream = previous

        return on_gpu

    def _plan(self, device: str) -> Plan:
        """Where JAX holds a narrower dtype than the op has, it casts around the kernel."""
        op, _, attributes, options = self._call
        op.check_callable()
        metas = [m if not m or m.is_number else m._replace(device=device) for m in self._metas]
        plan = prepare(op, tuple(metas), attributes, options)
        if (self._unread and not _is_all_ours(op)) or _types(plan.outputs) != self._results:
            raise op.redefined("JAX traced it")
        held = [m and m._replace(dtype=self.passed.get(at, m.dtype)) for at, m in enumerate(metas)]
        outputs = [m and dense_meta(m.shape, _held(m.dtype), device) for m in plan.outputs]
        return replace(
            plan, inputs=tuple(held), outputs=tuple(outputs), is_checked=checks_numerics()
        )


def _types(metas: Metas) -> list[object]:
    return [meta and (meta.shape, meta.dtype) for meta in metas]


def _is_all_ours(op: Op) -> bool:
    return all(kernel.is_ours for kernel in op.kernels)
