"""The GPU row engine: binds a loop to its kernel and launch arguments."""

import struct
from functools import partial
from operator import itemgetter

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.launch import Launcher, launcher
from minphi.core.kernel import Launch
from minphi.kernels.compile.cuda import load_cubin, ptx
from minphi.kernels.cuda.map.launch import by_alignment, listed_card
from minphi.kernels.cuda.map.variants import PACK_BYTES, VECTOR
from minphi.kernels.cuda.rows.stages import stages_of
from minphi.kernels.cuda.rows.variants import plan_rows
from minphi.kernels.plan.row_loops import RowLoop, reductions_of
from minphi.kernels.plan.spaces import count, divisor_words

BUILDER = "minphi.kernels.cuda.rows.row_code:build"


def listing(loop: RowLoop) -> str:
    capability, multiprocessors = listed_card()
    return ptx(BUILDER, plan_rows(loop, multiprocessors)[0], capability)


def bind_loop(loop: RowLoop, backend: CudaBackend) -> tuple[Launch, int]:
    """The launch, and how many partial sums it gives for each sum."""
    (variant, sizes), body = plan_rows(loop, backend.multiprocessors), loop.body
    spaces = divisor_words(loop.swept + loop.kept, 64)
    layout = f"<{len(sizes) + len(loop.positions)}q{len(spaces)}Q"
    constants = struct.pack(layout, *sizes, *loop.along.strides, *spaces)
    grid, codes = (sizes.splits * count(loop.kept), sizes.pieces), body.struct_codes + "Qq"

    def launcher_for(unaligned: tuple[int, ...]) -> Launcher:
        what = body.describe("GPU")
        cubin = load_cubin(BUILDER, variant.unaligned(unaligned), backend.capability, what)
        return launcher(backend, cubin, grid, variant.threads, codes, constants)

    vectors = [n for n, access in enumerate(variant.access) if access is VECTOR]
    masks = [(n, min(variant.width * body.itemsizes[n], PACK_BYTES) - 1) for n in vectors]
    run = by_alignment(launcher_for, masks, itemgetter(*[at + 2 for at in loop.positions], 0, 1))
    if not variant.is_split:
        return Launch(partial(run, 0, 0)), sizes.splits

    nbytes = 8 * loop.rows * len(reductions_of(variant.body)) * sizes.pieces
    phases = len(stages_of(variant.body, variant.is_held))

    def launch_phases(*addresses: object) -> None:
        shares = backend.allocate(nbytes)
        for phase in range(phases):
            run(shares.pointer, phase, *addresses)

    return Launch(launch_phases), sizes.splits
