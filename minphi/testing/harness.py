"""Runs one chosen kernel on host values, and watches what it does to memory."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from minphi.core.backend import Buffer, Memory
from minphi.core.devices import get_backend
from minphi.core.dtypes import DTYPES, FLOATS
from minphi.core.kernel import Kernel
from minphi.core.meta import HOST, TensorMeta
from minphi.core.op import Op
from minphi.core.selection import select
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.bind import BoundCall, bare
from minphi.dispatch.libraries import metas_of
from minphi.dispatch.prepare import CheckedCall, Plan, check_call, plan_call

HostArray: TypeAlias = NDArray[Any]
Values: TypeAlias = dict[str, Any]  # argument name -> NumPy array, number, None or attribute
Arrays: TypeAlias = dict[str, HostArray]  # by name; an absent tensor is left out
Wanted: TypeAlias = tuple[bool, ...] | None

_GUARD_BYTES = 64
_POISONS = (0xFF, 0x55)  # no result can equal both


class Fault(Exception):
    """What is wrong with a kernel, worded to follow its name."""


def call_of(op: Op, values: Values, device: str = HOST) -> CheckedCall:
    def placed(meta: TensorMeta) -> TensorMeta:
        if meta.is_number or device == HOST:
            return meta
        # A device's tensor starts where its memory does.
        return meta._replace(device=device, strides=tuple(map(abs, meta.strides)))

    metas = metas_of(Call(op, tuple(values[name] for name in op.inputs)))
    attributes = tuple(values[attribute.name] for attribute in op.attributes)
    return check_call(op, tuple(meta and placed(meta) for meta in metas), attributes)


def run_kernel(op: Op, kernel: Kernel, values: Values, wanted: Wanted = None) -> Arrays:
    """The kernel gets its inputs with no copy between, so that a write to one of them shows."""
    call = call_of(op, values, kernel.key.backend.lower())
    selection = call.selection.forced(kernel)
    call = replace(call, dtype=DTYPES[kernel.key.dtype], selection=selection)
    try:
        plan = bare(plan_call(call, Options(wanted)))
    except ImportError as error:
        raise Fault(f"cannot be imported: {error}") from error
    return run_plan(plan, values)


def can_run(op: Op, kernel: Kernel, values: Values) -> bool:
    """Whether its `when` holds."""
    if not kernel.conditions[0]:
        return True
    call = call_of(op, values, kernel.key.backend.lower())
    return bool(select(call.selection.request._replace(kernels=(kernel,), key=kernel.key)).kernel)


def run_plan(plan: Plan, values: Values) -> Arrays:
    """Twice, in memory of its own. It raises a Fault for any misuse of that memory."""
    op, runs = plan.op, []
    for poison in _POISONS:
        pairs = zip(op.inputs, plan.inputs, strict=True)
        inputs = {n: Watched(m, poison, values[n]) for n, m in pairs if m and not m.is_number}
        pairs = zip(op.outputs, plan.outputs, strict=True)
        outputs = {name: Watched(meta, poison) for name, meta in pairs if meta}
        arguments = values | {name: tensor.buffer for name, tensor in (inputs | outputs).items()}
        buffers = [arguments.get(name) for name in op.inputs + op.outputs]
        try:
            BoundCall(plan).on_buffers()(buffers, plan.attributes)
            get_backend(plan.device).synchronize()
        except Exception as error:
            raise Fault(f"raises {type(error).__name__}: {error}") from error
        for name, tensor in inputs.items():
            if not np.array_equal(tensor.read(), tensor.initial):
                raise Fault(f"changes its input {name}")
        runs.append({name: tensor.result(name) for name, tensor in outputs.items()})
    for name in runs[0]:
        _check_written(name, *(run[name] for run in runs))
    return runs[0]


def _check_written(name: str, first: HostArray, second: HostArray) -> None:
    left = _is_all(first, _POISONS[0]) & _is_all(second, _POISONS[1])
    if left.any():
        raise Fault(
            f"leaves {np.count_nonzero(left)} of {left.size} elements of {name} unwritten, "
            f"the first at {np.argwhere(left)[0].tolist()}"
        )
    # Float sums may differ between runs, as with atomics. But the first poison is NaN.
    differs = np.isnan(first) != np.isnan(second) if first.dtype in FLOATS else first != second
    if differs.any():
        raise Fault(f"gives a different {name} each time: it reads memory that is still unwritten")


def _is_all(array: HostArray, byte: int) -> NDArray[np.bool_]:
    return np.asarray(array.view(f"u{array.itemsize}") == int.from_bytes([byte] * array.itemsize))


class Watched:
    """A tensor in memory of its own, with poison in its gaps and past its end."""

    def __init__(self, meta: TensorMeta, poison: int, value: HostArray | None = None) -> None:
        self._meta, self._backend = meta, get_backend(meta.device)
        self._low, high = meta.byte_span()
        self.initial = np.full(high - self._low + _GUARD_BYTES, poison, np.uint8)
        if value is not None:
            self._view(self.initial)[...] = value
        if meta.device == HOST:
            self._host = self.initial.copy()
            self.buffer: Buffer = self._view(self._host)
        else:
            self.buffer = self._memory = self._backend.allocate(self.initial.size)
            self._backend.copy_to_device(self._backend.address(self.buffer), self.initial)
            if self._low:  # some stride is negative
                self.buffer = Memory(self._memory.pointer - self._low, self._memory)

    def read(self) -> NDArray[np.uint8]:
        if self._meta.device == HOST:
            return self._host
        content = np.empty_like(self.initial)
        self._backend.copy_to_host(content, self._backend.address(self._memory))
        return content

    def result(self, name: str) -> HostArray:
        content = self.read()
        if not np.array_equal(content[-_GUARD_BYTES:], self.initial[-_GUARD_BYTES:]):
            raise Fault(f"writes past the end of {name}")
        return self._view(content)

    def _view(self, content: NDArray[np.uint8]) -> HostArray:
        meta = self._meta
        return np.ndarray(meta.shape, meta.dtype, content, -self._low, meta.byte_strides())
