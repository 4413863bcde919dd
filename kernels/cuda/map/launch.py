"""The GPU elementwise engine: binds a loop to a compiled kernel and its launch arguments."""

import struct
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import Any

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.launch import launcher
from minphi.core.kernel import Launch
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.map.tiling import THREADS, Access, plan_tiling, plan_variant, swept_space
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import count, divisor_words

BUILDER = "minphi.kernels.cuda.map.loop_code:build"


def bind_loop(loop: Loop, backend: CudaBackend) -> Launch:
    body, variant = loop.body, plan_variant(loop)
    blocks, splits, lanes = plan_tiling(loop, variant, backend.multiprocessors)
    words = [
        count(loop.kept),
        count(loop.swept),
        lanes if variant.short_rows else lanes.bit_length() - 1,
    ]
    words += divisor_words(loop.kept + swept_space(loop), variant.index_bits)
    constants = struct.pack(f"<{len(words)}{'I' if variant.index_bits == 32 else 'Q'}", *words)
    takes_scratch = body.sums and not variant.short_rows
    codes = "".join(operand.struct_code for operand in body.operands) + "QQ" * takes_scratch

    @cache
    def launcher_for(unaligned: tuple[int, ...]) -> Callable[..., None]:
        access = [Access.ADJACENT if n in unaligned else a for n, a in enumerate(variant.access)]
        cubin = load_cubin(BUILDER, variant._replace(access=tuple(access)), backend.capability)
        return launcher(backend, cubin, (blocks, splits), THREADS, codes, constants)

    operands = itemgetter(*loop.positions)
    masks = [  # the address bits that must be clear for an operand's vector accesses
        (n, variant.width * operand.dtype.itemsize - 1)
        for n, operand in enumerate(body.operands)
        if not operand.by_value and variant.access[n] is Access.VECTOR
    ]
    partial_bytes = backend.pool.size_class(splits * count(loop.kept) * body.dtype.itemsize)
    aligned = launcher_for(())

    def launch(*addresses: Any) -> None:
        values = operands(addresses)
        unaligned: tuple[int, ...] = ()
        for n, mask in masks:
            if values[n] & mask:
                unaligned += (n,)
        if splits > 1:
            stream = backend.thread.stream
            partials = stream.pool.take(partial_bytes)
            values += partials.pointer, stream.counters.pointer
        elif takes_scratch:
            values += 0, 0
        (launcher_for(unaligned) if unaligned else aligned)(values)

    return Launch(launch)
