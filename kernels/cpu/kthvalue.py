"""kthvalue and its gradient on the CPU: binds a schedule to its words and scratch memory."""

from collections.abc import Callable
from functools import partial

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.kernel import Launch, Signature
from minphi.core.settings import thread_count
from minphi.kernels.compile.cpu import load_jitted
from minphi.kernels.cpu.entry import built_in
from minphi.kernels.cpu.select import schedule
from minphi.kernels.cpu.threads import runner
from minphi.kernels.cpu.words import call_packer, pack_constants
from minphi.kernels.kthvalue import KthvalueGradKernel, KthvalueKernel, row_count, row_length
from minphi.kernels.plan.rows import Rows


def _bind_selection(shares_rows: bool, rows: Rows, signature: Signature) -> Launch:
    chosen = schedule.plan_schedule(rows, signature.attributes["k"], thread_count(), shares_rows)
    module = "shared_row_code" if chosen.shares_rows else "rows_code"
    what = f"kthvalue for the CPU ({signature.dtype})"
    kernel = load_jitted(f"minphi.kernels.cpu.select.{module}:build", signature.dtype, what)
    run, allocate = runner(kernel, chosen.tasks), signature.backend.allocate
    scratch_bytes = chosen.scratch_elements * rows.itemsizes[0]
    pack, constants = call_packer("QQQ"), pack_constants(chosen, rows.space, rows.itemsizes)

    def launch(x: int, out: int, indices: int) -> None:
        scratch = allocate(scratch_bytes)
        run(pack(x, out, indices, scratch.pointer) + constants, 0)

    def launch_shared(x: int, out: int, indices: int) -> None:
        keys = allocate(scratch_bytes)
        state = np.empty(schedule.STATE_WORDS + schedule.TALLY_WORDS * chosen.tasks, np.int64)
        state[schedule.KEYS] = keys.pointer
        words = pack(x, out, indices, address_of(state)) + constants

        def do(phase: int, launch: Callable[[bytes, int], None] = kernel.run) -> None:
            state[schedule.PHASE] = phase
            launch(words, 0)

        for row in range(rows.total):
            state[schedule.ROW] = row
            do(schedule.BRACKET)
            while state[schedule.SKIP] < 0:  # a bracket that missed is moved, and cannot miss again
                do(schedule.SIFT, run)
                do(schedule.SELECT)
            do(schedule.COUNT, run)
            do(schedule.LOCATE)

    return Launch(launch_shared if chosen.shares_rows else launch)


def _bind_copy(rows: Rows, signature: Signature, gathers: bool) -> Launch:
    builder = "minphi.kernels.cpu.select.rows_code:build_copy"
    record = schedule.RowSchedule(*schedule.row_words(rows))
    constants = pack_constants(record, rows.space, rows.itemsizes)
    kernel = load_jitted(builder, (rows.itemsizes[0], gathers), "kthvalue_grad for the CPU")
    return Launch(built_in(kernel, "QQQ", (0, 1, 2), constants))


# A released spec may name `kthvalue`.
quickselect = kthvalue = KthvalueKernel(partial(_bind_selection, False))
bracket = KthvalueKernel(
    partial(_bind_selection, True),
    when=lambda x, axis: row_length(x, axis) >= 1024,
    # Threads share a row only if there are too few rows to go round.
    default_when=lambda x, axis, device: (
        row_length(x, axis) >= schedule.SHARED_ROW_LENGTH
        and row_count(x, axis) < 2 * device.multiprocessors
    ),
)
kthvalue_grad = KthvalueGradKernel(_bind_copy)
