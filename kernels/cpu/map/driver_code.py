"""The CPU's driver: the loops around a block, compiled once for all formulas and operands.

Short stretches are added plainly and then folded into a compensated total, which keeps the error
at or below that of pairwise summation.
"""

from llvmlite import ir

from minphi.core.dtypes import DType
from minphi.kernels.compile.aliases import IrType
from minphi.kernels.compile.builder_code import (
    I8,
    I32,
    I64,
    VOID,
    Expr,
    Function,
    larger,
    smaller,
    where,
)
from minphi.kernels.compile.cpu import ENTRY, Source
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cpu.map import copy_code, schedule
from minphi.kernels.cpu.map.cursor_code import Gatherer, Task, remaining
from minphi.kernels.cpu.map.gathering import COLUMN_TILE
from minphi.kernels.cpu.map.schedule import PLAIN_TERMS, SQUARE, TILE_COLUMNS, TILE_ROWS
from minphi.kernels.cpu.words import STRIDES
from minphi.kernels.plan.sums import MOST_SUMS

_PARAMETERS = [I64.as_pointer(), I32]
_TILE_ELEMENTS = (TILE_ROWS + SQUARE) * schedule.TILE_PITCH


def build(dtype: DType) -> Source:
    """`dtype` is that of the sums."""
    module, kind = ir.Module(), storage_type(dtype)
    for write in (_by_row, _by_column, _combine):
        f = Function(module, write.__name__, _PARAMETERS)
        f.definition.attributes.add("noinline")
        write(f, Task(f), kind)
        f.leave()
    f = Function(module, ENTRY, _PARAMETERS)
    task = Task(f)
    for write, test in (
        (_combine, task.number == schedule.COMBINE),
        (_by_column, task.plan.by_columns != 0),
    ):
        with f.when(test):
            f.call(write.__name__, VOID, *f.arguments)
            f.leave()
    f.call(_by_row.__name__, VOID, *f.arguments)
    f.leave()
    return Source((str(module),))


def build_tiled(_: None) -> Source:
    """Plain work with transposed inputs. The first two dimensions are the columns and rows."""
    f = Function(ir.Module(), ENTRY, _PARAMETERS)
    task = Task(f)
    plan, columns, zero = task.plan, task.swept, f.constant(0)
    rows, cursor, down = task.next_dim(columns), task.cursor(), task.cursor()
    tiles = f.array(I8, _TILE_ELEMENTS * schedule.TRANSPOSED_BYTES).address()
    first, last = task.share()[:2]
    with f.range(first, last) as unit:
        rest, column, width = _tile_range(unit, columns[0], TILE_COLUMNS)
        rest, row, height = _tile_range(rest, rows[0], TILE_ROWS)
        task.locate(cursor, task.base, task.next_dim(rows), plan.swept_rank - 2, rest)
        task.advance(cursor, cursor, columns, column)
        task.advance(cursor, cursor, rows, row)
        tile = f.variable(tiles)
        with task.few(0, task.count) as n:
            across, size, down[n] = columns[n + STRIDES], task.itemsizes[n], rows[n + STRIDES]
            with f.when((across != 0) & (across != size)):
                down[n] = plan.pitch * size
                copy_code.transpose(f, cursor[n], across, tile.get(), down[n], height, width, size)
                cursor[n] = tile
                tile += size * _TILE_ELEMENTS
        is_one_row = width == plan.pitch
        height, width = where(is_one_row, 1, height), where(is_one_row, height * width, width)
        task.run(cursor, columns.at(STRIDES), down, height, zero, width, zero)
    f.leave()
    return Source((str(f.module),))


def _tile_range(index: Expr, size: Expr, side: int) -> tuple[Expr, Expr, Expr]:
    """Splits a flat index of tiles into the rest, and the tile's start and length on one axis."""
    tiles = schedule.count_tiles(size, side)
    start = index % tiles * side
    return index // tiles, start, where(index % tiles < tiles - 1, side, size - start)


