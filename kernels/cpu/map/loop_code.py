"""The CPU engine's loops. LLVM vectorises the innermost one, which is `evaluate`.

Short stretches are added plainly and then folded into a compensated total, which keeps the error
at or below that of pairwise summation.
"""

from collections.abc import Callable

from minphi.kernels.compile.aliases import Pointer
from minphi.kernels.compile.cpu_toolchain import inlined, larger, smaller, stack_array
from minphi.kernels.compile.scalar_code import arithmetic_dtype
from minphi.kernels.cpu.address_code import advance, divide, locate, moved, pointer_like, remaining
from minphi.kernels.cpu.map import schedule
from minphi.kernels.cpu.map.copy_code import gather_function, transpose_function
from minphi.kernels.cpu.map.element_code import add_compensated, element_functions, settle
from minphi.kernels.cpu.map.gathering import COLUMN_TILE
from minphi.kernels.cpu.map.schedule import ANY, COMBINE, TILE_COLUMNS, TILE_ROWS, TRANSPOSED
from minphi.kernels.cpu.words import STRIDES, word_positions

_PLAIN_TERMS = 16  # added in sequence, in each SIMD lane, before a fold
_count_tiles = inlined(schedule.count_tiles)


@inlined
def _share(words: Pointer, at: schedule.LoopSchedule, task: int) -> tuple[int, int, int, int, int]:
    """A task's range of units, its split, and that split's range of swept indices."""
    group, split = divide(task, words[at.splits])
    first, start = group * words[at.units_per_task], split * words[at.split_length]
    last = smaller(first + words[at.units_per_task], words[at.units])
    return first, last, split, start, smaller(start + words[at.split_length], words[at.swept])


@inlined
def _tile_range(index: int, size: int, side: int) -> tuple[int, int, int]:
    """Splits a flat index of tiles into the rest, and the tile's start and length on one axis."""
    tiles = _count_tiles(size, side)
    rest, tile = divide(index, tiles)
    return rest, tile * side, side if tile < tiles - 1 else size - tile * side


