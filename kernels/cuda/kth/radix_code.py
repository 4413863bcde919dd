"""kthvalue by radix select.

Each step counts the remaining candidates by their next 11 bits and keeps the bin that holds the
answer. When the key's bits run out, the index's bits follow, which is exactly the stable order.
Bits that all candidates share are skipped, so that ties cost a few steps at any key width.
Once few candidates are left, they are gathered and ranked directly.

A block that has a row to itself loops over the steps, with the keys in registers if they fit.
Blocks that share a row take one step a launch: the last of them to finish chooses the bin, and
leaves the state in the row's record.
"""

from numba import cuda

from minphi.kernels.compile.aliases import Integers, Jitted, NumbaType, Pointer
from minphi.kernels.compile.cuda_toolchain import (
    Source,
    device,
    pointer_to,
    target_capability,
    types,
)
from minphi.kernels.cuda import primitives_code as primitives
from minphi.kernels.cuda.kth import histogram_code, rows_code, schedule
from minphi.kernels.cuda.kth.histogram_code import BINS, NOTES, ONES, ZEROS, digit_of
from minphi.kernels.cuda.kth.rows_code import GROUP, locate_row
from minphi.kernels.cuda.kth.schedule import DIGIT_BITS, THREADS_PER_CANDIDATE, SelectVariant
from minphi.kernels.cuda.primitives_code import atomic_add, atomic_or, warp_or

int32, uint32, int64 = types.int32, types.uint32, types.int64

# The candidates have keys in base..base + 2^key_bits - 1, and indices likewise from `first`.
BASE, KEY_BITS, FIRST, INDEX_BITS, RANK, COUNT = range(6)
# The rest of a shared row's state.
GATHERED, ALL_ONES, ALL_ZEROS = range(6, 9)


