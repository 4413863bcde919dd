"""The CPU elementwise engine: binds a loop to a compiled kernel and its words."""

from operator import itemgetter

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.kernels.compile.cpu import load_kernel
from minphi.kernels.cpu.map import schedule
from minphi.kernels.cpu.map.gathering import NO_GATHERING, plan_gathering, runs_without_simd
from minphi.kernels.cpu.map.schedule import ANY, NONE, UNIT, CpuVariant, LoopSchedule
from minphi.kernels.cpu.threads import runner
from minphi.kernels.cpu.words import call_packer, pack_constants
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import ceil_div
from minphi.kernels.plan.strips import bind_in_strips

_STRIP_BYTES = 256


def bind_loop(loop: Loop, backend: Backend) -> Launch:
    if tiled := schedule.plan_tiles(loop):
        return _bind(*tiled)
    return bind_in_strips(loop, _STRIP_BYTES, _bind_rows)


def _bind_rows(loop: Loop) -> Launch:
    if runs_without_simd(loop):
        strides, gathering = (ANY,) * len(loop.positions), NO_GATHERING
    else:
        strides = tuple([UNIT if stride else NONE for stride in loop.inner.strides])
        loop, gathering = plan_gathering(loop)
    variant = CpuVariant(loop.body, strides, loop.inner_is_kept)
    return _bind(loop, variant, schedule.plan_schedule(loop, gathering), gathering.table)


def _bind(loop: Loop, variant: CpuVariant, tasks: LoopSchedule, table: bytes = b"") -> Launch:
    body, count = loop.body, ceil_div(tasks.units, tasks.units_per_task) * tasks.splits
    kernel = load_kernel("minphi.kernels.cpu.map.loop_code:build", variant, body.struct_codes)
    run = runner(kernel, count)
    constants = pack_constants(tasks, loop.kept + loop.swept, body.itemsizes) + table
    if count == 1:
        return Launch(kernel.built_in(loop.positions, constants))
    pack, operands = call_packer(body.struct_codes), itemgetter(*loop.positions)

    def launch_and_combine(*addresses: object) -> None:
        partials = np.empty(tasks.splits * tasks.kept, body.dtype)
        run(words := pack(*operands(addresses), address_of(partials)) + constants, 0)
        kernel.run(words, schedule.COMBINE)

    def launch(*addresses: object) -> None:
        run(pack(*operands(addresses), 0) + constants, 0)

    return Launch(launch_and_combine if body.sums and tasks.splits > 1 else launch)