def build(variant: schedule.CpuVariant) -> Callable[..., None]:
    evaluate, store_sum = element_functions(variant)
    body, sums, n = variant.body, variant.body.sums, len(variant.strides)
    zero, origin = arithmetic_dtype(body.dtype).type(0), (0,) * n
    stretch = _PLAIN_TERMS * (2 if ANY in variant.strides else 64) if sums else 1 << 62
    partials_at, at, kept_at = word_positions(schedule.LoopSchedule, n)
    dim_words = STRIDES + n
    inputs = enumerate(body.operands[: body.inputs])
    arrays = {i: one.dtype for i, one in inputs if not one.by_value}
    transposed = {i: dtype for i, dtype in arrays.items() if variant.strides[i] is TRANSPOSED}
    gather = gather_function({} if ANY in variant.strides else arrays, COLUMN_TILE)
    transpose = transpose_function(transposed)

    def by_tile(words: Pointer, task: int) -> None:
        """Plain work with transposed inputs. The first two dimensions are the columns and rows."""
        base, rows_at = advance(origin, words, 0, 1), kept_at + dim_words
        across = advance(origin, words, kept_at + STRIDES, 1)
        down, unused = advance(origin, words, rows_at + STRIDES, 1), stack_array(zero, 1)
        first, last = _share(words, at, task)[:2]
        for unit in range(first, last):
            rest, column, width = _tile_range(unit, words[kept_at], TILE_COLUMNS)
            rest, row, height = _tile_range(rest, words[rows_at], TILE_ROWS)
            cursor = locate(base, words, rows_at + dim_words, words[at.swept_rank] - 2, rest)
            cursor = advance(cursor, words, kept_at + STRIDES, column)
            cursor = advance(cursor, words, rows_at + STRIDES, row)
            run, next_row = transpose(cursor, across, down, height, width, words[at.pitch])
            if width == words[at.pitch]:
                height, width = 1, height * width
            for _ in range(height):
                evaluate(run, across, 0, 0, width, unused)
                run = moved(run, next_row)

    def by_row(words: Pointer, task: int) -> None:
        """The innermost dimension is swept: plain elementwise work, and sums along rows."""
        base, kept_rank = advance(origin, words, 0, 1), words[at.kept_rank]
        swept_at = kept_at + kept_rank * dim_words
        outer_at, outer_rank = swept_at + dim_words, words[at.swept_rank] - 1
        width, strides = words[swept_at], advance(origin, words, swept_at + STRIDES, 1)
        first, last, split, start, stop = _share(words, at, task)
        chosen, block, pitch = words[at.gathered], words[at.block], words[at.pitch]
        table = swept_at + words[at.swept_rank] * dim_words
        first_row, first_column = divide(start, larger(width, 1))
        height, plain = words[outer_at] if outer_rank else 1, stack_array(zero, 1)
        # Where each sum is one whole row, the loop over rows runs from sum to sum.
        is_plain = not (outer_rank or chosen or words[partials_at])
        is_row_a_sum = sums and kept_rank > 0 and is_plain and 0 < width <= stretch
        down_at = kept_at if is_row_a_sum else outer_at if outer_rank else swept_at
        down, unit = advance(origin, words, down_at + STRIDES, 1), first
        while unit < last:
            cursor = locate(base, words, kept_at, kept_rank, unit)
            total = error = zero
            row, rows, column, left = first_row, 1, first_column, stop - start
            while left > 0:
                run = locate(cursor, words, outer_at, outer_rank, row)
                length, rows = smaller(smaller(width - column, left), stretch), 1
                if chosen:
                    number, within = divide(column, block)
                    length = smaller(length, block - within)
                    begin, end = column - within, within + length
                    run = gather(run, strides, chosen, words, table, pitch, number, begin, end)
                elif is_row_a_sum:
                    rows = smaller(last - unit, remaining(words, kept_at, unit))
                elif length == width < left:
                    rows = smaller(divide(left, width)[0], height - divide(row, height)[1])
                for _ in range(rows):
                    plain[0] = zero
                    evaluate(run, strides, chosen, column, column + length, plain)
                    if is_row_a_sum:
                        store_sum(run[n - 1], plain[0])
                    else:
                        total, error = add_compensated(total, error, plain[0])
                    run = moved(run, down)
                left, column = left - length * rows, column + length
                if column == width:
                    row, column = row + rows, 0
            if sums and words[partials_at]:
                partials = pointer_like(zero, words[partials_at])
                partials[split * words[at.kept] + unit] = settle(total, error)
            elif sums and not is_row_a_sum:
                store_sum(cursor[n - 1], settle(total, error))
            unit += rows if is_row_a_sum else 1

    def by_column(words: Pointer, task: int) -> None:
        """The innermost dimension is kept: a tile of sums advances one row at a time."""
        base, kept_rank, width = advance(origin, words, 0, 1), words[at.kept_rank], words[kept_at]
        swept_at = kept_at + kept_rank * dim_words
        strides = advance(origin, words, kept_at + STRIDES, 1)
        plain, totals = stack_array(zero, COLUMN_TILE), stack_array(zero, COLUMN_TILE)
        errors = stack_array(zero, COLUMN_TILE)
        first, last, split, start, stop = _share(words, at, task)
        chosen, block, pitch = words[at.gathered], words[at.block], words[at.pitch]
        table = swept_at + words[at.swept_rank] * dim_words
        for unit in range(first, last):
            outer, tile = divide(unit, (width + COLUMN_TILE - 1) // COLUMN_TILE)
            length = smaller(width - tile * COLUMN_TILE, COLUMN_TILE)
            index = outer * width + tile * COLUMN_TILE
            cursor = locate(base, words, kept_at, kept_rank, index)
            for i in range(length * block):
                plain[i] = totals[i] = errors[i] = zero
            row, terms = start, 0
            while row < stop:
                run, rows = locate(cursor, words, swept_at, words[at.swept_rank], row), 1
                if block > 1:
                    rows = smaller(smaller(block, stop - row), remaining(words, swept_at, row))
                if chosen:
                    run = gather(run, strides, chosen, words, table, pitch, 0, 0, length * rows)
                evaluate(run, strides, chosen, 0, length * rows, plain)
                row, terms = row + rows, terms + 1
                if terms % _PLAIN_TERMS == 0 or row == stop:
                    for i in range(length * block):
                        totals[i], errors[i] = add_compensated(totals[i], errors[i], plain[i])
                        plain[i] = zero
            for i in range(length * block - 1, length - 1, -1):  # a block's rows into its first
                total, error = add_compensated(totals[i - length], errors[i - length], totals[i])
                totals[i - length], errors[i - length] = total, error + errors[i]
            if words[partials_at]:
                partials = pointer_like(zero, words[partials_at])
                for i in range(length):
                    partials[split * words[at.kept] + index + i] = settle(totals[i], errors[i])
            else:
                for i in range(length):
                    store_sum(cursor[n - 1] + i * strides[n - 1], settle(totals[i], errors[i]))

    if not sums:
        return by_tile if transposed else by_row
    sweep = inlined(by_column if variant.by_columns else by_row)

    def sweep_or_combine(words: Pointer, task: int) -> None:
        if task != COMBINE:
            sweep(words, task)
            return
        base, partials = advance(origin, words, 0, 1), pointer_like(zero, words[partials_at])
        splits, kept = words[at.splits], words[at.kept]
        for index in range(kept):
            total = error = zero
            for split in range(splits):
                total, error = add_compensated(total, error, partials[split * kept + index])
            cursor = locate(base, words, kept_at, words[at.kept_rank], index)
            store_sum(cursor[n - 1], settle(total, error))

    return sweep_or_combine
