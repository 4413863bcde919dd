"""The GPU elementwise engine: binds a loop to a compiled kernel and its launch arguments."""

import struct
from operator import itemgetter

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.launch import Launcher, launcher
from minphi.core.kernel import Launch
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.map import tiling
from minphi.kernels.cuda.map.tiling import THREADS, VECTOR, GpuVariant, Sizes, piece_length
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import count, divisor_words
from minphi.kernels.plan.strips import bind_in_strips

__all__ = ["bind_loop", "piece_length"]

BUILDER = "minphi.kernels.cuda.map.loop_code:build"
_STRIP_BYTES = 32


def bind_loop(loop: Loop, backend: CudaBackend) -> Launch:
    return bind_in_strips(loop, _STRIP_BYTES, lambda part: _bind(part, backend))


def _bind(loop: Loop, backend: CudaBackend) -> Launch:
    body, variant = loop.body, tiling.plan_variant(loop)
    padded = tiling.padded(loop, variant)
    blocks, splits, lanes = tiling.plan_tiling(padded, variant, backend.multiprocessors)
    kept, lanes = count(padded.kept), lanes if variant.short_rows else lanes.bit_length() - 1
    sizes = Sizes(kept, count(padded.swept), lanes, loop.inner.size, loop.piece_stride)
    swept = padded.swept + padded.kept if variant.short_rows else padded.swept
    bits, codes = variant.index_bits, body.struct_codes + "QQ"
    words = [*sizes, *divisor_words(padded.kept + swept, bits)]

    def launcher_for(variant: GpuVariant) -> Launcher:
        cubin = load_cubin(BUILDER, variant, backend.capability, body.describe("GPU"))
        spans = [end % (1 << bits) for n in variant.shifted for end in _span(loop, n)]
        layout = f"<{len(words) + len(spans)}{'I' if bits == 32 else 'Q'}"
        constants = struct.pack(layout, *words, *spans)
        return launcher(backend, cubin, (blocks, splits), THREADS, codes, constants)

    operands, aligned = itemgetter(*loop.positions), launcher_for(variant)
    others: dict[tuple[int, ...], Launcher] = {}  # at most one for each set of unaligned operands
    masks = [  # the address bits that must be clear for an operand's vector accesses
        (n, variant.width * body.itemsizes[n] - 1)
        for n, access in enumerate(variant.access)
        if access is VECTOR and not body.operands[n].by_value
    ]
    if splits > 1:
        partial_bytes = splits * kept * len(body.sums) * body.dtype.itemsize
        partial_bytes = backend.pool.size_class(partial_bytes)

    def launch(*addresses: object) -> None:
        values = operands(addresses)
        unaligned: tuple[int, ...] = ()
        for n, mask in masks:
            if values[n] & mask:
                unaligned += (n,)
        if unaligned and unaligned not in others:
            others.setdefault(unaligned, launcher_for(tiling.unaligned(variant, unaligned)))
        if splits > 1:
            stream = backend.thread.stream
            partials = stream.pool.take(partial_bytes)
            values += partials.pointer, stream.counters.pointer
        else:
            values += 0, 0
        (others[unaligned] if unaligned else aligned)(values)

    return Launch(launch)


def _span(loop: Loop, n: int) -> tuple[int, int]:
    """An operand's least offset, and one past its greatest."""
    ends = [(size - 1) * strides[n] for size, strides in loop.kept + loop.swept if size]
    return sum([end for end in ends if end < 0]), sum([end for end in ends if end > 0]) + 1
