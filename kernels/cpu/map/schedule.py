"""Chooses the CPU kernel for a loop, and cuts the loop into tasks."""

from enum import IntEnum
from typing import Generic, NamedTuple

from minphi.kernels.cpu.map.gathering import COLUMN_TILE, LONG_FUNCTIONS, SHORT_ROW, Gathering
from minphi.kernels.plan.body import Body
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import Word, ceil_div, count

TASK_ELEMENTS = 1 << 15
COMBINE = -1  # the task that adds up partial sums
# A transposed input is copied a tile at a time, in squares that are turned in SIMD registers.
SQUARE, TILE_ROWS, TILE_COLUMNS = 8, 128, 64
TILE_PITCH = TILE_COLUMNS + 16  # room for a last tile's remainder; it also avoids set conflicts
TRANSPOSED_BYTES = 24  # of one element of each such input, which bounds the tiles on the stack
PLAIN_TERMS = 16  # added in sequence, in each SIMD lane, before a fold
_ENOUGH_TASKS = 64
_STREAMS = 4  # of each operand, that a prefetcher can follow at once
_MAX_PARTIALS = 1 << 16


class Stride(IntEnum):
    """How an operand moves along the innermost dimension. All but ANY vectorise."""

    NONE = 0
    UNIT = 1  # also of an input that is gathered or transposed first
    ANY = 2


NONE, UNIT, ANY = Stride


class CpuVariant(NamedTuple):
    """All that the machine code depends on. Ranks, sizes and strides are run-time words."""

    body: Body
    strides: tuple[Stride, ...]
    by_columns: bool


class LoopSchedule(NamedTuple, Generic[Word]):
    """The driver's record. A unit is one sum, a tile of column sums or a transposed tile.

    After it come the kept space, the swept space, the block's address, the operands' item sizes,
    the address of each sum's store, and the gathering's table.
    """

    units: Word
    units_per_task: Word
    splits: Word  # the pieces in which a unit is swept
    split_length: Word
    swept: Word
    kept: Word
    swept_rank: Word
    kept_rank: Word
    by_columns: Word
    sums: Word
    row_sums: Word
    piece_stride: Word
    stretch: Word  # the most elements of a row that are added plainly
    gathered: Word  # this and the rest are from `Gathering`
    block: Word
    pitch: Word  # for transposed tiles, the elements from one row of a copy to the next


def plan_tiles(loop: Loop) -> tuple[Loop, CpuVariant, LoopSchedule[int]] | None:
    """For a plain loop whose only strided operands are inputs, all dense along one other axis."""
    if len(loop.swept) < 2 or loop.body.sums:
        return None
    (columns, *outer), inputs = loop.swept, loop.body.inputs
    strided = [n for n in inputs if columns.strides[n] not in (0, 1)]
    if not strided or set(columns.strides[len(inputs) :]) != {1}:
        return None
    if sum(loop.body.itemsizes[n] for n in strided) > TRANSPOSED_BYTES:
        return None
    rows = next((dim for dim in outer if all(dim.strides[n] == 1 for n in strided)), None)
    if rows is None or min(rows.size, columns.size) < SQUARE:
        return None
    if columns.size < SHORT_ROW and not LONG_FUNCTIONS.isdisjoint(loop.body.calls):
        return None  # gathering joins the rows, whose ends would fill no vector
    outer.remove(rows)
    pitch = TILE_PITCH
    if columns.size < TILE_COLUMNS:
        # Short rows pay only as one long row, so the other operands must go straight through them.
        pitch, row_ends = columns.size, columns.strides_times(columns.size)
        if any(step != row_ends[n] for n, step in enumerate(rows.strides) if n not in strided):
            return None
    strides = tuple(UNIT if step else NONE for step in columns.strides)
    tiles = count_tiles(rows.size, TILE_ROWS) * count_tiles(columns.size, TILE_COLUMNS)
    per_task = TASK_ELEMENTS // (min(rows.size, TILE_ROWS) * min(columns.size, TILE_COLUMNS))
    units, rank = tiles * count(outer), len(loop.swept)
    schedule = LoopSchedule(*[0] * len(LoopSchedule._fields))._replace(
        units=units, units_per_task=per_task, splits=1, swept_rank=rank, pitch=pitch
    )
    loop = loop._replace(swept=(columns, rows, *outer))
    return loop, CpuVariant(loop.body, strides, by_columns=False), schedule


def count_tiles(size: Word, side: int) -> Word:
    """The last tile also takes a remainder that is too small for a square."""
    return (size - SQUARE) // side + 1


def plan_schedule(loop: Loop, gathering: Gathering, has_simd: bool) -> LoopSchedule[int]:
    kept, swept = count(loop.kept), count(loop.swept)
    units, unit_width = kept, 1
    if loop.inner_is_kept:
        columns = loop.kept[0].size
        units = kept // columns * ceil_div(columns, COLUMN_TILE)
        unit_width = min(columns, COLUMN_TILE)
    splits = swept * unit_width // TASK_ELEMENTS
    if loop.body.sums:
        splits = min(splits, ceil_div(_ENOUGH_TASKS, units))
        splits = min(max(splits, _splits_for_locality(loop)), _MAX_PARTIALS // kept)
    # Whole cache lines, so that neighbouring tasks do not write to the same one.
    granule = 1 if loop.inner_is_kept else 64
    length = (ceil_div(swept, (splits or 1) * granule) or 1) * granule
    per_task = TASK_ELEMENTS // (min(length, swept) * unit_width or 1) or 1
    stretch = PLAIN_TERMS * (64 if has_simd else 2) if loop.body.sums else 1 << 62
    return LoopSchedule(
        units, per_task, ceil_div(swept, length) or 1, length, swept, kept,
        len(loop.swept), len(loop.kept), loop.inner_is_kept, len(loop.body.sums),
        len(loop.body.row_sums), loop.piece_stride, stretch,
        gathering.inputs, gathering.block, gathering.pitch,
    )  # fmt: skip


def _splits_for_locality(loop: Loop) -> int:
    """Where each sum takes many short rows that lie far apart, a task should take only a few.

    It then goes on to the next sum's rows, which follow them in memory.
    """
    if loop.inner_is_kept or not loop.kept or len(loop.swept) < 2:
        return 0
    row, next_row, next_sum = loop.swept[0], loop.swept[1], loop.kept[0]
    is_far = abs(next_row.strides[loop.lead]) > abs(next_sum.strides[loop.lead])
    is_large = count(loop.kept) * count(loop.swept) > 2 * TASK_ELEMENTS
    return count(loop.swept[1:]) // _STREAMS if is_far and is_large and row.size < 1024 else 0
