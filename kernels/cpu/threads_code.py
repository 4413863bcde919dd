"""The native loop in which threads claim and run tasks."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, void
from numba.core import cgutils
from numba.extending import intrinsic

from minphi.kernels.compile.scalar_code import I32, I64
from minphi.kernels.cpu.threads import WORKER, Slot

KERNEL, WORDS, UNCLAIMED, UNFINISHED = map(int, Slot)
# Some 100 µs of pauses: enough to bridge one op to the next, and no more.
_IDLE_SPINS = 5000


@intrinsic
def _read(_: Any, state: Any, slot: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "acquire", 8, typ=I64)

    return int64(state, int64), emit


@intrinsic
def _add(_: Any, state: Any, slot: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "acq_rel")

    return int64(state, int64, int64), emit


@intrinsic
def _decrement_from(_: Any, state: Any, slot: Any, expected: Any) -> Any:
    """Compare-and-swap. Returns what the slot held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        slot, lower = builder.gep(args[0], [args[1]]), builder.sub(args[2], I64(1))
        return builder.extract_value(builder.cmpxchg(slot, args[2], lower, "acq_rel", "acquire"), 0)

    return int64(state, int64, int64), emit


@intrinsic
def _call(_: Any, kernel: Any, words: Any, task: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64, I32])
        builder.call(
            builder.inttoptr(args[0], kind.as_pointer()), [args[1], builder.trunc(args[2], I32)]
        )

    return void(int64, int64, int64), emit


def _call_by_name(builder: Any, name: str, returns: Any) -> None:
    kind = ir.FunctionType(returns, [])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine().lower() in ("x86_64", "amd64"):
            _call_by_name(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return void(), emit


@intrinsic
def _yield_core(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        name = "SwitchToThread" if platform.system() == "Windows" else "sched_yield"
        _call_by_name(builder, name, I32)

    return void(), emit


def build(_: None) -> Callable[..., None]:
    def serve(state: Any, tasks: int) -> None:
        """The caller posts `tasks` and returns when they are done; a worker, when it is idle."""
        if tasks != WORKER:
            _add(state, UNFINISHED, tasks)
            _add(state, UNCLAIMED, tasks)
        idle = 0
        while idle < _IDLE_SPINS if tasks == WORKER else _read(state, UNFINISHED) > 0:
            left = _read(state, UNCLAIMED)
            if left > 0 and _decrement_from(state, UNCLAIMED, left) == left:
                # The job cannot end before this task does, so these slots are still its own.
                _call(_read(state, KERNEL), _read(state, WORDS), left - 1)
                _add(state, UNFINISHED, -1)
                idle = 0
            else:
                idle += 1
                _pause()
                if idle % 256 == 0:
                    _yield_core()  # the thread being waited for may need this core

    return serve
