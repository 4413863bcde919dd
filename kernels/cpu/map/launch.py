"""The CPU elementwise engine: cuts a loop into tasks and packs the kernel's words."""

import struct
from collections.abc import Callable
from enum import Enum
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.kernels.compile.cpu import load_kernel
from minphi.kernels.cpu.map.gathering import COLUMN_TILE, plan_gathering, runs_without_simd
from minphi.kernels.cpu.threads import runner
from minphi.kernels.plan.loops import Body, Loop
from minphi.kernels.plan.sizes import ceil_div
from minphi.kernels.plan.spaces import count, space_words

TASK_ELEMENTS = 1 << 15
COMBINE = -1  # the task that adds up partial sums
_ENOUGH_TASKS = 64
_STREAMS = 4  # of each operand, that a prefetcher can follow at once
_MAX_PARTIALS = 1 << 16


class Step(Enum):
    """How an operand moves along the innermost dimension. UNIT and NONE vectorise.

    An input that is gathered first counts as UNIT.
    """

    UNIT = 1
    NONE = 0
    ANY = None


class Variant(NamedTuple):
    """All that the machine code depends on. Ranks, sizes and strides are run-time words."""

    body: Body
    steps: tuple[Step, ...]
    by_columns: bool


class Schedule(NamedTuple):
    """A unit is one sum, or a tile of column sums. Each is swept in `splits` pieces."""

    units: int
    units_per_task: int
    splits: int
    split_length: int
    swept: int
    kept: int


def bind_loop(loop: Loop, backend: Backend) -> Launch:
    kernel = load_kernel("minphi.kernels.cpu.map.loop_code:build", _variant(loop))
    loop, gathering = plan_gathering(loop)
    body, schedule = loop.body, plan_schedule(loop)
    tasks = ceil_div(schedule.units, schedule.units_per_task) * schedule.splits
    run = runner(kernel, tasks)

    # The words: operands, the partial sums' address, the gathering, the schedule, the two spaces,
    # then the gathering's table.
    itemsizes = [operand.dtype.itemsize for operand in body.operands]
    words = [gathering.inputs, gathering.block, gathering.offsets.shape[1]]
    words += [*schedule, *space_words(loop.kept, itemsizes), *space_words(loop.swept, itemsizes)]
    constants = struct.pack(f"{len(words)}q", *words) + gathering.offsets.tobytes()
    codes = "".join(operand.struct_code for operand in body.operands)
    pack = struct.Struct(f"{codes}Q{len(constants)}s").pack
    operands = itemgetter(*loop.positions)

    def launch_and_combine(*addresses: Any) -> None:
        partials = np.empty(schedule.splits * schedule.kept, body.dtype)
        run(packed := pack(*operands(addresses), address_of(partials), constants), 0)
        kernel(packed, COMBINE)

    def launch(*addresses: Any) -> None:
        run(pack(*operands(addresses), 0, constants), 0)

    def fixed(*addresses: Any) -> Callable[[], None]:
        return partial(run, pack(*operands(addresses), 0, constants), 0)

    return (
        Launch(launch_and_combine) if body.sums and schedule.splits > 1 else Launch(launch, fixed)
    )


def plan_schedule(loop: Loop) -> Schedule:
    kept, swept = count(loop.kept), count(loop.swept)
    units, unit_width = kept, 1
    if loop.inner_is_kept:
        columns = loop.kept[0].size
        units, unit_width = (
            kept // columns * ceil_div(columns, COLUMN_TILE),
            min(columns, COLUMN_TILE),
        )
    splits = swept * unit_width // TASK_ELEMENTS
    if loop.body.sums:
        splits = min(splits, ceil_div(_ENOUGH_TASKS, units), _MAX_PARTIALS // kept)
    if splits_for_locality := _splits_for_locality(loop):
        splits = min(max(splits, splits_for_locality), _MAX_PARTIALS // kept)
    # Whole cache lines, so that neighbouring tasks do not write to the same one.
    granule = 1 if loop.inner_is_kept else 64
    length = max(ceil_div(swept, max(splits, 1) * granule), 1) * granule
    per_task = max(TASK_ELEMENTS // max(min(length, swept) * unit_width, 1), 1)
    return Schedule(units, per_task, max(ceil_div(swept, length), 1), length, swept, kept)


def _splits_for_locality(loop: Loop) -> int:
    """Where each sum takes many short rows that lie far apart, a task should take only a few.

    It then goes on to the next sum's rows, which follow them in memory.
    """
    if loop.inner_is_kept or not loop.kept or len(loop.swept) < 2:
        return 0
    row, across, beside = loop.swept[0], loop.swept[1], loop.kept[0]
    is_far = abs(across.strides[loop.lead]) > abs(beside.strides[loop.lead])
    is_large = count(loop.kept) * count(loop.swept) > 2 * TASK_ELEMENTS
    return count(loop.swept[1:]) // _STREAMS if is_far and is_large and row.size < 1024 else 0


def _variant(loop: Loop) -> Variant:
    strides = (loop.kept if loop.inner_is_kept else loop.swept)[0].strides
    if runs_without_simd(loop):
        return Variant(loop.body, (Step.ANY,) * len(strides), loop.inner_is_kept)
    steps = tuple(Step.UNIT if stride else Step.NONE for stride in strides)
    return Variant(loop.body, steps, loop.inner_is_kept)
