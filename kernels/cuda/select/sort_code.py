"""Sorts a row's top entries: a tile in shared memory, and more than that by merging tiles."""

from minphi.kernels.compile.builder_code import I32, I64, Expr, larger, smaller, where
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.cuda.instructions_code import (
    barrier,
    exchange,
    shared_array,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.map.variants import WARP
from minphi.kernels.cuda.select.kernel_code import greatest, in_order
from minphi.kernels.cuda.select.radix_code import Radix
from minphi.kernels.cuda.select.schedule import GpuVariant


def sort_tile(f: Radix, entries: Expr, room: int, count: Expr) -> Expr:
    """Warps sort chunks, which are then merged to and fro. It gives where the result is.

    `entries` must have twice the `room`.
    """
    barrier(f)
    _sort_chunks(f, entries, count)
    barrier(f)
    length, offset = f.variable(count.like(WARP * f.gpu.lane_entries)), f.variable(count.like(0))
    run = f.gpu.merged_run
    with f.repeat(lambda: length < count, f.rolled()):
        source, target = entries.at(offset.get()), entries.at(room - offset)
        with f.range(f.thread * run, count, f.gpu.threads * run, f.rolled()) as first:
            for i, entry in enumerate(_merged_run(f, source, length.get(), count, first)):
                target.at(first)[i] = entry
        barrier(f)
        offset.set(room - offset)
        length += length.get()
    return entries.at(offset.get())


def _merged_run(f: Radix, source: Expr, length: Expr, count: Expr, first: Expr) -> list[Expr]:
    """What belongs from `first` on, of the two sorted stretches around it (merge path)."""
    start = first & -2 * length
    middle, end = (smaller(start + n * length, count) for n in (1, 2))
    # The first stretch gives the entries before `low`, and the second as many as are then missing.
    both = first + middle
    low, high = f.variable(larger(start, both - end)), f.variable(smaller(first, middle))
    with f.repeat(lambda: low < high, f.rolled()):
        probe = low + high >> 1
        is_less = source[probe] < source[both - probe - 1]
        low.set(where(is_less, probe + 1, low))
        high.set(where(is_less, high, probe))

    def head(place: Expr, stop: Expr) -> Expr:
        return where(place < stop, source[smaller(place, end - 1)], greatest(source.type.pointee))

    i, j = low.get(), both - low
    a, b, run = head(i, middle), head(j, end), []
    for _ in range(f.gpu.merged_run):
        run.append(where(is_first := a < b, a, b))
        i, j = where(is_first, i + 1, i), where(is_first, j, j + 1)
        later = head(where(is_first, i, j), where(is_first, middle, end))
        a, b = where(is_first, later, a), where(is_first, b, later)
    return run


def _sort_chunks(f: Radix, entries: Expr, count: Expr) -> None:
    """A bitonic network whose comparators all point one way, so padding stays at the end."""
    size, kind = f.gpu.lane_entries, entries.type.pointee
    halves = [1 << level for level in range((WARP * size).bit_length() - 1)]
    with f.range((f.thread - f.lane) * size, count, f.gpu.threads * size, f.rolled()) as first:
        places = [first + size * f.lane + i for i in range(size)]
        held = [f.variable(f.constant(greatest(kind), kind)) for _ in places]
        for place, own in zip(places, held, strict=True):
            with f.when(place < count):
                own.set(entries[place])
        for level, half in enumerate(halves):
            with f.when(count > half):
                values = [own.get() for own in held]
                for mask in 2 * half - 1, *halves[:level][::-1]:
                    values = _exchanged(f, values, mask)
                for own, value in zip(held, values, strict=True):
                    own.set(value)
        for place, own in zip(places, held, strict=True):
            with f.when(place < count):
                entries[place] = own.get()


def _exchanged(f: Radix, own: list[Expr], mask: int) -> list[Expr]:
    """After a step that pairs the places which differ in `mask`. A lane's places are neighbours."""
    lane_mask, own_mask = divmod(mask, len(own))
    if not lane_mask:
        return in_order(own, [(i, i ^ mask) for i in range(len(own)) if i < i ^ mask])
    is_upper = f.lane & 1 << lane_mask.bit_length() - 1 != 0
    pairs = [(one, exchange(f, own[i ^ own_mask], lane_mask)) for i, one in enumerate(own)]
    if own[0].type == I32:  # which has an instruction for either extreme
        return [where(is_upper, larger(a, b), smaller(a, b)) for a, b in pairs]
    return [where((a < b) ^ is_upper, a, b) for a, b in pairs]


def build(variant: GpuVariant) -> Source:
    """Stage 0 sorts each tile, and each later one merges pairs of runs. The last writes results."""
    f, size = Radix(variant), variant.sorted_tile
    count, thread = f.sizes.rank + 1, f.thread.cast("zext", I64)
    tiles = (count + (size - 1)) // size
    row, first = f.block // tiles, f.block % tiles * size
    arrays, own = f.record(row, f.layout.top, f.entry), smaller(count - first, size)
    wait_for_previous_kernel(f.builder)
    with f.when(f.stage == 0):
        tile = shared_array(f, f.entry, 2 * size)
        with f.range(thread, own, variant.threads) as i:
            tile[i] = arrays[first + i]
        tile = sort_tile(f, tile, size, own.cast("trunc", I32))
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
                f.write_element(f.locate(row), place, f.index_of(entry))
            else:
                target[place] = entry
    return f.source()
