"""The CPU engine's two loops. LLVM vectorises the innermost one, which is `evaluate`.

Short stretches are added plainly and then folded into a compensated total, which keeps the error
at or below that of pairwise summation.
"""

from collections.abc import Callable
from typing import Any

from minphi.kernels.compile.cpu_toolchain import inlined, larger, smaller
from minphi.kernels.compile.scalar_code import arithmetic_dtype
from minphi.kernels.cpu.address_code import (
    advance,
    divide,
    gather_function,
    locate,
    moved,
    pointer_like,
    stack_array,
    words_from,
)
from minphi.kernels.cpu.map.element_code import (
    add_compensated,
    element_functions,
    settle,
)
from minphi.kernels.cpu.map.gathering import COLUMN_TILE
from minphi.kernels.cpu.map.launch import COMBINE, Schedule, Step, Variant

_PLAIN_TERMS = 16  # added in sequence, in each SIMD lane, before a fold
_SCHEDULE_WORDS = len(Schedule._fields)


@inlined
def _share(words: Any, at: int, task: int) -> tuple[int, int, int, int, int]:
    """A task's range of units, its split, and that split's range of swept indices."""
    units, per_task, splits, length, swept = (
        words[at], words[at + 1], words[at + 2], words[at + 3], words[at + 4]
    )  # fmt: skip
    group, split = divide(task, splits)
    first, start = group * per_task, split * length
    return first, smaller(first + per_task, units), split, start, smaller(start + length, swept)


@inlined
def _gathering(words: Any, at: int, swept_at: int, operands: int, seen: Any) -> Any:
    """The arguments of `gather`. Its table follows the swept space."""
    for i in range(2 * operands):
        seen[i] = 0
    table = words_from(words, swept_at + words[swept_at - 1] * (operands + 1))
    return words[at], words[at + 1], words[at + 2], table, seen


def build(variant: Variant) -> Callable[..., None]:
    evaluate, store_sum = element_functions(variant)
    sums, by_columns, n = variant.body.sums, variant.by_columns, len(variant.steps)
    zero, origin = arithmetic_dtype(variant.body.dtype).type(0), (0,) * n
    stretch = _PLAIN_TERMS * (2 if Step.ANY in variant.steps else 64) if sums else 1 << 62
    gathering_at, schedule_at, slots = n + 1, n + 4, 2 * n
    inputs = [(i, one) for i, one in enumerate(variant.body.operands) if one.result is None]
    gather = gather_function(
        {i: one.dtype for i, one in inputs if not one.by_value and Step.ANY not in variant.steps},
        COLUMN_TILE,
    )
    kept_at = schedule_at + _SCHEDULE_WORDS + 1

    def by_row(words: Any, task: int) -> None:
        """The innermost dimension is swept: plain elementwise work, and sums along rows."""
        base, kept_rank = advance(origin, words, 0, 1), words[kept_at - 1]
        swept_at = kept_at + kept_rank * (n + 1) + 1
        outer_at, outer_rank, width = swept_at + n + 1, words[swept_at - 1] - 1, words[swept_at]
        strides = advance(origin, words, swept_at + 1, 1)
        first, last, split, start, stop = _share(words, schedule_at, task)
        chosen, block, pitch, table, seen = _gathering(
            words, gathering_at, swept_at, n, stack_array(words[0], slots)
        )
        first_row, first_column = divide(start, larger(width, 1))
        height, plain = words[outer_at] if outer_rank else 1, stack_array(zero, 1)
        # Where each sum is one whole row, the loop over rows runs from sum to sum.
        is_row_a_sum = (
            sums
            and kept_rank > 0
            and not (outer_rank or chosen or words[n])
            and 0 < width <= stretch
        )
        down_at = kept_at if is_row_a_sum else outer_at if outer_rank else swept_at
        down, unit = advance(origin, words, down_at + 1, 1), first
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
                    run = gather(
                        run,
                        strides,
                        chosen,
                        table,
                        pitch,
                        seen,
                        number,
                        column - within,
                        within + length,
                    )
                elif is_row_a_sum:
                    rows = smaller(last - unit, words[kept_at] - divide(unit, words[kept_at])[1])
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
            if sums and words[n]:
                partials = pointer_like(zero, words[n])
                partials[split * words[kept_at - 2] + unit] = settle(total, error)
            elif sums and not is_row_a_sum:
                store_sum(cursor[n - 1], settle(total, error))
            unit += rows if is_row_a_sum else 1

    def by_column(words: Any, task: int) -> None:
        """The innermost dimension is kept: a tile of sums advances one row at a time."""
        base, kept_rank, width = advance(origin, words, 0, 1), words[kept_at - 1], words[kept_at]
        swept_at = kept_at + kept_rank * (n + 1) + 1
        strides = advance(origin, words, kept_at + 1, 1)
        plain, totals = stack_array(zero, COLUMN_TILE), stack_array(zero, COLUMN_TILE)
        errors = stack_array(zero, COLUMN_TILE)
        first, last, split, start, stop = _share(words, schedule_at, task)
        chosen, block, pitch, table, seen = _gathering(
            words, gathering_at, swept_at, n, stack_array(words[0], slots)
        )
        for unit in range(first, last):
            outer, tile = divide(unit, (width + COLUMN_TILE - 1) // COLUMN_TILE)
            length = smaller(width - tile * COLUMN_TILE, COLUMN_TILE)
            index = outer * width + tile * COLUMN_TILE
            cursor = locate(base, words, kept_at, kept_rank, index)
            for i in range(length * block):
                plain[i] = totals[i] = errors[i] = zero
            row, terms = start, 0
            while row < stop:
                run, rows = locate(cursor, words, swept_at, words[swept_at - 1], row), 1
                if block > 1:
                    rows = smaller(
                        smaller(block, stop - row),
                        words[swept_at] - divide(row, words[swept_at])[1],
                    )
                if chosen:
                    run = gather(run, strides, chosen, table, pitch, seen, 0, 0, length * rows)
                evaluate(run, strides, chosen, 0, length * rows, plain)
                row, terms = row + rows, terms + 1
                if terms % _PLAIN_TERMS == 0 or row == stop:
                    for i in range(length * block):
                        totals[i], errors[i] = add_compensated(totals[i], errors[i], plain[i])
                        plain[i] = zero
            for i in range(length * block - 1, length - 1, -1):  # a block's rows into its first
                total, error = add_compensated(totals[i - length], errors[i - length], totals[i])
                totals[i - length], errors[i - length] = total, error + errors[i]
            if words[n]:
                partials = pointer_like(zero, words[n])
                for i in range(length):
                    partials[split * words[kept_at - 2] + index + i] = settle(totals[i], errors[i])
            else:
                for i in range(length):
                    store_sum(cursor[n - 1] + i * strides[n - 1], settle(totals[i], errors[i]))

    if not sums:
        return by_row
    sweep = inlined(by_column if by_columns else by_row)

    def sweep_or_combine(words: Any, task: int) -> None:
        if task != COMBINE:
            sweep(words, task)
            return
        base, partials = advance(origin, words, 0, 1), pointer_like(zero, words[n])
        splits, kept = words[schedule_at + 2], words[kept_at - 2]
        for index in range(kept):
            total = error = zero
            for split in range(splits):
                total, error = add_compensated(total, error, partials[split * kept + index])
            cursor = locate(base, words, kept_at, words[kept_at - 1], index)
            store_sum(cursor[n - 1], settle(total, error))

    return sweep_or_combine
