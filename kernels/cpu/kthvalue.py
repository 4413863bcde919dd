"""kthvalue and its gradient on the CPU: binds a schedule to its words and scratch memory."""

from collections.abc import Callable

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.kernel import Launch, Signature
from minphi.kernels.compile.cpu import load_kernel
from minphi.kernels.cpu.select import schedule
from minphi.kernels.cpu.select.schedule import STATE, TALLY_WORDS, RowWords, plan_schedule
from minphi.kernels.cpu.threads import runner, thread_count
from minphi.kernels.cpu.words import call_packer, pack_constants
from minphi.kernels.kthvalue import KthvalueGradKernel, KthvalueKernel
from minphi.kernels.plan.rows import Rows


def _constants(rows: Rows, **selection: int) -> bytes:
    step = rows.step * rows.itemsizes[0]
    record = RowWords(rows.length, step, rows.total, len(rows.space), **selection)
    return pack_constants(record, rows.space, rows.itemsizes)


def _bind_selection(rows: Rows, signature: Signature) -> Launch:
    shares_rows, tasks, tile, region = chosen = plan_schedule(rows, thread_count())
    module = "shared_row_code" if shares_rows else "rows_code"
    kernel = load_kernel(f"minphi.kernels.cpu.select.{module}:build", signature.dtype)
    run, allocate = runner(kernel, tasks), signature.backend.allocate
    rank, scratch_bytes = signature.attributes["k"] - 1, chosen.scratch_elements * rows.itemsizes[0]
    constants = _constants(rows, rank=rank, tasks=tasks, tile=tile, region=region)
    pack = call_packer("QQQ")

    def launch(x: int, out: int, indices: int) -> None:
        scratch = allocate(scratch_bytes)
        run(pack(x, out, indices, scratch.pointer) + constants, 0)

    def launch_shared(x: int, out: int, indices: int) -> None:
        keys, state = allocate(scratch_bytes), np.empty(len(STATE) + TALLY_WORDS * tasks, np.int64)
        state[STATE.keys] = keys.pointer
        words = pack(x, out, indices, address_of(state)) + constants

        def do(phase: int, launch: Callable[[bytes, int], None] = kernel.run) -> None:
            state[STATE.phase] = phase
            launch(words, 0)

        for row in range(rows.total):
            state[STATE.row] = row
            do(schedule.BRACKET)
            while state[STATE.skip] < 0:  # a bracket that missed is moved, and cannot miss again
                do(schedule.SIFT, run)
                do(schedule.SELECT)
            do(schedule.COUNT, run)
            do(schedule.LOCATE)

    return Launch(launch_shared if shares_rows else launch)


def _bind_scatter(rows: Rows, signature: Signature) -> Launch:
    builder = "minphi.kernels.cpu.select.rows_code:build_scatter"
    return Launch(
        load_kernel(builder, rows.itemsizes[0], "QQQ").built_in((0, 1, 2), _constants(rows))
    )


kthvalue, kthvalue_grad = KthvalueKernel(_bind_selection), KthvalueGradKernel(_bind_scatter)
