"""kthvalue at either end of a row: a block reduces it to its least (key, index) pair.

For the maximum, every bit of both is flipped, which reverses their order.
"""

from numba import cuda

from minphi.kernels.compile.aliases import Integers, Pointer
from minphi.kernels.compile.cuda_toolchain import Source, device, pointer_to, types
from minphi.kernels.cuda.instructions_code import ALL_LANES
from minphi.kernels.cuda.kth.rows_code import key_function, locate_row, selector, tile_loader
from minphi.kernels.cuda.kth.schedule import SelectVariant
from minphi.kernels.cuda.primitives_code import wait_for_previous_kernel

int32 = types.int32
_NO_INDEX = (1 << 31) - 1


@device
def _lesser(key: int, index: int, other_key: int, other_index: int) -> tuple[int, int]:
    precedes = (other_key < key) | ((other_key == key) & (other_index < index))
    return other_key if precedes else key, other_index if precedes else index


@device
def _least_in_warp(key: int, index: int, levels: int) -> tuple[int, int]:
    for level in range(levels):
        other_key = cuda.shfl_xor_sync(ALL_LANES, key, 1 << level)
        other_index = cuda.shfl_xor_sync(ALL_LANES, index, 1 << level)
        key, index = _lesser(key, index, other_key, other_index)
    return key, index


def build(variant: SelectVariant) -> Source:
    _, key_type, _, most = key_function(variant.dtype)
    load_tile, items, threads = tile_loader(variant), variant.items, variant.threads
    warps = threads // 32
    warp_bits = warps.bit_length() - 1

    def kernel(
        x: Pointer, out: Pointer, indices: Pointer, records: Pointer, counters: int, stage: int,
        rank: int, lane_bits: int, rows: int, length: int, step: int, geometry: Integers,
    ) -> None:  # fmt: skip
        keys, thread = cuda.local.array(items, key_type), cuda.threadIdx.x & (threads - 1)
        warp_keys = cuda.shared.array(warps, key_type)
        warp_indices = cuda.shared.array(warps, int32)
        row_at, out_at, index_at = locate_row(geometry, cuda.blockIdx.x)
        row, flip = pointer_to(x, row_at), -1 if rank else 0
        key, index, start = key_type(most), int32(_NO_INDEX), 0
        wait_for_previous_kernel()
        while start < length:
            load_tile(keys, row, step, start, length)
            for j in range(items):
                place = int32(start + j * threads + thread)
                if place < int32(length):
                    key, index = _lesser(key, index, key_type(keys[j] ^ flip), int32(place ^ flip))
            start += items * threads

        key, index = _least_in_warp(key, index, 5)
        if thread & 31 == 0:
            warp_keys[thread >> 5], warp_indices[thread >> 5] = key, index
        cuda.syncthreads()
        if thread < 32:
            warp = thread & (warps - 1)
            found = _least_in_warp(warp_keys[warp], warp_indices[warp], warp_bits)[1] ^ flip
            if thread == 0:
                out[out_at], indices[index_at] = row[found * step], found

    return selector(kernel, variant)
