"""Quickselect over contiguous memory, in SIMD scans.

A round counts the keys below and equal to a pivot, then copies out the side that holds the answer.
Only keys move: the index is found afterwards, as the right occurrence of the selected key.
"""

from functools import lru_cache
from typing import NamedTuple

from numba import int64, uint64

from minphi.core.dtypes import DTYPES, DType
from minphi.kernels.compile.aliases import Jitted, Pointer
from minphi.kernels.compile.cpu_toolchain import inlined, jitted, larger, smaller, stack_array
from minphi.kernels.compile.keys_code import key_dtype, key_range
from minphi.kernels.cpu.address_code import is_same_pointer
from minphi.kernels.cpu.select import vector_code
from minphi.kernels.cpu.select.vector_code import BLOCK_BYTES, count_ones, lowest_one

_SAMPLES = 16
_SAMPLE_ROOM = _SAMPLES + 3


class Scans(NamedTuple):
    key_of: Jitted
    tally: Jitted
    keep: Jitted
    find: Jitted
    select: Jitted


@inlined
def sample_position(sample: int, samples: int, count: int, seed: int) -> int:
    """A scrambled place in the sample's own stretch, so that no pattern in the data defeats it."""
    stretch = count // samples
    noise = uint64(seed + sample) * uint64(0x9E3779B97F4A7C15) >> uint64(40)
    return sample * stretch + (int64(noise) * stretch >> 24)


@lru_cache(maxsize=len(DTYPES))
def scans(dtype: DType) -> Scans:
    """The scans over memory that holds `dtype`. Integers are their own keys."""
    key_of, compare, keep_between = vector_code.block_functions(dtype)
    integer, lanes = key_dtype(dtype), BLOCK_BYTES // dtype.itemsize
    least, most = key_range(dtype)
    zero, few = integer.type(0), min(64, 8 * lanes)
    largest_within_rank = vector_code.ranking_function(integer)

    @inlined
    def tally(source: Pointer, count: int, key: int) -> tuple[int, int]:
        less = same = start = 0
        while start < count:
            below, equal = compare(source, start, count, key)
            less, same, start = less + count_ones(below), same + count_ones(equal), start + lanes
        return less, same

    @inlined
    def keep(source: Pointer, count: int, low: int, high: int, keys: Pointer) -> int:
        kept = start = 0
        while start < count:
            kept, start = keep_between(source, start, count, low, high, keys, kept), start + lanes
        return kept

    @inlined
    def find(source: Pointer, count: int, key: int, skip: int) -> int:
        """The index of the occurrence of `key` that has `skip` others before it."""
        start = 0
        while start < count:
            matches = compare(source, start, count, key)[1]
            if count_ones(matches) > skip:
                for _ in range(skip):
                    matches &= matches - 1
                return start + lowest_one(matches)
            skip, start = skip - count_ones(matches), start + lanes
        return 0  # only if another thread is changing the input

    @inlined
    def select_among_few(keys: Pointer, count: int, rank: int) -> tuple[int, bool]:
        """The key at `rank`, and whether it is known to be the first of its equals."""
        keys[count] = keys[count + 1] = keys[count + 2] = most
        best, start = least, 0
        while start < count:
            largest, exact = largest_within_rank(keys, start, count, rank)
            if exact:
                return largest, True
            best, start = larger(best, largest), start + lanes
        return best, False

    @jitted
    def narrow(
        source: Pointer, count: int, rank: int, keys: Pointer, seed: int
    ) -> tuple[int, int, int]:
        """One round. Returns the keys left, the rank among them, and the pivot: the answer if 0."""
        samples = stack_array(zero, _SAMPLE_ROOM)
        for i in range(_SAMPLES):
            samples[i] = key_of(source[sample_position(i, _SAMPLES, count, seed + count)])
        # Lean towards the middle, so that the answer most likely falls on the smaller side.
        place = rank * _SAMPLES // count
        lean = smaller(larger(_SAMPLES // 2 - place, -2), 2)
        pivot = select_among_few(samples, _SAMPLES, place + lean)[0]
        # Near an end the side is all but certain, so skip the counting, if a miss destroys nothing.
        if abs(lean) == 2 and least < pivot < most and not is_same_pointer(source, keys):
            low, high = (least, pivot - 1) if lean > 0 else (pivot + 1, most)
            kept = keep(source, count, low, high, keys)
            passed = 0 if lean > 0 else count - kept
            if passed <= rank < passed + kept:
                return kept, rank - passed, pivot
        less, same = tally(source, count, pivot)
        if less <= rank < less + same:
            return 0, rank - less, pivot
        low, high, passed = (least, pivot - 1, 0) if rank < less else (pivot + 1, most, less + same)
        return keep(source, count, low, high, keys), rank - passed, pivot

    if dtype == integer:

        @jitted
        def select(
            source: Pointer, count: int, rank: int, keys: Pointer, seed: int
        ) -> tuple[int, int]:
            """The key at `rank`, and its rank among its equals. `keys` is scratch, or `source`."""
            while count > few:
                count, rank, pivot = narrow(source, count, rank, keys, seed)
                if count == 0:
                    return pivot, rank
                source = keys
            keep(source, count, least, most, keys)
            key, is_first = select_among_few(keys, count, rank)
            return key, 0 if is_first else rank - tally(keys, count, key)[0]

    else:
        select_key = scans(integer).select

        @jitted
        def select(
            source: Pointer, count: int, rank: int, keys: Pointer, seed: int
        ) -> tuple[int, int]:
            if count <= few:
                keep(source, count, least, most, keys)
            else:
                count, rank, pivot = narrow(source, count, rank, keys, seed)
                if count == 0:
                    return pivot, rank
            return select_key(keys, count, rank, keys, seed)

    return Scans(key_of, tally, keep, find, select)
