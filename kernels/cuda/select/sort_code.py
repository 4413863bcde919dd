"""Sorts a row's top entries: a tile in shared memory, and more than that by merging tiles."""

from minphi.kernels.compile.builder_code import I32, I64, Expr, smaller, where
from minphi.kernels.compile.cuda_toolchain import WrittenSource
from minphi.kernels.cuda.instructions_code import barrier, shared_array, wait_for_previous_kernel
from minphi.kernels.cuda.select.radix_code import Radix
from minphi.kernels.cuda.select.schedule import GpuVariant


def sort_tile(f: Radix, entries: Expr, count: Expr) -> None:
    """A bitonic network whose comparators all point one way, so it needs no padding."""
    half = f.variable(count.like(1))
    with f.repeat(lambda: half < count, f.rolled()):
        gap = f.variable(half.get())
        with f.repeat(lambda: gap > 0, f.rolled()):
            barrier(f)
            pair = f.variable(f.thread)

            def lower() -> Expr:
                return pair + (pair & -gap)

            with f.repeat(lambda: lower() < count, f.rolled()):
                i = lower()
                j = i ^ where(gap == half, 2 * gap - 1, gap)
                with f.when(j < count):
                    a, b = entries[i], entries[j]
                    entries[i], entries[j] = where(a < b, a, b), where(a < b, b, a)
                pair += f.gpu.threads
            gap.set(gap >> 1)
        half += half.get()
    barrier(f)


def build(variant: GpuVariant) -> WrittenSource:
    """Stage 0 sorts each tile, and each later one merges pairs of runs. The last writes results."""
    f, size = Radix(variant), variant.sorted_tile
    count, thread = f.sizes.rank + 1, f.thread.cast("zext", I64)
    tiles = (count + (size - 1)) // size
    row, first = f.block // tiles, f.block % tiles * size
    arrays, own = f.record(row, f.layout.top, f.entry), smaller(count - first, size)
    wait_for_previous_kernel(f.builder)
    with f.when(f.stage == 0):
        tile = shared_array(f, f.entry, size)
        with f.range(thread, own, variant.threads) as i:
            tile[i] = arrays[first + i]
        sort_tile(f, tile, own.cast("trunc", I32))
        with f.range(thread, own, variant.threads) as i:
            arrays[first + i] = tile[i]
        f.leave()

    width = size << f.stage - 1
    source, target = arrays.at((f.stage - 1 & 1) * count), arrays.at((f.stage & 1) * count)
    with f.range(first + thread, first + own, variant.threads, f.rolled()) as i:
        # An entry moves up by the number of lesser ones in the other run.
        entry, other = source[i], smaller(i & -width ^ width, count)
        low, high = f.variable(other), f.variable(smaller(other + width, count))
        with f.repeat(lambda: low < high, f.rolled()):
            middle = low + high >> 1
            is_less = source[middle] < entry
            low.set(where(is_less, middle + 1, low))
            high.set(where(is_less, high, middle))
        place = (i & -2 * width) + (i & width - 1) + (low - other)
        for is_last in f.branches(2 * width >= count):
            if is_last:
                f.write_element(f.locate(row), place, f.split(entry)[1])
            else:
                target[place] = entry
    return f.source()
