"""Runs a list of elementwise loops as one job for the CPU's threads, each on its usual driver."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minphi.backends.cpu import address_of
from minphi.core.backend import Backend
from minphi.core.kernel import ListItem, ListLaunch
from minphi.kernels.compile.cpu import load_kernel
from minphi.kernels.cpu.map.launch import STRIP_BYTES, row_job, tiled_job
from minphi.kernels.cpu.map.schedule import TASK_ELEMENTS
from minphi.kernels.cpu.threads import runner
from minphi.kernels.plan.loops import Loop, Positions
from minphi.kernels.plan.spaces import Word, count
from minphi.kernels.plan.strips import in_strips

_BUILDER = "minphi.kernels.cpu.map.list_code:build"
_MOST_TASKS = 256
_UNIT_COST = 256  # elements that take as long as starting a driver


class Header(NamedTuple, Generic[Word]):
    """The kernel's words."""

    operands: Word  # the address of a row of operands for each item
    width: Word  # of such a row
    units: Word  # the address of the units
    firsts: Word  # the address of each task's first unit, and of one past the last
    most_bytes: Word  # of any unit's constants


class Unit(NamedTuple, Generic[Word]):
    """One task of one item's driver."""

    item: Word
    task: Word
    driver: Word
    constants: Word
    nbytes: Word


def plan_item(loop: Loop, differs: Sequence[bool], backend: Backend) -> ListItem | None:
    if not (job := tiled_job(loop)):
        first, *rest = in_strips(loop, STRIP_BYTES)
        if rest:
            return None
        job = row_job(first)
    words = job.driver.address, job.tasks, count(loop.swept)
    return ListItem(_Binder(job.body.struct_codes, job.positions), words, job.constants)


@dataclass(frozen=True)
class _Binder:
    codes: str
    positions: Positions

    def __call__(self, items: Sequence[ListItem]) -> ListLaunch:
        tables = {item.table: np.frombuffer(item.table, np.uint8) for item in items}
        places = {table: (address_of(array), len(table)) for table, array in tables.items()}
        drivers, tasks, sizes, constants, nbytes = np.array(
            [(*item.words, *places[item.table]) for item in items], np.int64
        ).T
        of = np.repeat(np.arange(len(items)), tasks)  # the item of each unit
        numbers = np.arange(len(of)) - (np.cumsum(tasks) - tasks)[of]
        units = np.stack([of, numbers, drivers[of], constants[of], nbytes[of]], axis=1)
        # Small items share a task, and a long list gives each thread long runs of memory.
        work = np.cumsum((sizes // tasks)[of] + _UNIT_COST)
        shares = work // max(TASK_ELEMENTS, work[-1] // _MOST_TASKS)
        firsts = np.flatnonzero(np.diff(shares, prepend=-1, append=-1))
        run = runner(load_kernel(_BUILDER, None), len(firsts) - 1)
        total, width, most_bytes = len(items), len(self.codes), int(nbytes.max())
        columns = list(zip(self.codes, self.positions, strict=True))

        def launch(arguments: Sequence[object], _kept: object = tables) -> None:
            operands = _operand_rows(columns, arguments, total)
            header = Header(
                address_of(operands), width, address_of(units), address_of(firsts), most_bytes
            )
            run(struct.pack(f"{len(header)}q", *header), 0)

        return launch


def _operand_rows(
    columns: Sequence[tuple[str, int]], arguments: Sequence[Any], items: int
) -> NDArray[np.uint64]:
    """A column is an operand's struct code, and its place in the arguments."""
    words = np.empty((items, len(columns)), np.uint64)
    for n, (code, position) in enumerate(columns):
        values = given if isinstance(given := arguments[position], tuple | list) else (given,)
        # Ten times quicker than NumPy's own reading of Python numbers.
        words[:, n] = np.frombuffer(struct.pack(f"{len(values)}{code}", *values), np.uint64)
    return words
