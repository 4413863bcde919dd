"""kthvalue on one long row that threads share.

A sample brackets the answer, the row's pieces sift out the few keys inside the bracket, and one
thread selects among those. Counting that key in each piece then leads to its index.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minphi.core.dtypes import DType
from minphi.kernels.compile.cpu_toolchain import jitted, smaller
from minphi.kernels.compile.keys_code import key_dtype
from minphi.kernels.cpu.address_code import pointer_like
from minphi.kernels.cpu.kthvalue import HIGH, LOW, PIECE, SKIP, TALLY_WORDS, Phase
from minphi.kernels.cpu.select.quickselect_code import sample_position, scans
from minphi.kernels.cpu.select.rows_code import (
    LENGTH,
    PHASE,
    RANK,
    ROW,
    SCRATCH,
    STEP,
    TALLY,
    TASKS,
    X,
    row_cursor,
    row_functions,
)

# A piece's tally: keys below the bracket, at its low end, strictly inside, and at its high end.
BELOW, AT_LOW, INSIDE, AT_HIGH = range(TALLY_WORDS)

BRACKET, SIFT, SELECT, COUNT, LOCATE = map(int, Phase)


def build(dtype: DType) -> Callable[..., None]:
    at, write_result, gather = row_functions(dtype)
    key_of, tally, keep, find, _ = scans(dtype)
    integer, itemsize = key_dtype(dtype), dtype.itemsize
    select_key, least, most = (
        scans(integer).select,
        int(np.iinfo(integer).min),
        int(np.iinfo(integer).max),
    )

    @jitted
    def read_piece(words: Any, piece: int) -> tuple[Any, int]:
        start, step = row_cursor(words, words[ROW])[0] + piece * PIECE * words[STEP], words[STEP]
        count = smaller(PIECE, words[LENGTH] - piece * PIECE)
        if step == itemsize:
            return at(start), count
        copy = words[SCRATCH] + piece * PIECE * itemsize
        gather(start, count, step, 1, step, copy, count)
        return at(copy), count

    @jitted
    def bracket_end(words: Any, direction: int) -> int:
        """The sample's key four standard deviations to one side of the answer's expected place."""
        start, length, keys = row_cursor(words, words[ROW])[0], words[LENGTH], at(words[SCRATCH])
        samples = int(2 * math.sqrt(length))
        place = int(words[RANK] / length * samples + direction * 2 * math.sqrt(samples))
        if not 0 <= place < samples:
            return least if direction < 0 else most
        for i in range(samples):
            keys[i] = key_of(
                at(start + sample_position(i, samples, length, start) * words[STEP])[0]
            )
        return select_key(keys, samples, place, keys, start)[0]

    @jitted
    def select_in_bracket(words: Any, state: Any, pieces: Any) -> None:
        below = at_low = inside = at_high = 0
        keys = at(words[SCRATCH])
        for piece in range(words[TASKS]):
            first = piece * TALLY_WORDS
            for i in range(pieces[first + INSIDE]):
                keys[inside + i] = keys[piece * PIECE + i]
            below, at_low = below + pieces[first + BELOW], at_low + pieces[first + AT_LOW]
            inside, at_high = inside + pieces[first + INSIDE], at_high + pieces[first + AT_HIGH]
        rank = words[RANK] - below
        if rank < 0:
            state[LOW], state[HIGH] = least, state[LOW]
        elif rank < at_low:
            state[HIGH], state[SKIP] = state[LOW], rank
        elif rank < at_low + inside:
            state[LOW], state[SKIP] = select_key(keys, inside, rank - at_low, keys, words[X])
            state[HIGH] = state[LOW]
        elif rank < at_low + inside + at_high:
            state[LOW], state[SKIP] = state[HIGH], rank - at_low - inside
        else:
            state[LOW], state[HIGH] = state[HIGH], most

    def kernel(words: Any, task: int) -> None:
        phase, state = words[PHASE], pointer_like(0, words[TALLY])
        pieces, own = pointer_like(0, words[TALLY] + 8 * TALLY_WORDS), task * TALLY_WORDS
        if phase == BRACKET:
            state[LOW], state[HIGH] = bracket_end(words, -1), bracket_end(words, 1)
            state[SKIP] = -1
        elif phase == SIFT:
            (source, count), low, high = read_piece(words, task), state[LOW], state[HIGH]
            pieces[own + BELOW], pieces[own + AT_LOW] = tally(source, count, low)
            pieces[own + INSIDE] = pieces[own + AT_HIGH] = 0
            if low < high:
                pieces[own + AT_HIGH] = tally(source, count, high)[1]
                keys = at(words[SCRATCH] + task * PIECE * itemsize)
                pieces[own + INSIDE] = keep(source, count, low + 1, high - 1, keys)
        elif phase == SELECT:
            select_in_bracket(words, state, pieces)
        elif phase == COUNT:
            source, count = read_piece(words, task)
            pieces[own + AT_LOW] = tally(source, count, state[LOW])[1]
        else:
            piece, skip = 0, state[SKIP]
            while piece < words[TASKS] - 1 and skip >= pieces[piece * TALLY_WORDS + AT_LOW]:
                piece, skip = piece + 1, skip - pieces[piece * TALLY_WORDS + AT_LOW]
            source, count = read_piece(words, piece)
            index = piece * PIECE + find(source, count, state[LOW], skip)
            write_result(words, row_cursor(words, words[ROW]), index)

    return kernel
