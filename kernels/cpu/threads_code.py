"""The native loop in which threads claim and run tasks."""

import platform

from llvmlite import ir

from minphi.kernels.compile.builder_code import I32, I64, VOID, Expr, Function, where
from minphi.kernels.compile.cpu import ENTRY, Source
from minphi.kernels.cpu.threads import ARGUMENT, KERNEL, UNCLAIMED, UNFINISHED, WORKER

# Some 100 µs of pauses: enough to bridge one op to the next, and no more.
_IDLE_SPINS = 5000


def build(_: None) -> Source:
    """The caller posts `tasks` and returns when they are done; a worker, when it is idle."""
    f = Function(ir.Module(), ENTRY, [I64.as_pointer(), I32])
    b, state, tasks = f.builder, f.arguments[0], f.arguments[1].cast("sext", I64)

    def read(slot: int) -> Expr:
        return Expr(b, b.load_atomic(state.at(slot).value, "acquire", 8, typ=I64))

    def add(slot: int, amount: Expr) -> None:
        b.atomic_rmw("add", state.at(slot).value, amount.value, "acq_rel")

    with f.when(tasks != WORKER):
        add(UNFINISHED, tasks)
        add(UNCLAIMED, tasks)
    idle = f.variable(f.constant(0))
    with f.repeat(lambda: where(tasks == WORKER, idle < _IDLE_SPINS, read(UNFINISHED) > 0)):
        idle += 1
        with f.when((left := read(UNCLAIMED)) > 0):
            slot, lower = state.at(UNCLAIMED).value, (left - 1).value
            with f.when(Expr(b, b.cmpxchg(slot, left.value, lower, "acq_rel", "acquire")).field(1)):
                # The job cannot end before this task does, so these slots are still its own.
                f.call(read(KERNEL), VOID, read(ARGUMENT), (left - 1).cast("trunc", I32))
                add(UNFINISHED, f.constant(-1))
                idle.set(0)
        with f.when(idle > 0):
            if platform.machine().lower() in ("x86_64", "amd64"):
                f.call("llvm.x86.sse2.pause", VOID)
            with f.when(idle % 256 == 0):  # the thread being waited for may need this core
                f.call("SwitchToThread" if platform.system() == "Windows" else "sched_yield", I32)
    f.leave()
    return Source((str(f.module),))


def build_join(_: None) -> Source:
    """What each thread of an OpenMP team runs: a job's tasks, until none is left."""
    f = Function(ir.Module(), ENTRY, [I64.as_pointer()])
    (job,), left = f.arguments, f.variable(f.constant(0))

    def claim() -> Expr:
        left.set(Expr(f.builder, f.builder.atomic_rmw("sub", job.at(2).value, I64(1), "monotonic")))
        return left > 0

    with f.repeat(claim):
        f.call(job[0], VOID, job[1], (left - 1).cast("trunc", I32))
    f.leave()
    return Source((str(f.module),))
