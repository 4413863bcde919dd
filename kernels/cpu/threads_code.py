"""The native loop in which threads claim and run tasks."""

import platform
from collections.abc import Callable

from llvmlite import ir
from numba import int64, void

from minphi.kernels.compile.aliases import Builder, Pointer, Value
from minphi.kernels.compile.cpu_toolchain import WORDS, primitive
from minphi.kernels.compile.scalar_code import I32, I64, call_function
from minphi.kernels.cpu.threads import ARGUMENT, KERNEL, UNCLAIMED, UNFINISHED, WORKER

# Some 100 µs of pauses: enough to bridge one op to the next, and no more.
_IDLE_SPINS = 5000


@primitive(int64(WORDS, int64))
def _read(builder: Builder, state: Value, slot: Value) -> Value:
    return builder.load_atomic(builder.gep(state, [slot]), "acquire", 8, typ=I64)


@primitive(int64(WORDS, int64, int64))
def _add(builder: Builder, state: Value, slot: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", builder.gep(state, [slot]), amount, "acq_rel")


@primitive(int64(WORDS, int64, int64))
def _decrement_from(builder: Builder, state: Value, slot: Value, expected: Value) -> Value:
    """Compare-and-swap. Returns what the slot held."""
    slot, lower = builder.gep(state, [slot]), builder.sub(expected, I64(1))
    return builder.extract_value(builder.cmpxchg(slot, expected, lower, "acq_rel", "acquire"), 0)


@primitive(void(int64, int64, int64))
def _call(builder: Builder, kernel: Value, words: Value, task: Value) -> None:
    kind = ir.FunctionType(ir.VoidType(), [I64, I32])
    builder.call(builder.inttoptr(kernel, kind.as_pointer()), [words, builder.trunc(task, I32)])


@primitive(void())
def _pause(builder: Builder) -> None:
    if platform.machine().lower() in ("x86_64", "amd64"):
        call_function(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(void())
def _yield_core(builder: Builder) -> None:
    name = "SwitchToThread" if platform.system() == "Windows" else "sched_yield"
    call_function(builder, name, I32)


def build(_: None) -> Callable[..., None]:
    def serve(state: Pointer, tasks: int) -> None:
        """The caller posts `tasks` and returns when they are done; a worker, when it is idle."""
        if tasks != WORKER:
            _add(state, UNFINISHED, tasks)
            _add(state, UNCLAIMED, tasks)
        idle = 0
        while idle < _IDLE_SPINS if tasks == WORKER else _read(state, UNFINISHED) > 0:
            left = _read(state, UNCLAIMED)
            if left > 0 and _decrement_from(state, UNCLAIMED, left) == left:
                # The job cannot end before this task does, so these slots are still its own.
                _call(_read(state, KERNEL), _read(state, ARGUMENT), left - 1)
                _add(state, UNFINISHED, -1)
                idle = 0
            else:
                idle += 1
                _pause()
                if idle % 256 == 0:
                    _yield_core()  # the thread being waited for may need this core

    return serve