def _by_row(f: Function, task: Task, kind: IrType) -> None:
    """The innermost dimension is swept: plain elementwise work, and sums along rows."""
    plan, inner, outer = task.plan, task.swept, task.next_dim(task.swept)
    width, outer_rank, one = inner[0], plan.swept_rank - 1, f.constant(1)
    (origin, located, cursor), gatherer = (task.cursor() for _ in range(3)), Gatherer(task)
    plain = f.array(kind, plan.sums * COLUMN_TILE)
    totals, errors = f.array(kind, MOST_SUMS), f.array(kind, MOST_SUMS)
    first, last, split, start, stop = task.share()
    first_row, first_column = start // larger(width, 1), start % larger(width, 1)
    # Where each sum is one whole row, a block's rows run from sum to sum.
    is_plain = (outer_rank | plan.gathered | task.scratch) == 0
    is_row_a_sum = is_plain & (plan.kept_rank > 0) & (width > 0) & (width <= plan.stretch)
    unit = f.variable(first)
    with f.repeat(lambda: is_row_a_sum & (unit < last)):
        task.locate(cursor, task.base, task.kept, plan.kept_rank, unit)
        count = smaller(smaller(last - unit, remaining(task.kept, unit)), COLUMN_TILE)
        task.run(cursor, inner.at(STRIDES), task.kept.at(STRIDES), count, one - 1, width, plain)
        with task.few(0, plan.sums) as k:
            task.store(k, plain.at(k * COLUMN_TILE), count, cursor, task.kept)
        unit += count

    down = where(outer_rank > 0, outer, inner).at(STRIDES)
    with f.range(unit.get(), last) as index:
        task.locate(origin, task.base, task.kept, plan.kept_rank, index)
        for i in range(MOST_SUMS):
            totals[i] = errors[i] = 0
        row, column, left = map(f.variable, (first_row, first_column, stop - start))
        with f.repeat(lambda: left > 0):
            task.locate(located, origin, outer, outer_rank, row)
            end, rows = smaller(width, column + left), f.variable(one)
            with f.when((plan.gathered == 0) & (end - column == width) & (width <= plan.stretch)):
                rows.set(smaller(smaller(left // width, remaining(outer, row)), COLUMN_TILE))
            left += (column - end) * rows
            for is_gathered in f.branches(plan.gathered != 0):
                if is_gathered:
                    block = f.variable(column // plan.block)
                    task.advance(cursor, located, inner, one - 1)
                with f.repeat(lambda: column < end):
                    if is_gathered:
                        begin = block * plan.block
                        until = smaller(end, begin + plan.block)
                        gatherer.gather(cursor, located, inner, block, begin, until - begin)
                        block += 1
                    else:
                        until = column + smaller(end - column, plan.stretch)
                    at = cursor if is_gathered else located
                    task.run(at, inner.at(STRIDES), down, rows, column, until, plain)
                    with task.few(0, plan.sums) as k, task.few(0, rows.get()) as r:
                        Total(totals.at(k), errors.at(k)).add(plain[k * COLUMN_TILE + r])
                    column.set(until)
            row += rows
            column.set(0)
        with task.few(0, plan.sums) as k:
            totals[k] = Total(totals.at(k), errors.at(k)).settled()
            _deliver(f, task, k, totals.at(k), one, origin, split, index)


def _by_column(f: Function, task: Task, kind: IrType) -> None:
    """The innermost dimension is kept: a tile of each sum advances a few rows at a time."""
    plan, inner, width, zero = task.plan, task.kept, task.kept[0], f.constant(0)
    (origin, located, cursor), gatherer = (task.cursor() for _ in range(3)), Gatherer(task)
    plain, totals, errors = (f.array(kind, plan.sums * COLUMN_TILE) for _ in range(3))
    first, last, split, start, stop = task.share()
    tiles = (width + (COLUMN_TILE - 1)) // COLUMN_TILE
    is_one_run = (plan.gathered != 0) | (plan.block > 1)  # its rows are copied, or joined, or both

    def total(k: Expr, i: Expr) -> Total:
        return Total(totals.at(k * COLUMN_TILE + i), errors.at(k * COLUMN_TILE + i))

    with f.range(first, last) as unit:
        tile = unit % tiles
        length = smaller(width - tile * COLUMN_TILE, COLUMN_TILE)
        index, held = unit // tiles * width + tile * COLUMN_TILE, length * plan.block
        task.locate(origin, task.base, inner, plan.kept_rank, index)
        with task.few(task.first_sum - plan.row_sums, task.first_sum) as n:
            origin[n] += tile * plan.piece_stride * task.itemsizes[n]
        with task.few(0, plan.sums) as k, f.range(k * COLUMN_TILE, k * COLUMN_TILE + held) as i:
            plain[i] = totals[i] = errors[i] = 0
        row, terms, line, line_end = map(f.variable, (start, zero, start, start))
        with f.repeat(lambda: row < stop):
            with f.when(row == line_end):  # of the innermost swept dimension
                task.locate(located, origin, task.swept, plan.swept_rank, row)
                line.set(row)
                line_end.set(smaller(stop, row + remaining(task.swept, row)))
            task.advance(cursor, located, task.swept, row - line)
            rows = smaller(where(is_one_run, plan.block, PLAIN_TERMS - terms), line_end - row)
            runs, run = where(is_one_run, 1, rows), where(is_one_run, length * rows, length)
            gatherer.gather(cursor, cursor, inner, zero, zero, run)
            task.run(cursor, inner.at(STRIDES), task.swept.at(STRIDES), runs, zero, run, plain)
            row += rows
            terms += runs
            with f.when((terms == PLAIN_TERMS) | (row == stop)):
                terms.set(0)
                with task.few(0, plan.sums) as k, f.range(0, held) as i:
                    total(k, i).add(plain[k * COLUMN_TILE + i])
                    plain[k * COLUMN_TILE + i] = 0
        with task.few(0, plan.sums) as k:
            joined = f.variable(plan.block)
            with f.repeat(lambda: joined > 1):  # the later rows into the earlier, until one is left
                moved, stay = (joined >> 1) * length, (joined + 1 >> 1) * length
                with f.range(0, moved) as i:
                    total(k, i).absorb(total(k, stay + i))
                joined.set(joined + 1 >> 1)
            with f.range(0, length) as i:
                plain[i] = total(k, i).settled()
            _deliver(f, task, k, plain, length, origin, split, index)


def _deliver(
    f: Function, task: Task, k: Expr, values: Expr, count: Expr,
    cursor: Expr, split: Expr, index: Expr,
) -> None:  # fmt: skip
    """Stores some of sum k, or else this split's part of them."""
    for is_partial in f.branches(task.scratch != 0):
        if is_partial:
            partials = _partials(task, values.type.pointee, k, split).at(index)
            with f.range(0, count) as i:
                partials[i] = values[i]
        else:
            task.store(k, values, count, cursor, task.kept)


def _partials(task: Task, kind: IrType, k: Expr, split: Expr) -> Expr:
    return task.scratch.pointer_to(kind).at((k * task.plan.splits + split) * task.plan.kept)


def _combine(f: Function, task: Task, kind: IrType) -> None:
    """Adds up the splits' partial sums, a run of outputs at a time."""
    plan, cursor, index = task.plan, task.cursor(), f.variable(f.constant(0))
    totals, errors = f.array(kind, COLUMN_TILE), f.array(kind, COLUMN_TILE)
    width = where(plan.kept_rank > 0, task.kept[0], 1)
    with f.repeat(lambda: index < plan.kept):
        count = smaller(width - index % width, COLUMN_TILE)
        task.locate(cursor, task.base, task.kept, plan.kept_rank, index)
        with task.few(0, plan.sums) as k:
            with f.range(0, count) as i:
                totals[i] = errors[i] = 0
            with f.range(0, plan.splits) as split:
                partials = _partials(task, kind, k, split).at(index)
                with f.range(0, count) as i:
                    Total(totals.at(i), errors.at(i)).add(partials[i])
            with f.range(0, count) as i:
                totals[i] = Total(totals.at(i), errors.at(i)).settled()
            task.store(k, totals, count, cursor, task.kept)
        index += count
