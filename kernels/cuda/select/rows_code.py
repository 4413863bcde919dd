"""What the GPU kernels that work along rows share, and the scatter of kthvalue_grad."""

from typing import Any

import numpy as np

from minphi.core.dtypes import DType
from minphi.kernels.compile.cuda_toolchain import Source, cuda, device, from_dtype, intrinsic, types
from minphi.kernels.compile.keys_code import key_dtype, order_key
from minphi.kernels.compile.scalar_code import Value, make_tuple
from minphi.kernels.cuda.kthvalue import SCATTER_THREADS
from minphi.kernels.cuda.primitives_code import (
    flat_offset,
    pointer_to,
    unpack_dims,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.select.schedule import Variant

GROUP = 4  # items that a short tile skips together
_TENSORS = 3
_WORDS = types.CPointer(types.int64)


@intrinsic
def locate_row(_: Any, geometry: Any, row: Any) -> Any:
    """The row's offset in each of the three tensors."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
        dims = unpack_dims(builder, args[0], _TENSORS)
        return make_tuple(
            builder, [flat_offset(builder, dims, args[1], n) for n in range(_TENSORS)]
        )

    return types.UniTuple(types.int64, _TENSORS)(geometry, types.int64), emit


def key_function(dtype: DType) -> tuple[Any, Any, int, int]:
    """`key_of`, the type that holds a key in a register, and the least and greatest key."""
    key_type, limits = (
        types.int64 if dtype.itemsize == 8 else types.int32,
        np.iinfo(key_dtype(dtype)),
    )

    @intrinsic
    def key_of(_: Any, bits: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            return order_key(builder, args[0], dtype)

        return key_type(key_type), emit

    return key_of, key_type, int(limits.min), int(limits.max)


def tile_loader(variant: Variant) -> Any:
    key_of, _, _, most = key_function(variant.dtype)
    items, threads, contiguous = variant.items, variant.threads, variant.contiguous
    tile, int32 = items * threads, types.int32

    @device
    def load_tile(keys: Any, row: Any, step: int, start: int, length: int) -> None:
        """Item j of a thread is element start + j * threads + thread, or else padding."""
        size, stride = int32(min(length - start, tile)), 1 if contiguous else step
        own, left = (
            pointer_to(row, (start + cuda.threadIdx.x) * stride),
            int32(size - cuda.threadIdx.x),
        )
        for j in range(items):
            keys[j] = own[j * threads * stride] if j * threads < left else most
        for group in range(items // GROUP):
            if group * GROUP * threads < size:
                for j in range(GROUP):
                    keys[group * GROUP + j] = key_of(keys[group * GROUP + j])

    return load_tile


def selection_arguments(variant: Variant) -> tuple[Any, ...]:
    """x, out, indices, records, counters, stage, rank, lane_bits, rows, length, step, geometry."""
    values = types.CPointer(from_dtype(key_dtype(variant.dtype)))
    return values, values, _WORDS, _WORDS, *[types.int64] * 7, _geometry(variant.rank)


def build_scatter(variant: tuple[int, int]) -> Source:
    itemsize, rank = variant
    values = types.CPointer(from_dtype(np.dtype(f"i{itemsize}")))

    def kernel(
        x_grad: Any, indices: Any, out_grad: Any, rows: int, length: int, step: int, geometry: Any
    ) -> None:
        row = cuda.blockIdx.x * SCATTER_THREADS + cuda.threadIdx.x
        start, index_at, value_at = locate_row(geometry, row)
        wait_for_previous_kernel()
        if row < rows:
            index, value = indices[index_at], out_grad[value_at]
            if 0 <= index < length:
                x_grad[start + index * step] = value

    arguments = values, _WORDS, values, *[types.int64] * 3, _geometry(rank)
    return Source(kernel, arguments, SCATTER_THREADS)


def _geometry(rank: int) -> Any:
    return types.UniTuple(types.int64, rank * (3 + _TENSORS))
