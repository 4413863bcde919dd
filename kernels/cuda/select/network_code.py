"""Selection in short rows: a thread sorts a row's keys in its registers, by a network."""

from minphi.kernels.compile.builder_code import I32, I64, Expr, smaller, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.compile.keys_code import key_range
from minphi.kernels.cuda.instructions_code import barrier, shared_array, wait_for_previous_kernel
from minphi.kernels.cuda.select.kernel_code import Kernel, in_order
from minphi.kernels.cuda.select.schedule import GpuVariant
from minphi.kernels.plan.networks import comparators
from minphi.kernels.select.jobs import QUANTILE


def build(variant: GpuVariant) -> Source:
    f, size, threads = Kernel(variant), variant.held, variant.threads
    number, length = (
        f.block * threads + f.thread.cast("zext", I64),
        f.sizes.length.cast("trunc", I32),
    )
    row, f.is_writer = f.locate(smaller(number, f.sizes.rows - 1)), number < f.sizes.rows
    needs_index, most = variant.job.kind is not QUANTILE, key_range(variant.job.dtype)[1]
    # An odd pitch keeps the threads' rows in different banks.
    tile = shared_array(f, f.key, threads * (size + 1))
    own = tile.at(f.thread * (size + 1))

    def padded(places: list[tuple[Expr, Expr]]) -> list[Expr]:
        """Padding has the greatest key and comes last, so it is never the answer."""
        bits = [f.load(start, smaller(i, length - 1)) for start, i in places]
        return [
            where(i < length, f.key_of(b), most) for b, (_, i) in zip(bits, places, strict=True)
        ]

    wait_for_previous_kernel(f.builder)
    if variant.is_contiguous:  # neighbouring threads load neighbouring elements
        starts = shared_array(f, I64, threads)
        starts[f.thread] = row.x
        barrier(f)
        flat = [f.thread + n * threads for n in range(size)]
        for at, key in zip(
            flat, padded([(starts[n // size], n % size) for n in flat]), strict=True
        ):
            tile[at + at // size] = key
        barrier(f)
        keys = [own[i] for i in range(size)]
    else:
        keys = padded([(row.x, length.like(i)) for i in range(size)])
        for i, key in enumerate(keys if needs_index else ()):
            own[i] = key

    nans = length.like(0)
    for key in keys:
        if (is_nan := f.is_nan(key)) is not None:
            nans = nans + is_nan.cast("zext", I32)
    if f.is_nan(keys[0]) is not None:
        nans = nans - (size - length)
    keys = in_order(keys, comparators(size))

    def lookup(wide: Expr, _: Expr) -> tuple[Expr, Expr | None]:
        rank, choices, bit = wide.cast("trunc", I32), keys, 1
        while len(choices) > 1:  # since an index would put the keys in memory
            pairs = zip(choices[::2], [*choices[1::2], choices[-1]], strict=False)
            choices, bit = [where(rank & bit != 0, odd, even) for even, odd in pairs], 2 * bit
        if not needs_index:
            return choices[0], None
        skip, index = rank, length.like(0)
        for key in keys:
            skip = skip - (key < choices[0]).cast("zext", I32)
        # The index is the number of elements before the occurrence that has `skip` earlier ones.
        for i in range(size):
            skip = skip - (own[i] == choices[0]).cast("zext", I32)
            index = index + (skip >= 0).cast("zext", I32)
        return choices[0], index.cast("zext", I64)

    f.write_results(row, nans.cast("zext", I64), lookup)
    return f.source()
