"""The CPU elementwise engine: binds a loop to the driver, a compiled block and their words."""

import struct
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.backend import Backend
from minphi.core.dtypes import FLOAT32
from minphi.core.kernel import Launch
from minphi.kernels.compile.cpu import NativeKernel, assembly, load_kernel
from minphi.kernels.cpu.entry import built_in
from minphi.kernels.cpu.map import schedule
from minphi.kernels.cpu.map.gathering import (
    COLUMN_TILE,
    NO_GATHERING,
    Gathering,
    plan_gathering,
    runs_without_simd,
)
from minphi.kernels.cpu.map.schedule import ANY, NONE, UNIT, CpuVariant, LoopSchedule
from minphi.kernels.cpu.threads import runner
from minphi.kernels.cpu.words import call_packer, pack_constants
from minphi.kernels.plan.body import Body
from minphi.kernels.plan.loops import Loop, Positions
from minphi.kernels.plan.spaces import ceil_div
from minphi.kernels.plan.strips import bind_in_strips, in_strips

_BLOCK = "minphi.kernels.cpu.map.block_code:build"
STRIP_BYTES = 256


def piece_length(body: Body, row_length: int) -> int:
    return COLUMN_TILE


class Job(NamedTuple):
    """A loop as its driver takes it."""

    body: Body
    positions: Positions
    driver: NativeKernel
    schedule: LoopSchedule[int]
    constants: bytes

    @property
    def tasks(self) -> int:
        return ceil_div(self.schedule.units, self.schedule.units_per_task) * self.schedule.splits


def bind_loop(loop: Loop, backend: Backend) -> Launch:
    if job := tiled_job(loop):
        return _bind(job)
    return bind_in_strips(loop, STRIP_BYTES, lambda part: _bind(row_job(part)))


def tiled_job(loop: Loop) -> Job | None:
    if not (tiled := schedule.plan_tiles(loop)):
        return None
    loop, variant, tasks = tiled
    driver = load_kernel("minphi.kernels.cpu.map.driver_code:build_tiled", None)
    return _job(loop, driver, tasks, _code(variant, False)[1])


def listing(loop: Loop) -> str:
    """The assembly of the loop's block, which is all that depends on the formula."""
    if tiled := schedule.plan_tiles(loop):
        return assembly(_BLOCK, tiled[1])
    _, variant, gathering = _plan_rows(in_strips(loop, STRIP_BYTES)[0])
    return assembly(_BLOCK, _gathered(variant) if gathering.inputs else variant)


def _plan_rows(loop: Loop) -> tuple[Loop, CpuVariant, Gathering]:
    if runs_without_simd(loop):
        strides, gathering = (ANY,) * len(loop.positions), NO_GATHERING
    else:
        strides = tuple([UNIT if stride else NONE for stride in loop.inner.strides])
        loop, gathering = plan_gathering(loop)
    return loop, CpuVariant(loop.body, strides, loop.inner_is_kept), gathering


def row_job(loop: Loop) -> Job:
    loop, variant, gathering = _plan_rows(loop)
    driver, code = _code(variant, gathering.inputs > 0)
    tasks = schedule.plan_schedule(loop, gathering, has_simd=variant.strides[0] is not ANY)
    return _job(loop, driver, tasks, code + gathering.table)


def _gathered(variant: CpuVariant) -> CpuVariant:
    body = variant.body
    dense = [
        UNIT if step is NONE and n in body.inputs and not body.operands[n].by_value else step
        for n, step in enumerate(variant.strides)
    ]
    return variant._replace(strides=tuple(dense))


@lru_cache(maxsize=1024)
def _code(variant: CpuVariant, is_gathered: bool) -> tuple[NativeKernel, bytes]:
    """The driver, and the words that tell it of the block, the operands and the sums' stores."""
    body = variant.body
    # Short rows are gathered and long ones not. Both are loaded, so a new size compiles nothing.
    blocks = [load_kernel(_BLOCK, v, body.describe("CPU")) for v in (variant, _gathered(variant))]
    stores = [
        load_kernel("minphi.kernels.cpu.convert_code:build_store", (body.dtype, dtype)).address
        for dtype in [body.operands[n].dtype for n in body.sums]
    ]
    words = blocks[is_gathered].address, *body.itemsizes, *stores
    summed = body.dtype if body.sums else FLOAT32
    driver = load_kernel("minphi.kernels.cpu.map.driver_code:build", summed)
    return driver, struct.pack(f"{len(words)}Q", *words)


def _job(loop: Loop, driver: NativeKernel, tasks: LoopSchedule[int], tail: bytes) -> Job:
    constants = pack_constants(tasks, loop.kept + loop.swept, loop.body.itemsizes) + tail
    return Job(loop.body, loop.positions, driver, tasks, constants)


def _bind(job: Job) -> Launch:
    body, positions, driver, tasks, constants = job
    run = runner(driver, count := job.tasks)
    if count == 1:
        return Launch(built_in(driver, body.struct_codes, positions, constants))
    pack, operands = call_packer(body.struct_codes), itemgetter(*positions)

    def launch_and_combine(*addresses: object) -> None:
        partials = np.empty(tasks.sums * tasks.splits * tasks.kept, body.dtype)
        run(words := pack(*operands(addresses), address_of(partials)) + constants, 0)
        driver.run(words, schedule.COMBINE)

    def launch(*addresses: object) -> None:
        run(pack(*operands(addresses), 0) + constants, 0)

    return Launch(launch_and_combine if body.sums and tasks.splits > 1 else launch)
