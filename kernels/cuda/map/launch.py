"""The GPU elementwise engine: binds a loop to compiled kernels and their launch arguments."""

import struct
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.install import gpu_backend
from minphi.backends.cuda.launch import Launcher, launcher
from minphi.core.devices import first_usable_gpu
from minphi.core.errors import DeviceError
from minphi.core.kernel import Launch
from minphi.kernels.compile.aliases import Capability
from minphi.kernels.compile.cuda import load_cubin, ptx
from minphi.kernels.cuda.map import tiling, variants
from minphi.kernels.cuda.map.partials import Joined, adding_loop, join_rows
from minphi.kernels.cuda.map.tiling import THREADS, Tiling
from minphi.kernels.cuda.map.variants import VECTOR, GpuVariant, Sizes, piece_length
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import ceil_div, count, divisor_words
from minphi.kernels.plan.strips import bind_in_strips, in_strips, shifted_launch

__all__ = ["bind_loop", "listing", "piece_length"]

BUILDER = "minphi.kernels.cuda.map.loop_code:build"
_STRIP_BYTES = 32


def bind_loop(loop: Loop, backend: CudaBackend) -> Launch:
    return bind_in_strips(loop, _STRIP_BYTES, lambda part: _bind(part, backend))


def listed_card() -> tuple[Capability, int]:
    """Its compute capability and multiprocessors. Where there is no GPU to ask, an H100's."""
    try:
        backend = gpu_backend(first_usable_gpu())
    except DeviceError:
        return (9, 0), 132
    return backend.capability, backend.multiprocessors


def listing(loop: Loop) -> str:
    """The PTX of the kernel that does the bulk of the loop, for aligned addresses."""
    loop = in_strips(loop, _STRIP_BYTES)[0]
    joined = join_rows(loop)
    return ptx(BUILDER, variants.plan_variant(joined[0] if joined else loop), listed_card()[0])


def _bind(whole: Loop, backend: CudaBackend, may_split: bool = True) -> Launch:
    joined = join_rows(whole) if may_split else None
    loop, rest, skipped = joined or Joined(whole, None, 0)
    variant = variants.plan_variant(loop)
    packed = variants.in_packs(loop, variant)
    grid = tiling.plan_tiling(packed, variant, backend.multiprocessors, may_split)
    if grid.splits == 1 and not joined:
        return Launch(_launch_function(loop, packed, variant, grid, False, backend))

    body, filled = loop.body, grid.splits * count(packed.kept) * loop.body.dtype.itemsize
    each = ceil_div(filled + (whole.inner.size * body.dtype.itemsize if rest else 0), 16) * 16
    size, starts = (
        backend.pool.size_class(each * len(body.sums)),
        range(0, each * len(body.sums), each),
    )
    launches = [_launch_function(loop, packed, variant, grid, True, backend)]
    if rest:
        offsets = [
            skipped * step * n
            for step, n in zip(rest.swept[0].strides, body.itemsizes, strict=True)
        ]
        offsets[body.sums.start :] = [filled] * len(body.sums)
        launches.append(shifted_launch(_bind(rest, backend, False), rest.positions, offsets).run)
    launches.append(
        _bind(adding_loop(loop, packed.kept, grid.splits, bool(rest)), backend, False).run
    )

    def launch_all(*addresses: object) -> None:
        partials = backend.thread.stream.pool.take(size)
        addresses += tuple([partials.pointer + start for start in starts])
        for launch in launches:
            launch(*addresses)

    return Launch(launch_all)


def _launch_function(
    loop: Loop,
    packed: Loop,
    variant: GpuVariant,
    grid: Tiling,
    is_partial: bool,
    backend: CudaBackend,
) -> Callable[..., None]:
    """If `is_partial`, the last arguments are where the partial sums go."""
    body, bits = loop.body, variant.index_bits
    lanes = grid.lanes if variant.short_rows else grid.lanes.bit_length() - 1
    kept, rows = count(packed.kept), count(loop.swept[1:])
    sizes = Sizes(
        kept, count(packed.swept), lanes, loop.inner.size, rows, is_partial, loop.piece_stride
    )
    swept = packed.swept + packed.kept if variant.short_rows else packed.swept
    words = [*sizes, *divisor_words(packed.kept + swept, bits)]

    def launcher_for(unaligned: tuple[int, ...]) -> Launcher:
        own = variant.unaligned(unaligned)
        cubin = load_cubin(BUILDER, own, backend.capability, body.describe("GPU"))
        spans = [end % (1 << bits) for n in own.shifted for end in _span(loop, n)]
        layout = f"<{len(words) + len(spans)}{'I' if bits == 32 else 'Q'}"
        constants = struct.pack(layout, *words, *spans)
        return launcher(backend, cubin, grid[:2], THREADS, body.struct_codes, constants)

    direct = body.sums.start if is_partial else len(body.operands)
    operands = itemgetter(*loop.positions[:direct], *range(direct - len(body.operands), 0))
    masks = [
        (n, variant.width * body.itemsizes[n] - 1)
        for n, access in enumerate(variant.access[:direct])
        if access is VECTOR and not body.operands[n].by_value
    ]
    return by_alignment(launcher_for, masks, operands)


def by_alignment(
    launcher_for: Callable[[tuple[int, ...]], Launcher],
    masks: list[tuple[int, int]],
    operands: Callable[[Any], Any],
) -> Callable[..., None]:
    """Launches the kernel that suits the operands which are not aligned.

    `masks` has the address bits that must be clear for an operand's vector accesses.
    """
    aligned = launcher_for(())
    others: dict[tuple[int, ...], Launcher] = {}

    def launch(*addresses: object) -> None:
        values = operands(addresses)
        unaligned: tuple[int, ...] = ()
        for n, mask in masks:
            if values[n] & mask:
                unaligned += (n,)
        if unaligned and unaligned not in others:
            others.setdefault(unaligned, launcher_for(unaligned))
        (others[unaligned] if unaligned else aligned)(values)

    return launch


def _span(loop: Loop, n: int) -> tuple[int, int]:
    """An operand's least offset, and one past its greatest."""
    ends = [(size - 1) * strides[n] for size, strides in loop.kept + loop.swept if size]
    return sum([end for end in ends if end < 0]), sum([end for end in ends if end > 0]) + 1
