"""The CPU row engine: binds a loop to its kernel and words."""

from operator import itemgetter

import numpy as np

from minphi.backends.cpu import address_of
from minphi.core.backend import Backend
from minphi.core.kernel import Launch
from minphi.kernels.compile.cpu import assembly, load_kernel
from minphi.kernels.cpu.entry import built_in
from minphi.kernels.cpu.rows.schedule import plan_tiles
from minphi.kernels.cpu.threads import runner
from minphi.kernels.cpu.words import call_packer, pack_constants
from minphi.kernels.plan.row_loops import RowLoop, passes_of, reductions_of
from minphi.kernels.plan.spaces import count

_BUILDER = "minphi.kernels.cpu.rows.tile_code:build"


def listing(loop: RowLoop) -> str:
    return assembly(_BUILDER, plan_tiles(loop)[0])


def bind_loop(loop: RowLoop, backend: Backend) -> tuple[Launch, int]:
    """The launch, and how many partial sums it gives for each sum."""
    (variant, tasks), body = plan_tiles(loop), loop.body
    kernel = load_kernel(_BUILDER, variant, body.describe("CPU"))
    total = count(loop.kept) * tasks.splits * tasks.pieces
    run = runner(kernel, total)
    constants = pack_constants(tasks, (loop.along, *loop.swept, *loop.kept), body.itemsizes)
    if total == 1:
        return Launch(built_in(kernel, body.struct_codes, loop.positions, constants)), 1
    pack, operands = call_packer(body.struct_codes), itemgetter(*loop.positions)

    def launch(*addresses: object) -> None:
        run(pack(*operands(addresses), 0) + constants, 0)

    # The phase, then each piece's share of each row's reductions.
    size, phases = 1 + loop.rows * len(reductions_of(body)) * tasks.pieces, len(passes_of(body))

    def launch_phases(*addresses: object) -> None:
        state = np.empty(size, np.int64)
        words = pack(*operands(addresses), address_of(state)) + constants
        for state[0] in range(phases):
            run(words, 0)

    return Launch(launch if tasks.pieces == 1 else launch_phases), tasks.splits
