"""What kthvalue's own GPU kernels share."""

from numba import cuda

from minphi.core.dtypes import DType
from minphi.kernels.compile import cuda_toolchain
from minphi.kernels.compile.aliases import Builder, Jitted, NumbaType, Pointer, Value
from minphi.kernels.compile.builder_code import Expr
from minphi.kernels.compile.cuda_toolchain import Source, device, pointer_to, primitive, types
from minphi.kernels.compile.keys_code import key_range, order_key
from minphi.kernels.cuda.instructions_code import offset_of, positions
from minphi.kernels.cuda.kth.schedule import SelectVariant

GROUP = 4  # items that a short tile skips together
_TENSORS = 3
_WORDS, _OFFSETS = types.CPointer(types.int64), types.UniTuple(types.int64, _TENSORS)


@primitive(lambda geometry, _: _OFFSETS(geometry, types.int64))
def locate_row(b: Builder, geometry: Value, row: Value) -> Value:
    """The row's offset in each of the three tensors."""
    words = [Expr(b, word) for word in cuda_toolchain.cgutils.unpack_tuple(b, geometry)]
    dims = [words[start : start + 3 + _TENSORS] for start in range(0, len(words), 3 + _TENSORS)]
    at, zero = positions(dims, Expr(b, row)), Expr(b, row.type(0))
    offsets = [offset_of(dims, at, n, zero).value for n in range(_TENSORS)]
    return cuda_toolchain.cgutils.pack_array(b, offsets)


def key_function(dtype: DType) -> tuple[Jitted, NumbaType, int, int]:
    """`key_of`, the type that holds a key in a register, and the least and greatest key."""
    key_type = types.int64 if dtype.itemsize == 8 else types.int32

    @primitive(key_type(key_type))
    def key_of(builder: Builder, bits: Value) -> Value:
        return order_key(builder, bits, dtype)

    return key_of, key_type, *key_range(dtype)


def tile_loader(variant: SelectVariant) -> Jitted:
    key_of, _, _, most = key_function(variant.dtype)
    items, threads, contiguous = variant.items, variant.threads, variant.contiguous
    tile, int32 = items * threads, types.int32

    @device
    def load_tile(keys: Pointer, row: Pointer, step: int, start: int, length: int) -> None:
        """Item j of a thread is element start + j * threads + thread, or else padding."""
        size, stride = int32(min(length - start, tile)), 1 if contiguous else step
        own = pointer_to(row, (start + cuda.threadIdx.x) * stride)
        left = int32(size - cuda.threadIdx.x)
        for j in range(items):
            keys[j] = own[j * threads * stride] if j * threads < left else most
        for group in range(items // GROUP):
            if group * GROUP * threads < size:
                for j in range(GROUP):
                    keys[group * GROUP + j] = key_of(keys[group * GROUP + j])

    return load_tile


def selector(kernel: Jitted, variant: SelectVariant) -> Source:
    """A selection kernel with its arguments' types, which are the same for every method."""
    values = types.CPointer(types.Integer.from_bitwidth(8 * variant.dtype.itemsize))
    arguments = values, values, _WORDS, _WORDS, *[types.int64] * 7, _geometry(variant.rank)
    return Source(kernel, arguments, variant.threads)


def _geometry(rank: int) -> NumbaType:
    return types.UniTuple(types.int64, rank * (3 + _TENSORS))
