"""The CPU engine's two loops. LLVM vectorises their innermost `for`.

Short stretches are added plainly and then folded into a compensated total, which keeps the error
at or below that of pairwise summation.
"""

from collections.abc import Callable
from typing import Any

from minphi.kernels.cpu.address_code import advance, divide, locate, pointer_like, stack_array
from minphi.kernels.cpu.element_code import (
    add_compensated,
    add_in_any_order,
    element_functions,
    settle,
)
from minphi.kernels.cpu.elementwise import COLUMN_TILE, COMBINE, Schedule, Step, Variant
from minphi.kernels.cpu.jit import inlined, larger, smaller
from minphi.kernels.funcs.scalar_code import arithmetic_dtype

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


def build(variant: Variant) -> Callable[..., None]:
    evaluate, store_sum = element_functions(variant)
    sums, by_columns, n = variant.body.sums, variant.by_columns, len(variant.steps)
    zero, origin = arithmetic_dtype(variant.body.dtype).type(0), (0,) * n
    stretch = _PLAIN_TERMS * (2 if Step.ANY in variant.steps else 64) if sums else 1 << 62
    schedule_at = n + 1
    kept_at = schedule_at + _SCHEDULE_WORDS + 1

    def by_row(words: Any, task: int) -> None:
        """The innermost dimension is swept: plain elementwise work, and sums along rows."""
        base, kept_rank = advance(origin, words, 0, 1), words[kept_at - 1]
        swept_at = kept_at + kept_rank * (n + 1) + 1
        outer_at, outer_rank, width = swept_at + n + 1, words[swept_at - 1] - 1, words[swept_at]
        strides = advance(origin, words, swept_at + 1, 1)
        first, last, split, start, stop = _share(words, schedule_at, task)
        first_row, first_column = divide(start, larger(width, 1))
        for unit in range(first, last):
            cursor = locate(base, words, kept_at, kept_rank, unit)
            total = error = zero
            row, column, left = first_row, first_column, stop - start
            while left > 0:
                length = smaller(smaller(width - column, left), stretch)
                run = locate(cursor, words, outer_at, outer_rank, row)
                plain = zero
                for i in range(column, column + length):
                    plain = add_in_any_order(plain, evaluate(run, strides, i))
                total, error = add_compensated(total, error, plain)
                left, column = left - length, column + length
                if column == width:
                    row, column = row + 1, 0
            if sums and words[n]:
                pointer_like(zero, words[n])[split * words[kept_at - 2] + unit] = settle(
                    total, error
                )
            elif sums:
                store_sum(cursor[n - 1], settle(total, error))

    def by_column(words: Any, task: int) -> None:
        """The innermost dimension is kept: a tile of sums advances one row at a time."""
        base, kept_rank, width = advance(origin, words, 0, 1), words[kept_at - 1], words[kept_at]
        swept_at = kept_at + kept_rank * (n + 1) + 1
        strides = advance(origin, words, kept_at + 1, 1)
        plain, totals = stack_array(zero, COLUMN_TILE), stack_array(zero, COLUMN_TILE)
        errors = stack_array(zero, COLUMN_TILE)
        first, last, split, start, stop = _share(words, schedule_at, task)
        for unit in range(first, last):
            outer, tile = divide(unit, (width + COLUMN_TILE - 1) // COLUMN_TILE)
            index, length = (
                outer * width + tile * COLUMN_TILE,
                smaller(width - tile * COLUMN_TILE, COLUMN_TILE),
            )
            cursor = locate(base, words, kept_at, kept_rank, index)
            for i in range(length):
                plain[i] = totals[i] = errors[i] = zero
            for row in range(start, stop):
                run = locate(cursor, words, swept_at, words[swept_at - 1], row)
                for i in range(length):
                    plain[i] += evaluate(run, strides, i)
                if (row - start + 1) % _PLAIN_TERMS == 0 or row + 1 == stop:
                    for i in range(length):
                        totals[i], errors[i] = add_compensated(totals[i], errors[i], plain[i])
                        plain[i] = zero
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
