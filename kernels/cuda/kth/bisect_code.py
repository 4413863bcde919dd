"""kthvalue for short rows: a few lanes hold the row, and find the answer one bit at a time.

The work does not depend on the data or on k.
"""

from numba import cuda

from minphi.kernels.compile.aliases import Integers, Pointer
from minphi.kernels.compile.cuda_toolchain import Source, pointer_to, types
from minphi.kernels.cuda.instructions_code import ALL_LANES
from minphi.kernels.cuda.kth.rows_code import key_function, locate_row, selector
from minphi.kernels.cuda.kth.schedule import BISECT_THREADS, SelectVariant
from minphi.kernels.cuda.primitives_code import wait_for_previous_kernel

int32, uint32 = types.int32, types.uint32


def build(variant: SelectVariant) -> Source:
    key_of, key_type, least, most = key_function(variant.dtype)
    items, key_bits, contiguous = variant.items, 8 * variant.dtype.itemsize, variant.contiguous

    def kernel(
        x: Pointer, out: Pointer, indices: Pointer, records: Pointer, counters: int, stage: int,
        rank: int, lane_bits: int, rows: int, length: int, step: int, geometry: Integers,
    ) -> None:  # fmt: skip
        thread, lanes = cuda.blockIdx.x * BISECT_THREADS + cuda.threadIdx.x, int32(1 << lane_bits)
        row, lane = thread >> lane_bits, int32(thread & (lanes - 1))
        # Lanes past the last row repeat it, because the whole warp takes part in each shuffle.
        start, out_at, index_at = locate_row(geometry, min(row, rows - 1))
        keys, stride = cuda.local.array(items, key_type), 1 if contiguous else step
        own = pointer_to(x, start + lane * stride)
        wait_for_previous_kernel()
        # Padding has the greatest key and comes last, so it is never the answer.
        for j in range(items):
            keys[j] = own[0] if int32(j * lanes + lane) < int32(length) else most
            own = pointer_to(own, lanes * stride)
        for j in range(items):
            keys[j] = key_of(keys[j])

        answer, below = key_type(least), int32(0)
        for done in range(key_bits):
            trial, less = key_type(answer + (1 << (key_bits - 1 - done))), int32(0)
            for j in range(items):
                if keys[j] < trial:
                    less = int32(less + 1)
            for level in range(5):
                if lanes > 1 << level:
                    less = int32(less + cuda.shfl_xor_sync(ALL_LANES, less, 1 << level))
            if less <= int32(rank):
                answer, below = trial, less

        skip, found = int32(rank - below), int32(-1)
        group = uint32(((1 << lanes) - 1) << (cuda.laneid - lane))
        earlier = uint32((1 << cuda.laneid) - 1)
        for j in range(items):
            matches = uint32(cuda.ballot_sync(ALL_LANES, keys[j] == answer) & group)
            if keys[j] == answer and int32(cuda.popc(uint32(matches & earlier))) == skip:
                found = int32(j * lanes + lane)
            skip = int32(skip - cuda.popc(matches))
        if found >= 0 and row < rows:
            out[out_at], indices[index_at] = x[start + found * step], found

    return selector(kernel, variant)
