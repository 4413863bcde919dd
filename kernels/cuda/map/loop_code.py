"""The GPU engine's kernels: without a sum, for short rows, and for other sums. See `tiling`.

Numba widens all integer arithmetic to 64 bits; `narrow` brings an index back to its own width.
"""

from collections.abc import Callable

from numba import cuda

from minphi.kernels.compile.aliases import Integers, NumbaType, Pointer
from minphi.kernels.compile.cuda_toolchain import Source, device, from_dtype, pointer_to, types
from minphi.kernels.compile.scalar_code import arithmetic_dtype
from minphi.kernels.cuda import primitives_code as primitives
from minphi.kernels.cuda.map.pack_code import pack_functions
from minphi.kernels.cuda.map.tiling import THREADS, GpuVariant
from minphi.kernels.cuda.primitives_code import add_compensated, settle


def build(variant: GpuVariant) -> Source:
    count, index = len(variant.body.operands), types.Integer.from_bitwidth(variant.index_bits)
    operands = types.UniTuple(types.int64, count)
    geometry = types.UniTuple(index, sum(variant.ranks) * (3 + count))
    constants = (index, index, index, geometry)
    if not variant.body.sums:
        return Source(_map_kernel(variant, index), (operands, *constants), THREADS)
    if variant.short_rows:
        return Source(_short_rows_kernel(variant, index), (operands, *constants), THREADS)
    scratch = types.CPointer(from_dtype(variant.body.dtype)), types.int64
    return Source(_sum_kernel(variant, index), (operands, *scratch, *constants), THREADS)


def _map_kernel(variant: GpuVariant, narrow: NumbaType) -> Callable[..., None]:
    sweep, sweep_one, _ = pack_functions(variant)
    width, unroll = variant.width, variant.unroll

    def kernel(
        operands: Integers, kept: int, swept: int, lane_bits: int, geometry: Integers
    ) -> None:
        thread, whole = cuda.threadIdx.x, narrow(swept & -width)
        start = narrow((cuda.blockIdx.x * (THREADS * unroll) + thread) * width)
        primitives.wait_for_previous_kernel()
        if start < whole:
            sweep(operands, geometry, 0, start, THREADS * width, whole)
        if width > 1 and cuda.blockIdx.x == 0 and narrow(whole + thread) < swept:
            sweep_one(operands, geometry, 0, whole + thread, 1, swept)

    return kernel


def _short_rows_kernel(variant: GpuVariant, narrow: NumbaType) -> Callable[..., None]:
    sweep, sweep_one, store_sums = pack_functions(variant)
    width, unroll, dtype = variant.width, variant.unroll, arithmetic_dtype(variant.body.dtype)
    value_type, zero = from_dtype(dtype), dtype.type(0)
    shared_size = THREADS * unroll * width * 33 // 32

    @device
    def padded(position: int) -> int:
        """A gap after every 32 terms keeps neighbouring threads in different banks."""
        return types.int32(position + (position >> 5))

    def kernel(operands: Integers, kept: int, length: int, rows: int, geometry: Integers) -> None:
        terms = pointer_to(cuda.shared.array(shared_size, value_type), 0)
        total = cuda.local.array(1, value_type)
        thread, first = cuda.threadIdx.x & (THREADS - 1), narrow(cuda.blockIdx.x * rows)
        present = types.int32(min(rows, narrow(kept - first)))
        base, size = narrow(first * length), types.int32(present * length)
        whole = types.int32(size & -width)
        primitives.wait_for_previous_kernel()
        if thread * width < whole:
            start = base + thread * width
            found = sweep(operands, geometry, 0, start, THREADS * width, base + whole)
            for pack in range(unroll):
                position = (pack * THREADS + thread) * width
                if position < whole:
                    for i in range(width):
                        terms[padded(position) + i] = found[pack * width + i]
        if width > 1 and whole + thread < size:
            index = base + whole + thread
            terms[padded(whole + thread)] = sweep_one(operands, geometry, 0, index, 1, index + 1)[0]
        cuda.syncthreads()

        row = types.int32(thread)
        while row < present:
            position = types.int32(row * length)
            stop, running, error = types.int32(position + length), zero, zero
            while position < stop:
                running, error = add_compensated(running, error, terms[padded(position)])
                position = types.int32(position + 1)
            total[0] = settle(running, error)
            store_sums(operands, geometry, first + row, pointer_to(total, 0))
            row = types.int32(row + THREADS)

    return kernel


