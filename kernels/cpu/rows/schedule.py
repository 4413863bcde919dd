"""Cuts a row loop into tasks for the CPU. They depend on shapes alone, so threads change no bits.

A task takes tiles of neighbouring rows. Where the rows are few and long, it takes a piece of each,
and every pass is then a phase of its own.
"""

from typing import Generic, NamedTuple

from minphi.kernels.cpu.map.schedule import ANY, NONE, UNIT, Stride
from minphi.kernels.plan.body import Body
from minphi.kernels.plan.row_loops import RowLoop
from minphi.kernels.plan.spaces import Word, ceil_div, count

TILE = 128  # the most rows in one
HELD = 1 << 14  # elements of a tile whose costly values are kept from one pass to the next
_TILE_ELEMENTS = 1 << 11  # so that a tile of short rows stays in L1
_SHORT_ROW = 8  # which fills no vector, so SIMD runs across rows
_TASK_ELEMENTS = 1 << 15, 1 << 17  # the fewest and the most. Each task starts with a cold cache
_PIECE_ELEMENTS = 1 << 17
_FEWEST_TASKS, _ENOUGH_TASKS = 16, 64
_SUMMED_ROWS = 32, 1024  # by one task: the fewest, for memory, and the most, for accuracy


class RowVariant(NamedTuple):
    """All that the machine code depends on."""

    body: Body
    strides: tuple[Stride, ...]  # in the direction of SIMD
    by_columns: bool  # SIMD runs across the tile's rows
    is_held: bool
    streams: tuple[int, ...]  # the dense operands that have new elements for each row


class TileSchedule(NamedTuple, Generic[Word]):
    """The kernel's record. The row, the swept space and the kept space come after it."""

    tile: Word
    tiles: Word  # along the innermost swept dimension
    units: Word  # tiles in the whole swept space
    units_per_task: Word
    splits: Word  # of those units among tasks
    pieces: Word
    piece_length: Word
    swept_rank: Word
    kept_rank: Word
    partial_length: Word  # elements in one split's partial sum


def plan_tiles(loop: RowLoop) -> tuple[RowVariant, TileSchedule[int]]:
    length, inner, groups = loop.along.size, loop.swept[0], count(loop.kept)
    by_columns = loop.by_columns or (length < _SHORT_ROW <= inner.size)
    tile = min(TILE if by_columns else max(_TILE_ELEMENTS // (length or 1), 1), TILE, inner.size)
    units = ceil_div(inner.size, tile) * count(loop.swept[1:])
    elements = min(max(loop.rows * length // _FEWEST_TASKS, _TASK_ELEMENTS[0]), _TASK_ELEMENTS[1])
    per_task = ceil_div(elements, tile * (length or 1))
    if loop.body.sums:
        fewest, most = (ceil_div(rows, tile) for rows in _SUMMED_ROWS)
        per_task = min(max(per_task, fewest, units * groups // _ENOUGH_TASKS), most)
    splits = ceil_div(units, per_task)
    # A row that fits in the cache is better read from there, pass after pass, by one thread.
    pieces = max(min(_ENOUGH_TASKS // (splits * groups), tile * length // _PIECE_ELEMENTS), 1)
    steps = (inner if by_columns else loop.along).strides
    strides = tuple([{0: NONE, 1: UNIT}.get(step, ANY) for step in steps])
    is_held = pieces == 1 and tile * length <= HELD
    ranks = len(loop.swept), len(loop.kept)
    schedule = TileSchedule(
        tile, ceil_div(inner.size, tile), units, per_task, splits, pieces, ceil_div(length, pieces),
        *ranks, groups * length,
    )  # fmt: skip
    streams = [
        n for n in range(loop.body.outputs.stop) if inner.strides[n] and loop.along.strides[n]
    ]
    streams = [n for n in streams if strides[n] is UNIT]
    return RowVariant(loop.body, strides, by_columns, is_held, tuple(streams)), schedule
