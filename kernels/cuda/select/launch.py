"""The GPU's selection engine: its methods, each bound to its launches. None waits for the host.

Selecting a kernel imports this module, also where CUDA is not installed, so CUDA is imported late.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.core.meta import Axes, TensorMeta
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.select import schedule
from minphi.kernels.cuda.select.schedule import MOST_QUANTILES, GpuVariant, Layout
from minphi.kernels.plan.rows import row_count, row_length
from minphi.kernels.plan.spaces import Dim, ceil_div, divisor_words
from minphi.kernels.select.gradient import SelectionGradKernel
from minphi.kernels.select.jobs import TOP, Job, Route
from minphi.kernels.select.kernel import SelectionKernel

if TYPE_CHECKING:
    from minphi.backends.cuda.backend import CudaBackend

# Each launch, with the number of its stage.
Steps = list[tuple[Callable[[Sequence[object]], None], int]]


def _launcher(
    builder: str,
    variant: GpuVariant | tuple[GpuVariant, Route],
    grid: tuple[int, int],
    job: Job,
    layout: Layout[int],
    backend: Backend,
) -> Callable[[Sequence[object]], None]:
    """A function of the addresses of the rows, values, indices and records, and of the stage."""
    from minphi.backends.cuda.launch import launcher

    gpu, rows = cast("CudaBackend", backend), job.rows
    path, what = f"minphi.kernels.cuda.select.{builder}", job.variant.describe("GPU")
    cubin = load_cubin(path, variant, gpu.capability, what)
    space = [Dim(n, tuple(map(int.__mul__, steps, rows.itemsizes))) for n, steps in rows.space]
    words, geometry = (*job.sizes, *layout), divisor_words(tuple(space), 64)
    quantiles = (*job.quantiles, *[0.0] * MOST_QUANTILES)[:MOST_QUANTILES]
    codes = f"<{len(words)}q{len(geometry)}Q{MOST_QUANTILES}d"
    threads = (variant if isinstance(variant, GpuVariant) else variant[0]).threads
    return launcher(
        gpu, cubin, grid, threads, "QQQQq", struct.pack(codes, *words, *geometry, *quantiles)
    )


def _network_steps(job: Job, backend: Backend) -> tuple[Steps, Layout[int]]:
    layout = schedule.plan_layout(job, variant := schedule.plan_network(job))
    grid = ceil_div(job.rows.total, variant.threads), 1
    return [(_launcher("network_code:build", variant, grid, job, layout, backend), 0)], layout


def _extreme_steps(job: Job, backend: Backend) -> tuple[Steps, Layout[int]]:
    variant = schedule.plan_extreme(job, cast("CudaBackend", backend).multiprocessors)
    layout = schedule.plan_layout(job, variant)
    grid = ceil_div(job.rows.total, variant.threads // variant.lanes), 1
    return [(_launcher("extreme_code:build", variant, grid, job, layout, backend), 0)], layout


def _block_steps(job: Job, backend: Backend) -> tuple[Steps, Layout[int]]:
    variant = schedule.plan_block(job, cast("CudaBackend", backend).multiprocessors)
    layout = schedule.plan_layout(job, variant)
    return _last_steps(job, variant, layout, backend), layout


def _shared_steps(job: Job, backend: Backend) -> tuple[Steps, Layout[int]]:
    counting, splits = schedule.plan_shared(job, cast("CudaBackend", backend).multiprocessors)
    last = schedule.plan_last(job, counting)
    layout, grid = schedule.plan_layout(job, last), (job.rows.total, splits)
    run = _launcher("shared_code:build", counting, grid, job, layout, backend)
    passes = [(run, stage) for stage in range(-1, layout.stages)]  # the first clears the records
    return passes + _last_steps(job, last, layout, backend), layout


def _last_steps(job: Job, variant: GpuVariant, layout: Layout[int], backend: Backend) -> Steps:
    """A block for each row, and then a merge sort if the top elements are too many for it."""
    rows, steps = job.rows.total, Steps()
    grid = schedule.LOOPING_BLOCKS if variant.is_looping else rows, 1
    steps.append((_launcher("block_code:build", variant, grid, job, layout, backend), 0))
    if job.variant.kind is TOP and not variant.top:
        sorter = variant._replace(threads=schedule.SORT_THREADS, lanes=1, packs=1, slots=0)
        tiles = ceil_div(job.rank + 1, sorter.sorted_tile)
        run = _launcher("sort_code:build", sorter, (rows * tiles, 1), job, layout, backend)
        steps += [(run, stage) for stage in range(1 + (tiles - 1).bit_length())]
    return steps


def _bind(
    plan: Callable[[Job, Backend], tuple[Steps, Layout[int]]], most: int, job: Job, backend: Backend
) -> Launch:
    """A round of launches serves up to `most` quantiles."""
    rounds, rows, nbytes = [], job.rows, 0
    for first in range(0, len(job.quantiles) or 1, most):
        steps, layout = plan(job._replace(quantiles=job.quantiles[first : first + most]), backend)
        offsets = [
            first * step * size for step, size in zip(rows.steps, rows.itemsizes[1:], strict=True)
        ]
        rounds.append((steps, offsets))
        nbytes = max(nbytes, layout.record_bytes * rows.total)

    def launch(x: int, out: int, indices: int) -> None:
        records = backend.allocate(nbytes) if nbytes else None
        address = records.pointer if records else 0
        for steps, (out_offset, index_offset) in rounds:
            for run, stage in steps:
                run((x, out + out_offset, indices + index_offset, address, stage))

    return Launch(launch)


def _bind_route(route: Route, job: Job, backend: Backend) -> Launch:
    variant = GpuVariant(job.variant, len(job.rows.space), False, schedule.ROUTE_THREADS)
    each = 1 if route.adds else job.rank + 1
    grid, layout = (
        (ceil_div(job.rows.total * each, variant.threads), 1),
        schedule.plan_layout(job, variant),
    )
    run = _launcher("kernel_code:build_route", (variant, route), grid, job, layout, backend)
    return Launch(lambda *addresses: run((*addresses, 0, 0)))


def _fits_a_block(x: TensorMeta, axis: Axes) -> bool:
    return row_length(x.shape, axis) <= schedule.LONGEST_IN_A_BLOCK


def _extreme(is_top: bool) -> SelectionKernel:
    def distance(x: TensorMeta, k: int, axis: int) -> int:
        return schedule.distance_from_an_end(row_length(x.shape, axis), k, is_top)

    return SelectionKernel(
        partial(_bind, _extreme_steps, 1),
        when=lambda x, k, axis: (
            _fits_a_block(x, axis) and distance(x, k, axis) <= schedule.MOST_EXTREMES
        ),
        default_when=lambda x, k, axis: (
            distance(x, k, axis) <= 2 or row_length(x.shape, axis) <= 512
        ),
        should_copy=schedule.should_copy,
    )


block = SelectionKernel(
    partial(_bind, _block_steps, MOST_QUANTILES), _fits_a_block, should_copy=schedule.should_copy
)
kth_extreme, top_extreme = _extreme(is_top=False), _extreme(is_top=True)
network = SelectionKernel(
    partial(_bind, _network_steps, MOST_QUANTILES),
    when=lambda x, axis: row_length(x.shape, axis) <= schedule.longest_network(x.dtype),
)
shared = SelectionKernel(
    partial(_bind, _shared_steps, schedule.MOST_SHARED_QUANTILES),
    when=lambda x, axis: (
        row_length(x.shape, axis) > schedule.SHORTEST_SHARED
        and row_count(x.shape, axis) <= schedule.MOST_SHARED_ROWS
    ),
    default_when=lambda x, axis, device: schedule.should_share(
        row_length(x.shape, axis), row_count(x.shape, axis), device
    ),
    should_copy=schedule.should_copy,
)
indexed_grad = SelectionGradKernel(_bind_route)
quantile_grad = SelectionGradKernel(_bind_route, (block, network, shared))
nanquantile_grad = SelectionGradKernel(_bind_route, quantile_grad.methods, skips_nan=True)
