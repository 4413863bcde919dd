"""kthvalue on one long row that threads share.

A sample brackets the answer, the row's pieces sift out the few keys inside the bracket, and one
thread selects among those. Counting that key in each piece then leads to its index.
"""

import math
from collections.abc import Callable

from minphi.core.dtypes import DType
from minphi.kernels.compile.aliases import Pointer
from minphi.kernels.compile.cpu_toolchain import jitted, smaller
from minphi.kernels.compile.keys_code import key_dtype, key_range
from minphi.kernels.cpu.address_code import pointer_like
from minphi.kernels.cpu.select import schedule
from minphi.kernels.cpu.select.quickselect_code import sample_position, scans
from minphi.kernels.cpu.select.rows_code import AT, SCRATCH, row_cursor, row_functions
from minphi.kernels.cpu.select.schedule import HIGH, KEYS, LOW, PIECE, ROW, SKIP, TALLY_WORDS

# A piece's tally: keys below the bracket, at its low end, strictly inside, and at its high end.
BELOW, AT_LOW, INSIDE, AT_HIGH = range(TALLY_WORDS)
_STATE_BYTES = 8 * schedule.STATE_WORDS


def build(dtype: DType) -> Callable[..., None]:
    at, write_result, gather = row_functions(dtype)
    key_of, tally, keep, find, _ = scans(dtype)
    select_key, itemsize = scans(key_dtype(dtype)).select, dtype.itemsize
    least, most = key_range(dtype)

    @jitted
    def read_piece(words: Pointer, state: Pointer, piece: int) -> tuple[Pointer, int]:
        count, step = smaller(PIECE, words[AT.length] - piece * PIECE), words[AT.step]
        start = row_cursor(words, state[ROW])[0] + piece * PIECE * step
        if step == itemsize:
            return at(start), count
        copy = state[KEYS] + piece * PIECE * itemsize
        gather(start, count, step, 1, step, copy, count)
        return at(copy), count

    @jitted
    def bracket_end(words: Pointer, state: Pointer, direction: int) -> int:
        """The sample's key four standard deviations to one side of the answer's expected place."""
        start, length = row_cursor(words, state[ROW])[0], words[AT.length]
        samples, step, keys = int(2 * math.sqrt(length)), words[AT.step], at(state[KEYS])
        place = int(words[AT.rank] / length * samples + direction * 2 * math.sqrt(samples))
        if not 0 <= place < samples:
            return least if direction < 0 else most
        for i in range(samples):
            keys[i] = key_of(at(start + sample_position(i, samples, length, start) * step)[0])
        return select_key(keys, samples, place, keys, start)[0]

    @jitted
    def select_in_bracket(words: Pointer, state: Pointer, pieces: Pointer) -> None:
        below = at_low = inside = at_high = 0
        keys = at(state[KEYS])
        for piece in range(words[AT.tasks]):
            first = piece * TALLY_WORDS
            for i in range(pieces[first + INSIDE]):
                keys[inside + i] = keys[piece * PIECE + i]
            below, at_low = below + pieces[first + BELOW], at_low + pieces[first + AT_LOW]
            inside, at_high = inside + pieces[first + INSIDE], at_high + pieces[first + AT_HIGH]
        rank = words[AT.rank] - below
        if rank < 0:
            state[LOW], state[HIGH] = least, state[LOW]
        elif rank < at_low:
            state[HIGH], state[SKIP] = state[LOW], rank
        elif rank < at_low + inside:
            state[LOW], state[SKIP] = select_key(keys, inside, rank - at_low, keys, state[KEYS])
            state[HIGH] = state[LOW]
        elif rank < at_low + inside + at_high:
            state[LOW], state[SKIP] = state[HIGH], rank - at_low - inside
        else:
            state[LOW], state[HIGH] = state[HIGH], most

    def kernel(words: Pointer, task: int) -> None:
        state, own = pointer_like(0, words[SCRATCH]), task * TALLY_WORDS
        phase, pieces = state[schedule.PHASE], pointer_like(0, words[SCRATCH] + _STATE_BYTES)
        if phase == schedule.BRACKET:
            state[LOW], state[HIGH] = bracket_end(words, state, -1), bracket_end(words, state, 1)
            state[SKIP] = -1
        elif phase == schedule.SIFT:
            (source, count), low, high = read_piece(words, state, task), state[LOW], state[HIGH]
            pieces[own + BELOW], pieces[own + AT_LOW] = tally(source, count, low)
            pieces[own + INSIDE] = pieces[own + AT_HIGH] = 0
            if low < high:
                pieces[own + AT_HIGH] = tally(source, count, high)[1]
                keys = at(state[KEYS] + task * PIECE * itemsize)
                pieces[own + INSIDE] = keep(source, count, low + 1, high - 1, keys)
        elif phase == schedule.SELECT:
            select_in_bracket(words, state, pieces)
        elif phase == schedule.COUNT:
            source, count = read_piece(words, state, task)
            pieces[own + AT_LOW] = tally(source, count, state[LOW])[1]
        else:
            piece, skip = 0, state[SKIP]
            while piece < words[AT.tasks] - 1 and skip >= pieces[piece * TALLY_WORDS + AT_LOW]:
                piece, skip = piece + 1, skip - pieces[piece * TALLY_WORDS + AT_LOW]
            source, count = read_piece(words, state, piece)
            index = piece * PIECE + find(source, count, state[LOW], skip)
            write_result(words, row_cursor(words, state[ROW]), index)

    return kernel
