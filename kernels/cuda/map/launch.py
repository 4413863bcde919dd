"""The GPU elementwise engine: binds a loop to a compiled kernel and its launch arguments."""

import struct
from operator import itemgetter

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.launch import Launcher, launcher
from minphi.core.kernel import Launch
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.map import tiling
from minphi.kernels.cuda.map.tiling import ADJACENT, THREADS, VECTOR, GpuVariant
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import count, divisor_words
from minphi.kernels.plan.strips import bind_in_strips

BUILDER = "minphi.kernels.cuda.map.loop_code:build"
_STRIP_BYTES = 32


def bind_loop(loop: Loop, backend: CudaBackend) -> Launch:
    return bind_in_strips(loop, _STRIP_BYTES, lambda part: _bind(part, backend))


def _bind(loop: Loop, backend: CudaBackend) -> Launch:
    body, variant, kept = loop.body, tiling.plan_variant(loop), count(loop.kept)
    blocks, splits, lanes = tiling.plan_tiling(loop, variant, backend.multiprocessors)
    words = [kept, count(loop.swept), lanes if variant.short_rows else lanes.bit_length() - 1]
    swept = loop.swept + loop.kept if variant.short_rows else loop.swept
    words += divisor_words(loop.kept + swept, variant.index_bits)
    constants = struct.pack(f"<{len(words)}{'I' if variant.index_bits == 32 else 'Q'}", *words)
    takes_scratch = body.sums and not variant.short_rows
    codes = body.struct_codes + "QQ" * takes_scratch

    def launcher_for(variant: GpuVariant) -> Launcher:
        cubin = load_cubin(BUILDER, variant, backend.capability)
        return launcher(backend, cubin, (blocks, splits), THREADS, codes, constants)

    operands, aligned = itemgetter(*loop.positions), launcher_for(variant)
    others: dict[tuple[int, ...], Launcher] = {}  # at most one for each set of unaligned operands
    masks = [  # the address bits that must be clear for an operand's vector accesses
        (n, variant.width * body.itemsizes[n] - 1)
        for n, access in enumerate(variant.access)
        if access is VECTOR and not body.operands[n].by_value
    ]
    if splits > 1:
        partial_bytes = backend.pool.size_class(splits * kept * body.dtype.itemsize)

    def launch(*addresses: object) -> None:
        values = operands(addresses)
        unaligned: tuple[int, ...] = ()
        for n, mask in masks:
            if values[n] & mask:
                unaligned += (n,)
        if unaligned and unaligned not in others:
            access = tuple(ADJACENT if n in unaligned else a for n, a in enumerate(variant.access))
            others.setdefault(unaligned, launcher_for(variant._replace(access=access)))
        if splits > 1:
            stream = backend.thread.stream
            partials = stream.pool.take(partial_bytes)
            values += partials.pointer, stream.counters.pointer
        elif takes_scratch:
            values += 0, 0
        (others[unaligned] if unaligned else aligned)(values)

    return Launch(launch)
