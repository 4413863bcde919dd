"""The GPU engine's kernels without a sum, and with sums of short rows. See `tiling`."""

from minphi.kernels.compile import cuda_toolchain
from minphi.kernels.compile.builder_code import I32, Expr, smaller
from minphi.kernels.compile.cuda_toolchain import Source
from minphi.kernels.compile.formulas import formula_modules
from minphi.kernels.compile.graph_code import Dialect
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cuda.instructions_code import (
    GLOBAL,
    GpuConverter,
    barrier,
    register,
    shared_array,
    wait_for_previous_kernel,
)
from minphi.kernels.cuda.map.pack_code import Inside, Kernel, Packs, leftovers
from minphi.kernels.cuda.map.sum_code import write_sums
from minphi.kernels.cuda.map.tiling import THREADS
from minphi.kernels.cuda.map.variants import GpuVariant
from minphi.kernels.plan.body import Formula

DIALECT = Dialect(
    cuda_toolchain.new_module,
    lambda name, dtype: f"__nv_{name}{'f' * (dtype.itemsize == 4)}",
    table_space=GLOBAL,
    converter=GpuConverter,
)


def modules_of(formula: Formula) -> tuple[str, ...]:
    compiler, target = f"{cuda_toolchain.__name__}:compile_formula", cuda_toolchain.target()
    return formula_modules(formula, DIALECT, compiler, target)


def build(variant: GpuVariant) -> Source:
    modules = modules_of(variant.body.formula)
    f = Kernel(cuda_toolchain.new_module(), variant)
    (_short_rows if variant.short_rows else write_sums if variant.body.sums else _map)(f)
    f.leave()
    return Source(f, modules, THREADS)


def _map(f: Kernel) -> None:
    width, unroll, swept = f.variant.width, f.variant.unroll, f.sizes.swept
    thread, block = register(f, "tid.x", f.index), register(f, "ctaid.x", f.index)
    whole, start = swept & -width, (block * (THREADS * unroll) + thread) * width
    wait_for_previous_kernel(f.builder)
    with f.when(start < whole):
        indices = [start + u * THREADS * width for u in range(unroll)]
        packs = Packs(f, start.like(0), width)
        packs.load_fixed()
        packs.sweep(indices, [None, *(index < whole for index in indices[1:])], start)
    is_ragged = f.variant.aligned_to is not None
    blocks = register(f, "nctaid.x", f.index) if is_ragged else block.like(1)
    with f.when(block < blocks):
        list(leftovers(f, start.like(0), block * THREADS + thread, blocks * THREADS))


def _short_rows(f: Kernel) -> None:
    """A block sweeps whole rows as if there were no sum, then adds each row's terms."""
    body, width, unroll = f.variant.body, f.variant.width, f.variant.unroll
    length, rows, kind = f.sizes.swept, f.sizes.lanes, storage_type(body.dtype)
    terms = {n: shared_array(f, kind, THREADS * unroll * width * 33 // 32) for n in body.sums}

    def padded(position: Expr) -> Expr:
        """A gap after every 32 terms keeps neighbouring threads in different banks."""
        position = position.cast("trunc", I32)
        return position + (position >> 5)

    def note(packs: Packs, places: list[Expr], inside: Inside) -> None:
        found = packs.sweep([base + place for place in places], inside, base + places[0])
        for place, ok, lanes in zip(places, inside, found, strict=True):
            with f.when(ok):
                for n in body.sums:
                    for i, term in enumerate(packs.results_for(n, lanes)):
                        terms[n].at(padded(place))[i] = term

    thread, first = register(f, "tid.x", f.index), register(f, "ctaid.x", f.index) * rows
    present = smaller(rows, f.sizes.kept - first)
    base, size = first * length, present * length
    whole = size & -width
    wait_for_previous_kernel(f.builder)
    with f.when(thread * width < whole):
        places = [(thread + u * THREADS) * width for u in range(unroll)]
        packs = Packs(f, first.like(0), width)
        packs.load_fixed()
        note(packs, places, [None, *(place < whole for place in places[1:])])
    if width > 1:
        with f.when(whole + thread < size):
            note(Packs(f, first.like(0), 1), [whole + thread], [None])
    barrier(f)

    totals = {n: Total.on_stack(f, kind) for n in body.sums}
    with f.range(thread, present, THREADS, f.rolled()) as row:
        for total in totals.values():
            total.clear()
        with f.range(row * length, (row + 1) * length) as position:
            for n, total in totals.items():
                total.add(terms[n][padded(position)])
        packs = Packs(f, first + row, 1)
        for n, total in totals.items():
            packs.store(n, None, [total.settled()])
