"""The CPU kernels in which a task takes whole rows: kthvalue, and its gradient's scatter."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from minphi.core.dtypes import DType
from minphi.kernels.compile.cpu_toolchain import inlined, jitted, smaller
from minphi.kernels.compile.keys_code import key_dtype
from minphi.kernels.cpu.address_code import advance, divide, locate, pointer_like, stack_array
from minphi.kernels.cpu.select.quickselect_code import scans
from minphi.kernels.cpu.select.vector_code import prefetch

# The kernel's words.
X, OUT, INDICES, SCRATCH, TALLY, PHASE, ROW, LENGTH, STEP, RANK, ROWS = range(11)
TASKS, TILE, REGION, SPACE_RANK, SPACE = range(11, 16)
_PREFETCH_DISTANCE = 16
_TINY = 4


@inlined
def row_cursor(words: Any, row: int) -> Any:
    return locate((words[X], words[OUT], words[INDICES]), words, SPACE, words[SPACE_RANK], row)


@cache
def row_functions(dtype: DType) -> tuple[Any, Any, Any]:
    """`at`, which makes an address a pointer to values' bits; `write_result`; and `gather`."""
    zero = key_dtype(dtype).type(0)

    @inlined
    def at(address: int) -> Any:
        return pointer_like(zero, address)

    @inlined
    def write_result(words: Any, cursor: Any, index: int) -> None:
        at(cursor[1])[0] = at(cursor[0] + index * words[STEP])[0]
        pointer_like(0, cursor[2])[0] = index

    @jitted
    def gather(
        source: int, length: int, step: int, rows: int, gap: int, target: int, region: int
    ) -> None:
        """Copies strided rows, `gap` bytes apart, together: they share their cache lines."""
        for i in range(length):
            prefetch(source + (i + _PREFETCH_DISTANCE) * step)
            for row in range(rows):
                at(target)[row * region + i] = at(source + i * step + row * gap)[0]

    return at, write_result, gather


def build(dtype: DType) -> Callable[..., None]:
    at, write_result, gather = row_functions(dtype)
    select, find, itemsize = scans(dtype).select, scans(dtype).find, dtype.itemsize

    key_of, most = scans(dtype).key_of, int(np.iinfo(key_dtype(dtype)).max)

    @inlined
    def tiny_rows(words: Any, row: int, last: int) -> None:
        """Ranks each element against the others, with no branch and no call."""
        length, step, rank, keys = words[LENGTH], words[STEP], words[RANK], stack_array(row, _TINY)
        while row < last:
            cursor = row_cursor(words, row)
            together = smaller(last - row, words[SPACE] - divide(row, words[SPACE])[1])
            for _ in range(together):
                for i in range(_TINY):
                    key = key_of(at(cursor[0] + smaller(i, length - 1) * step)[0])
                    keys[i] = key if i < length else most
                index = 0
                for i in range(1, _TINY):
                    before = 0
                    for j in range(_TINY):
                        before += keys[j] <= keys[i] if j < i else keys[j] < keys[i]
                    index += i * (before == rank)
                write_result(words, cursor, index)
                cursor = advance(cursor, words, SPACE + 1, 1)
            row += together

    def whole_rows(words: Any, task: int) -> None:
        length, tile, region_bytes = words[LENGTH], words[TILE], words[REGION] * itemsize
        scratch = words[SCRATCH] + task * (tile + 1) * region_bytes
        share = divide(words[ROWS] + words[TASKS] - 1, words[TASKS])[0]
        row, last = task * share, smaller((task + 1) * share, words[ROWS])
        if length <= _TINY:
            tiny_rows(words, row, last)
            return
        while row < last:
            together = 1
            if tile:
                together = smaller(
                    smaller(tile, last - row), words[SPACE] - divide(row, words[SPACE])[1]
                )
                first, gap = row_cursor(words, row)[0], words[SPACE + 1]
                gather(
                    first, length, words[STEP], together, gap, scratch + region_bytes, words[REGION]
                )
            for i in range(together):
                cursor = row_cursor(words, row + i)
                source = at(scratch + (i + 1) * region_bytes if tile else cursor[0])
                key, skip = select(source, length, words[RANK], at(scratch), cursor[0])
                write_result(words, cursor, find(source, length, key, skip))
            row += together

    return whole_rows


def build_scatter(itemsize: int) -> Callable[..., None]:
    zero = np.dtype(f"i{itemsize}").type(0)

    def scatter(words: Any, task: int) -> None:
        length, step, rows = words[3], words[4], words[5]
        for row in range(rows):
            x_grad, indices, out_grad = locate(
                (words[0], words[1], words[2]), words, 7, words[6], row
            )
            index = pointer_like(0, indices)[0]
            if 0 <= index < length:
                pointer_like(zero, x_grad + index * step)[0] = pointer_like(zero, out_grad)[0]

    return scatter
