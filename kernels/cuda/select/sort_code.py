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
from minphi.kernels.cuda.select.radix_code import Radix
from minphi.kernels.cuda.select.scan_code import in_order
from minphi.kernels.cuda.select.schedule import GpuVariant


def sort_tile(f: Radix, entries: Expr, count: Expr) -> None:
    """A bitonic network whose comparators all point one way, so padding stays at the end."""
    chunk = WARP * f.gpu.lane_entries  # which a warp sorts by itself
    halves = [1 << level for level in range(chunk.bit_length() - 1)]
    stages = {half: [2 * half - 1, *halves[: half.bit_length() - 1][::-1]] for half in halves}
    _within_chunks(f, entries, count, stages)
    half = f.variable(count.like(chunk))
    with f.repeat(lambda: half < count, f.rolled()):
        gap = f.variable(half.get())
        with f.repeat(lambda: gap >= chunk, f.rolled()):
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
        _within_chunks(f, entries, count, {0: halves[::-1]})
        half += half.get()
    barrier(f)


def _within_chunks(f: Radix, entries: Expr, count: Expr, stages: dict[int, list[int]]) -> None:
    """A stage runs if `count` exceeds its key. A step pairs places that differ in its mask."""
    kind, own_count = entries.type.pointee, f.gpu.lane_entries
    barrier(f)
    first_chunk, step = (f.thread - f.lane) * own_count, f.gpu.threads * own_count
    with f.range(first_chunk, count, step, f.rolled()) as first:
        places = [first + own_count * f.lane + i for i in range(own_count)]
        held = [f.variable(f.constant((1 << kind.width - 1) - 1, kind)) for _ in places]
        for place, own in zip(places, held, strict=True):
            with f.when(place < count):
                own.set(entries[place])
        for least, masks in stages.items():
            with f.when(count > least):
                values = [own.get() for own in held]
                for mask in masks:
                    values = _exchanged(f, values, mask)
                for own, value in zip(held, values, strict=True):
                    own.set(value)
        for place, own in zip(places, held, strict=True):
            with f.when(place < count):
                entries[place] = own.get()


def _exchanged(f: Radix, own: list[Expr], mask: int) -> list[Expr]:
    """After one step. A lane's entries are neighbours."""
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
                f.write_element(f.locate(row), place, f.index_of(entry))
            else:
                target[place] = entry
    return f.source()
