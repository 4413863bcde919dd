"""The CPU kernels in which a task takes whole rows: kthvalue, and its gradients."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from minphi.core.dtypes import DTYPES, DType
from minphi.kernels.compile.aliases import Integers, Jitted, Pointer
from minphi.kernels.compile.cpu_toolchain import (
    inlined,
    jitted,
    smaller,
    stack_array,
)
from minphi.kernels.compile.keys_code import key_dtype, key_range
from minphi.kernels.cpu import address_code
from minphi.kernels.cpu.address_code import advance, divide, locate, pointer_like, remaining
from minphi.kernels.cpu.select.quickselect_code import scans
from minphi.kernels.cpu.select.schedule import RowSchedule
from minphi.kernels.cpu.words import OPERANDS, STRIDES, word_positions

SCRATCH, AT, SPACE = word_positions(RowSchedule, 3)
_PREFETCH_DISTANCE = 16
_TINY = 4


@inlined
def row_cursor(words: Pointer, row: int) -> Integers:
    return locate(advance((0, 0, 0), words, OPERANDS, 1), words, SPACE, words[AT.space_rank], row)


@lru_cache(maxsize=len(DTYPES))
def row_functions(dtype: DType) -> tuple[Jitted, Jitted, Jitted]:
    """`at`, which makes an address a pointer to values' bits; `write_result`; and `gather`."""
    zero = key_dtype(dtype).type(0)

    @inlined
    def at(address: int) -> Pointer:
        return pointer_like(zero, address)

    @inlined
    def write_result(words: Pointer, cursor: Integers, index: int) -> None:
        at(cursor[1])[0] = at(cursor[0] + index * words[AT.step])[0]
        pointer_like(0, cursor[2])[0] = index

    @jitted
    def gather(
        source: int, length: int, step: int, rows: int, gap: int, target: int, region: int
    ) -> None:
        """Copies strided rows, `gap` bytes apart, together: they share their cache lines."""
        for i in range(length):
            address_code.prefetch(source + (i + _PREFETCH_DISTANCE) * step)
            for row in range(rows):
                at(target)[row * region + i] = at(source + i * step + row * gap)[0]

    return at, write_result, gather


def build(dtype: DType) -> Callable[..., None]:
    at, write_result, gather = row_functions(dtype)
    key_of, _, _, find, select = scans(dtype)
    itemsize, most = dtype.itemsize, key_range(dtype)[1]

    @inlined
    def tiny_rows(words: Pointer, row: int, last: int) -> None:
        """Ranks each element against the others, with no branch and no call."""
        length, step, rank = words[AT.length], words[AT.step], words[AT.rank]
        keys = stack_array(row, _TINY)
        while row < last:
            cursor = row_cursor(words, row)
            together = smaller(last - row, remaining(words, SPACE, row))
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
                cursor = advance(cursor, words, SPACE + STRIDES, 1)
            row += together

    def whole_rows(words: Pointer, task: int) -> None:
        length, tile, region = words[AT.length], words[AT.tile], words[AT.region]
        region_bytes = region * itemsize
        scratch = words[SCRATCH] + task * (tile + 1) * region_bytes
        share = divide(words[AT.rows] + words[AT.tasks] - 1, words[AT.tasks])[0]
        row, last = task * share, smaller((task + 1) * share, words[AT.rows])
        if length <= _TINY:
            tiny_rows(words, row, last)
            return
        while row < last:
            together = 1
            if tile:
                together = smaller(smaller(tile, last - row), remaining(words, SPACE, row))
                first, gap = row_cursor(words, row)[0], words[SPACE + STRIDES]
                gather(first, length, words[AT.step], together, gap, scratch + region_bytes, region)
            for i in range(together):
                cursor = row_cursor(words, row + i)
                source = at(scratch + (i + 1) * region_bytes if tile else cursor[0])
                key, skip = select(source, length, words[AT.rank], at(scratch), cursor[0])
                write_result(words, cursor, find(source, length, key, skip))
            row += together

    return whole_rows


def build_copy(variant: tuple[int, bool]) -> Callable[..., None]:
    """Between the indexed element of each row and that row's value: a gather, or a scatter."""
    itemsize, gathers = variant
    zero = np.dtype(f"i{itemsize}").type(0)

    def copy(words: Pointer, task: int) -> None:
        length, step = words[AT.length], words[AT.step]
        for row in range(words[AT.rows]):
            start, indices, value_at = row_cursor(words, row)
            index, value = pointer_like(0, indices)[0], pointer_like(zero, value_at)
            element = pointer_like(zero, start + index * step)
            if gathers:
                value[0] = element[0] if 0 <= index < length else zero
            elif 0 <= index < length:
                element[0] = value[0]

    return copy
