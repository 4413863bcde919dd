"""Selection in short rows by a sorting network, with SIMD across a tile of rows.

The comparators are a table, so one kernel serves every length, and its work depends on no value.
"""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from minphi.kernels.compile.builder_code import I64, Expr, smaller, where
from minphi.kernels.compile.cpu import Source
from minphi.kernels.cpu.prefetch_code import prefetch_run
from minphi.kernels.cpu.select.schedule import LONGEST_NETWORK, NETWORK_ROWS
from minphi.kernels.cpu.select.task_code import Task
from minphi.kernels.cpu.words import STRIDES
from minphi.kernels.select.job_code import Row
from minphi.kernels.select.jobs import KTH, PLACES, Variant

Line = Callable[[Expr], Expr]  # from a place in a row, to that of one row or of a vector of rows


def build(variant: Variant) -> Source:
    f = Task(variant)
    scans, length, (first, last) = f.scans, f.sizes.length, f.share()
    room = LONGEST_NETWORK * NETWORK_ROWS
    bits, ordered = f.array(scans.stored, room), f.array(scans.key, room)
    # A note for each row: its NaNs, or else the index of its k-th element.
    notes, places = (
        f.array(scans.key, NETWORK_ROWS),
        [f.array(I64, NETWORK_ROWS) for _ in "xoi"],
    )

    def vector(array: Expr, line: Expr, start: Expr) -> Expr:
        kind = ir.VectorType(array.type.pointee, scans.lanes)
        return array.at(line * NETWORK_ROWS + start).cast("bitcast", kind.as_pointer())

    with f.range(first, last, NETWORK_ROWS) as tile:
        count = smaller(last - tile, NETWORK_ROWS)
        _load(f, tile, count, bits, places)
        with f.range(0, count, scans.lanes, f.scalar_hints()) as start:
            nans = f.variable(scans.spread(f.constant(0)))
            with f.range(0, length, hints=f.scalar_hints()) as i:
                keys = scans.key_of(vector(bits, i, start).load(align=1))
                vector(ordered, i, start)[0] = keys
                if (is_nan := f.is_nan(keys)) is not None:
                    nans.set(nans - is_nan.cast("sext", nans.type))
            vector(notes, f.constant(0), start)[0] = nans.get()
        with f.range(0, 2 * f.layout.comparators, 2, f.scalar_hints()) as pair:
            lines = f.comparators[pair], f.comparators[pair + 1]
            for lane in range(0, NETWORK_ROWS, scans.lanes):
                low, high = (vector(ordered, line, f.constant(lane)) for line in lines)
                a, b = low[0], high[0]
                low[0], high[0] = where(a < b, a, b), where(a < b, b, a)
        if variant.kind is KTH:  # every row has the same rank, so SIMD can search them too
            with f.range(0, count, scans.lanes, f.scalar_hints()) as start:
                given, in_order = (partial(vector, array, start=start) for array in (bits, ordered))
                index = _index(f, given, in_order, f.sizes.rank, scans.spread)
                vector(notes, f.constant(0), start)[0] = index
        with f.range(0, count, hints=f.scalar_hints()) as r:
            row, note = Row(*[place[r] for place in places]), notes[r].cast("sext", I64)
            f.write_results(row, note, partial(_lookup, f, bits.at(r), ordered.at(r), note))
    return f.source()


def _load(f: Task, first: Expr, count: Expr, bits: Expr, places: list[Expr]) -> None:
    """Element i of the tile's row r goes to bits[i * NETWORK_ROWS + r]."""
    filled, gap, step = f.scans.counter(), f.dims[STRIDES], f.sizes.step * f.itemsize
    # Lanes without a row are sorted too, and must hold something.
    with f.when(count < NETWORK_ROWS), f.range(0, f.sizes.length * NETWORK_ROWS) as i:
        bits[i] = 0
    with f.repeat(lambda: filled < count):
        start, left = f.locate(first + filled)
        run, at = smaller(left, count - filled), filled.get()
        with f.range(0, run) as r:
            for place, address in zip(places, f.moved(start, r), strict=True):
                place[at + r] = address
        for is_dense in f.branches(gap == f.itemsize):
            with f.range(0, f.sizes.length, hints=f.scalar_hints()) as i:
                line, target = start.x + i * step, bits.at(i * NETWORK_ROWS + at)
                if is_dense:
                    prefetch_run(f, line + 2 * NETWORK_ROWS * f.itemsize, NETWORK_ROWS * f.itemsize)
                with f.range(0, run, hints=() if is_dense else f.scalar_hints(4)) as r:
                    target[r] = f.elements(line)[r] if is_dense else f.elements(line + r * gap)[0]
        filled += run


def _lookup(
    f: Task, bits: Expr, ordered: Expr, note: Expr, rank: Expr, _: Expr
) -> tuple[Expr, Expr | None]:
    key = ordered[rank * NETWORK_ROWS]
    if f.variant.kind is not PLACES:
        return key, note if f.variant.kind is KTH else None
    lines = lambda i: bits.at(i * NETWORK_ROWS), lambda i: ordered.at(i * NETWORK_ROWS)
    return key, _index(f, *lines, rank, lambda number: number)


def _index(f: Task, bits: Line, ordered: Line, rank: Expr, spread: Line) -> Expr:
    """Of the element at `rank`: how many come before the occurrence of its key that is there."""
    key, (skip, index) = ordered(rank)[0], (f.variable(spread(f.constant(0))) for _ in range(2))
    with f.range(0, rank, hints=f.scalar_hints()) as i:
        skip += (ordered(i)[0] == key).cast("zext", skip.type)
    with f.range(0, f.sizes.length, hints=f.scalar_hints()) as i:
        skip += (f.scans.key_of(bits(i).load(align=1)) == key).cast("sext", skip.type)
        index += (skip >= 0).cast("zext", skip.type)
    return index.get()
