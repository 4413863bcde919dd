"""The CPU kernels in which a task takes whole rows, one by one: quickselect, and the gradients."""

from minphi.core.dtypes import FLOATS
from minphi.kernels.compile.builder_code import I64, Expr, smaller, where
from minphi.kernels.compile.cpu import Source
from minphi.kernels.compile.keys_code import key_range
from minphi.kernels.cpu.select.quickselect_code import KEY, SKIP, Search, solve
from minphi.kernels.cpu.select.task_code import Task
from minphi.kernels.select.job_code import Row
from minphi.kernels.select.jobs import KTH, TOP, Route, Variant


def build(variant: Variant) -> Source:
    f = Task(variant)
    (first, last), layout = f.share(), f.layout
    scratch, number = f.scratch + f.number * layout.scratch_bytes, f.variable(first)
    copies = f.elements(scratch + layout.gathered)
    with f.repeat(lambda: number < last):
        start, left = f.locate(number.get())
        together = smaller(where(layout.tile > 0, smaller(layout.tile, left), left), last - number)
        with f.when(layout.tile > 0):
            f.gather(start.x, f.sizes.length, together, copies)
        with f.range(0, together, hints=f.scalar_hints()) as i:
            row = f.moved(start, i)
            copy = copies.at(i * layout.region).address()
            _select(f, row, where(layout.tile > 0, copy, row.x), scratch)
        number += together
    return f.source()


def _select(f: Task, row: Row, address: Expr, scratch: Expr) -> None:
    scans, length, source, nans = f.scans, f.sizes.length, f.elements(address), f.constant(0)
    if f.variant.has_quantiles and f.variant.dtype in FLOATS:
        nans = scans.tally(source, length, f.constant(key_range(f.variant.dtype)[1]))[1]
    slots = (scratch + f.layout.slots).pointer_to(I64)
    end, free = f.list_ranks(slots, nans), scratch + f.layout.keys
    search = Search(address, free, length, f.constant(0), slots.address(), end)
    solve(f, f.variant, search, f.sizes.flip)
    if f.variant.kind is TOP:
        pairs, count = (scratch + f.layout.pairs).pointer_to(I64), f.sizes.rank + 1
        f.collect(source, length, f.constant(0), slots[KEY], slots[SKIP] + 1, pairs, count)
        f.write_top(row, pairs)
    else:
        lookup = f.slot_lookup(slots, end, lambda _, *found: scans.find(source, length, *found))
        f.write_results(row, nans, lookup)


def build_route(route: Route) -> Source:
    f = Task(Variant(KTH, route.dtype))
    number = f.variable(f.constant(0))
    with f.repeat(lambda: number < f.sizes.rows):
        start, left = f.locate(number.get())
        rows, values = (f.range(0, n, hints=f.scalar_hints()) for n in (left, f.sizes.rank + 1))
        with rows as i, values as j:
            f.carry(route, f.moved(start, i), j)
        number += left
    return f.source()
