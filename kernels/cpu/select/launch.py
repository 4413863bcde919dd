"""The CPU's selection engine: its methods, each bound to its words and scratch memory."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from itertools import chain

from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.core.settings import thread_count
from minphi.kernels.compile.cpu import NativeKernel, load_kernel
from minphi.kernels.cpu.entry import built_in
from minphi.kernels.cpu.select import schedule
from minphi.kernels.cpu.select.schedule import Layout
from minphi.kernels.cpu.threads import runner
from minphi.kernels.cpu.words import call_packer, pack_constants
from minphi.kernels.plan.networks import comparators
from minphi.kernels.plan.rows import row_count, row_length
from minphi.kernels.select.gradient import SelectionGradKernel
from minphi.kernels.select.jobs import QUANTILE, TOP, Job, Route
from minphi.kernels.select.kernel import SelectionKernel

_pack = call_packer("QQQ")


def _kernel(module: str, job: Job) -> NativeKernel:
    builder = f"minphi.kernels.cpu.select.{module}:build"
    return load_kernel(builder, job.variant, job.variant.describe("CPU"))


def _constants(job: Job, layout: Layout[int], tail: Sequence[int] = ()) -> bytes:
    quantiles = *job.quantiles, *sorted(job.quantiles)
    words = pack_constants((*job.sizes, *layout), job.rows.space, job.rows.itemsizes)
    return words + struct.pack(f"{len(quantiles)}d{len(tail)}q", *quantiles, *tail)


def _bind_quickselect(job: Job, backend: Backend) -> Launch:
    layout = schedule.plan_rows(job, thread_count())
    run, constants = runner(_kernel("rows_code", job), layout.tasks), _constants(job, layout)

    def launch(x: int, out: int, indices: int) -> None:
        scratch = backend.allocate(layout.tasks * layout.scratch_bytes)
        run(_pack(x, out, indices, scratch.pointer) + constants, 0)

    return Launch(launch)


def _bind_network(job: Job, backend: Backend) -> Launch:
    pairs = comparators(job.rows.length)
    layout = schedule.plan_tiles(job, thread_count(), len(pairs))
    run = runner(_kernel("network_code", job), layout.tasks)
    constants = _constants(job, layout, list(chain(*pairs)))
    return Launch(lambda *addresses: run(_pack(*addresses, 0) + constants, 0))


def _bind_bracket(job: Job, backend: Backend) -> Launch:
    layout, kernel = schedule.plan_pieces(job), _kernel("bracket_code", job)
    in_pieces, constants = runner(kernel, layout.tasks), _constants(job, layout)
    # A quantile needs only the keys; the other jobs must then find where those are.
    searches = {QUANTILE: [], TOP: [schedule.COUNT, schedule.COLLECT]}
    phases = searches.get(job.variant.kind, [schedule.COUNT])

    def launch(x: int, out: int, indices: int) -> None:
        scratch = backend.allocate(layout.scratch_bytes)
        state = (ctypes.c_int64 * schedule.STATE_WORDS).from_address(scratch.pointer)
        words = _pack(x, out, indices, scratch.pointer) + constants

        def do(phase: int, run: Callable[[bytes, int], None] = kernel.run) -> None:
            state[schedule.PHASE] = phase
            run(words, 0)

        for state[schedule.ROW] in range(job.rows.total):
            do(schedule.BRACKET)
            while state[schedule.MISSED]:  # then it is opened on that side, and cannot miss there
                do(schedule.SIFT, in_pieces)
                do(schedule.SELECT)
            for phase in phases:
                do(phase, in_pieces)
            do(schedule.FINISH)

    return Launch(launch)


def _bind_route(route: Route, job: Job, backend: Backend) -> Launch:
    builder, what = "minphi.kernels.cpu.select.rows_code:build_route", "a selection's gradient"
    constants = _constants(job, schedule.plan_tiles(job, 1, 0))
    return Launch(built_in(load_kernel(builder, route, what), "QQQ", (0, 1, 2), constants))


quickselect = SelectionKernel(_bind_quickselect)
network = SelectionKernel(
    _bind_network,
    when=lambda x, axis: row_length(x.shape, axis) <= schedule.LONGEST_NETWORK,
    # SIMD runs across rows.
    default_when=lambda x, axis, device: row_count(x.shape, axis) >= schedule.NETWORK_ROWS // 4,
)
bracket = SelectionKernel(
    _bind_bracket,
    when=lambda x, axis: row_length(x.shape, axis) >= 1024,
    # Threads share a row only if there are too few rows to go round.
    default_when=lambda x, axis, device: (
        row_length(x.shape, axis) >= schedule.SHARED_ROW_LENGTH
        and row_count(x.shape, axis) < 2 * device.multiprocessors
    ),
)
indexed_grad = SelectionGradKernel(_bind_route)
quantile_grad = SelectionGradKernel(_bind_route, (quickselect, network, bracket))
nanquantile_grad = SelectionGradKernel(_bind_route, quantile_grad.methods, skips_nan=True)