def _sum_kernel(variant: GpuVariant, narrow: NumbaType) -> Callable[..., None]:
    sweep, sweep_one, store_sums = pack_functions(variant)
    by_columns, unroll = variant.by_columns, variant.unroll
    dtype = arithmetic_dtype(variant.body.dtype)
    value_type, zero = from_dtype(dtype), dtype.type(0)
    # A pack is several sums side by side, or several terms of one sum.
    sums, span = (variant.width, 1) if by_columns else (1, variant.width)
    shared_size = sums * THREADS

    @device
    def add_across_lanes(
        totals: Pointer, errors: Pointer, shared: Pointer, lane_bits: int, lane: int
    ) -> None:
        """Leaves each output's total with its lane 0. Its lanes are `gap` threads apart."""
        thread = cuda.threadIdx.x & (THREADS - 1)
        gap, end = (THREADS >> lane_bits, THREADS) if by_columns else (1, 1 << lane_bits)
        for i in range(sums):
            totals[i] = settle(totals[i], errors[i])
        if lane_bits == 0:
            return
        for level in range(5):
            if gap <= 1 << level < end:
                for i in range(sums):
                    totals[i] += cuda.shfl_xor_sync(primitives.ALL_LANES, totals[i], 1 << level)
        if end > 32:
            for i in range(sums):
                shared[i * THREADS + thread] = totals[i]
            cuda.syncthreads()
            if lane == 0:
                for warp in range(1, THREADS // 32):
                    if (32 * warp < end) & ((32 * warp) & (gap - 1) == 0):
                        for i in range(sums):
                            totals[i] += shared[i * THREADS + thread + 32 * warp]

    def kernel(
        operands: Integers, partials: Pointer, counters: int,
        kept: int, swept: int, lane_bits: int, geometry: Integers,
    ) -> None:  # fmt: skip
        totals, errors = cuda.local.array(sums, value_type), cuda.local.array(sums, value_type)
        shared = cuda.shared.array(shared_size, value_type)
        is_last = cuda.shared.array(1, types.int32)
        # The masks change no value; they show the compiler that 32 bits are enough.
        thread, bits = cuda.threadIdx.x & (THREADS - 1), lane_bits & 15
        split, splits = cuda.blockIdx.y, cuda.gridDim.y
        lanes, kept_lanes = 1 << bits, THREADS >> bits
        if by_columns:
            lane, kept_lane = narrow((thread << bits) // THREADS), thread & (kept_lanes - 1)
        else:
            lane, kept_lane = narrow(thread & (lanes - 1)), thread >> bits
        index = narrow((cuda.blockIdx.x * kept_lanes + kept_lane) * sums)
        for i in range(sums):
            totals[i] = errors[i] = zero
        primitives.wait_for_previous_kernel()

        if index < kept:
            whole, position = narrow(swept & -span), narrow((split * lanes * unroll + lane) * span)
            while position < whole:
                terms = sweep(operands, geometry, index, position, lanes * span, whole)
                for i in range(sums):
                    totals[i], errors[i] = add_compensated(totals[i], errors[i], terms[i])
                position = narrow(position + splits * lanes * unroll * span)
            position = narrow(whole + lane)
            while span > 1 and position < swept and split == 0:
                totals[0] += sweep_one(operands, geometry, index, position, 1, swept)[0]
                position = narrow(position + lanes)
        add_across_lanes(totals, errors, shared, bits, lane)

        if splits > 1:
            # The last block to finish adds everyone's partial sums, always in the same order.
            if lane == 0 and index < kept:
                for i in range(sums):
                    partials[narrow(index * splits + split * sums) + i] = totals[i]
            cuda.syncthreads()
            if thread == 0:
                is_last[0] = primitives.is_last_to_arrive(counters, cuda.blockIdx.x, splits)
            cuda.syncthreads()
            if not is_last[0]:
                return
            for i in range(sums):
                totals[i] = errors[i] = zero
            other = lane
            while index < kept and other < splits:
                for i in range(sums):
                    term = partials[narrow(index * splits + other * sums) + i]
                    totals[i], errors[i] = add_compensated(totals[i], errors[i], term)
                other = narrow(other + lanes)
            add_across_lanes(totals, errors, shared, bits, lane)
        if lane == 0 and index < kept:
            store_sums(operands, geometry, index, pointer_to(totals, 0))

    return kernel