def _steps(variant: SelectVariant) -> tuple[NumbaType, Jitted, Jitted, Jitted, Jitted]:
    _, key_type, least, _ = rows_code.key_function(variant.dtype)
    items, threads = variant.items, variant.threads
    all_key_bits, tile = 8 * variant.dtype.itemsize, items * threads
    # From 10.0, NVVM leaves the gathering loop rolled, where an index would put `keys` in memory.
    selects_keys = target_capability() >= (10, 0)

    @device
    def whole_row(length: int, rank: int) -> Integers:
        index_bits = int64(64 - cuda.clz(length - 1))
        return int64(least), int64(all_key_bits), int64(0), index_bits, rank, length

    @device
    def note_bits(
        keys: Pointer, base: int, shift: int, bins: int, left: int, notes: Pointer
    ) -> None:
        ones = zeros = key_type(0)
        for j in range(items):
            if (digit_of(keys[j], base, shift) < bins) & (j * threads < left):
                ones, zeros = key_type(ones | keys[j]), key_type(zeros | ~keys[j])
        ones, zeros = warp_or(ones), warp_or(zeros)
        if cuda.laneid == 0 and ones | zeros:
            atomic_or(notes, ONES, ones)
            atomic_or(notes, ZEROS, zeros)

    @device
    def scan_tile(
        keys: Pointer, start: int, length: int, state: Integers,
        histogram: Pointer, notes: Pointer, gathered: Pointer, candidates: Pointer,
    ) -> None:  # fmt: skip
        """Counts the tile's candidates into the histogram, or gathers them if they are few."""
        base, key_bits, first, index_bits, _, count = state
        shift, gathers = max(key_bits - DIGIT_BITS, 0), count <= threads // THREADS_PER_CANDIDATE
        bins, thread = uint32(1 << (key_bits - shift)), cuda.threadIdx.x & (threads - 1)
        size = int32(min(length - start, tile))
        left = int32(size - thread)
        if key_bits and not gathers:
            for group in range(items // GROUP):
                if group * GROUP * threads < size:
                    for j in range(GROUP):
                        digit = digit_of(keys[group * GROUP + j], base, shift)
                        if (digit < bins) & ((group * GROUP + j) * threads < left):
                            atomic_add(histogram, digit, 1)
            # Over many tiles, noting costs the first step more than it is likely to save.
            if key_bits > DIGIT_BITS and (key_bits < all_key_bits or length <= tile):
                note_bits(keys, base, shift, bins, left, notes)
            return

        matches = uint32(0)
        for j in range(items):
            if digit_of(keys[j], base, shift) < bins:
                matches = uint32(matches | (1 << j))
        # Only the items with an index in range, that is from `low` and below `high`.
        low = int32(max(first - start, 0) - thread + threads - 1) // threads
        high = int32(min(first + (1 << index_bits) - start, size) - thread + threads - 1) // threads
        matches = uint32(matches & ((1 << high) - (1 << low)))
        if gathers and selects_keys:
            while matches:
                bit, key = uint32(matches & ~(matches - 1)), key_type(0)
                for j in range(items):
                    key = key_type(key | (keys[j] & -int64(bit >> j & 1)))
                slot = min(atomic_add(gathered, 0, 1), count - 1)
                candidates[2 * slot] = key
                candidates[2 * slot + 1] = start + (cuda.ffs(bit) - 1) * threads + thread
                matches = uint32(matches ^ bit)
        elif gathers:
            for group in range(items // GROUP):
                if matches >> (group * GROUP) & ((1 << GROUP) - 1):
                    for j in range(GROUP):
                        item = group * GROUP + j
                        if matches >> item & 1:
                            # The bound matters only if another stream is changing the input.
                            slot = min(atomic_add(gathered, 0, 1), count - 1)
                            candidates[2 * slot] = keys[item]
                            candidates[2 * slot + 1] = start + item * threads + thread
        else:
            index_shift = max(index_bits - DIGIT_BITS, 0)
            for j in range(items):
                if matches >> j & 1:
                    atomic_add(histogram, (start - first + j * threads + thread) >> index_shift, 1)

    rank_directly = device(histogram_code.index_at_rank)
    return key_type, whole_row, rows_code.tile_loader(variant), scan_tile, rank_directly


def build(variant: SelectVariant) -> Source:
    key_type, whole_row, load_tile, scan_tile, rank_directly = _steps(variant)
    choose_bin = histogram_code.bin_chooser(int32, variant.threads)
    items, threads = variant.items, variant.threads
    tile, few = items * threads, threads // THREADS_PER_CANDIDATE
    candidate_words = 2 * few

    def kernel(
        x: Pointer, out: Pointer, indices: Pointer, records: Pointer, counters: int, stage: int,
        rank: int, lane_bits: int, rows: int, length: int, step: int, geometry: Integers,
    ) -> None:  # fmt: skip
        keys = cuda.local.array(items, key_type)
        notes = pointer_to(cuda.shared.array(NOTES, int64), 0)
        histogram = pointer_to(cuda.shared.array(BINS, int32), 0)
        candidates = pointer_to(cuda.shared.array(candidate_words, int64), 0)
        gathered = pointer_to(cuda.shared.array(1, int32), 0)
        row_at, out_at, index_at = locate_row(geometry, cuda.blockIdx.x)
        row, state = pointer_to(x, row_at), whole_row(length, rank)
        for j in range(BINS // threads):
            histogram[j * threads + cuda.threadIdx.x] = 0
        if cuda.threadIdx.x == 0:
            gathered[0] = notes[ONES] = notes[ZEROS] = 0
        cuda.syncthreads()
        primitives.wait_for_previous_kernel()

        loaded = -1
        while True:
            start = state[FIRST] & -tile
            while start < min(state[FIRST] + (1 << state[INDEX_BITS]), length):
                if start != loaded:
                    load_tile(keys, row, step, start, length)
                scan_tile(keys, start, length, state, histogram, notes, gathered, candidates)
                loaded, start = start, start + tile
            cuda.syncthreads()
            if state[COUNT] <= few:
                break
            choose_bin(histogram, notes, state[RANK])
            state = histogram_code.narrowed(state, notes)
        index = rank_directly(candidates, min(gathered[0], state[COUNT]), state[RANK])
        if index >= 0:
            out[out_at], indices[index_at] = row[index * step], index

    return rows_code.selector(kernel, variant)


def build_shared(variant: SelectVariant) -> Source:
    key_type, whole_row, load_tile, scan_tile, rank_directly = _steps(variant)
    items, threads, tile = variant.items, variant.threads, variant.items * variant.threads
    choose_bin = histogram_code.bin_chooser(int64, threads)

    @device
    def save(record: Pointer, state: Integers) -> None:
        if cuda.threadIdx.x == 0:
            record[BASE], record[KEY_BITS], record[FIRST] = state[:3]
            record[INDEX_BITS], record[RANK], record[COUNT] = state[3:]

    def kernel(
        x: Pointer, out: Pointer, indices: Pointer, records: Pointer, counters: int, stage: int,
        rank: int, lane_bits: int, rows: int, length: int, step: int, geometry: Integers,
    ) -> None:  # fmt: skip
        keys = cuda.local.array(items, key_type)
        notes = pointer_to(cuda.shared.array(NOTES, int64), 0)
        histogram = pointer_to(cuda.shared.array(BINS, int32), 0)
        is_last = cuda.shared.array(1, int32)
        record = pointer_to(records, cuda.blockIdx.x * schedule.RECORD_WORDS)
        thread, totals = cuda.threadIdx.x, pointer_to(record, schedule.STATE_WORDS)
        candidates = pointer_to(record, schedule.STATE_WORDS + BINS)
        row_at, out_at, index_at = locate_row(geometry, cuda.blockIdx.x)
        row = pointer_to(x, row_at)
        for j in range(BINS // threads):
            histogram[j * threads + thread] = 0
        if thread == 0:
            notes[ONES] = notes[ZEROS] = 0
        cuda.syncthreads()
        primitives.wait_for_previous_kernel()

        if stage == 0:
            if cuda.blockIdx.y == 0:
                for j in range(BINS // threads):
                    totals[j * threads + thread] = 0
                if thread < schedule.STATE_WORDS - GATHERED:
                    record[GATHERED + thread] = 0
                save(record, whole_row(length, rank))
            return
        state = (
            record[BASE], record[KEY_BITS], record[FIRST],
            record[INDEX_BITS], record[RANK], record[COUNT],
        )  # fmt: skip
        if state[COUNT] == 0:  # an earlier launch found the answer
            return
        start = (state[FIRST] & -tile) + cuda.blockIdx.y * tile
        while start < min(state[FIRST] + (1 << state[INDEX_BITS]), length):
            load_tile(keys, row, step, start, length)
            gathered = pointer_to(record, GATHERED)
            scan_tile(keys, start, length, state, histogram, notes, gathered, candidates)
            start += cuda.gridDim.y * tile
        cuda.syncthreads()
        for j in range(BINS // threads):
            if histogram[j * threads + thread]:
                atomic_add(totals, j * threads + thread, histogram[j * threads + thread])
        cuda.syncthreads()
        if thread == 0:
            if notes[ONES] | notes[ZEROS]:
                atomic_or(record, ALL_ONES, notes[ONES])
                atomic_or(record, ALL_ZEROS, notes[ZEROS])
            is_last[0] = primitives.is_last_to_arrive(counters, cuda.blockIdx.x, cuda.gridDim.y)
        cuda.syncthreads()
        if not is_last[0]:
            return

        if state[COUNT] > threads // THREADS_PER_CANDIDATE:
            if thread == 0:
                notes[ONES], notes[ZEROS] = record[ALL_ONES], record[ALL_ZEROS]
                record[ALL_ONES] = record[ALL_ZEROS] = 0
            choose_bin(totals, notes, state[RANK])
            save(record, histogram_code.narrowed(state, notes))
            return
        index = rank_directly(candidates, min(record[GATHERED], state[COUNT]), state[RANK])
        if index >= 0:
            out[out_at], indices[index_at], record[COUNT] = row[index * step], index, 0

    return rows_code.selector(kernel, variant)
