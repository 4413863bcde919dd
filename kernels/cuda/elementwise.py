"""The GPU elementwise engine: binds a loop to a compiled kernel and its launch arguments."""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.launch import launcher
from minphi.core.kernel import Launch
from minphi.kernels.cuda.native import load_cubin
from minphi.kernels.cuda.tiling import THREADS, Access, Variant, plan_tiling, plan_variant
from minphi.kernels.funcs.loops import Loop
from minphi.kernels.funcs.spaces import count, divisor_words

BUILDER = "minphi.kernels.cuda.elementwise_code:build"


def bind_loop(loop: Loop, backend: CudaBackend) -> Launch:
    body, variant = loop.body, plan_variant(loop)
    blocks, splits, lanes = plan_tiling(loop, variant, backend.multiprocessors)
    words = [count(loop.kept), count(loop.swept), lanes.bit_length() - 1]
    words += divisor_words(loop.kept + loop.swept, variant.index_bits)
    constants = struct.pack(f"<{len(words)}{'I' if variant.index_bits == 32 else 'Q'}", *words)
    codes = "".join(operand.struct_code for operand in body.operands) + "QQ" * body.sums

    @cache
    def launcher_for(unaligned: tuple[int, ...]) -> Callable[..., None]:
        access = [Access.ADJACENT if n in unaligned else a for n, a in enumerate(variant.access)]
        cubin = load_cubin(BUILDER, variant._replace(access=tuple(access)), backend.capability)
        return launcher(backend, cubin, (blocks, splits), THREADS, codes, constants)

    sources = [(p, _alignment_mask(variant, n)) for n, p in enumerate(loop.positions)]
    partial_bytes = backend.pool.size_class(splits * count(loop.kept) * body.dtype.itemsize)
    sums, aligned = body.sums, launcher_for(())

    def launch(*buffers: Any) -> None:
        values: list[Any] = []
        unaligned: tuple[int, ...] = ()
        for position, mask in sources:
            value = buffers[position]
            if mask is not None:
                value = value.pointer
                if value & mask:
                    unaligned += (len(values),)
            values.append(value)
        if splits > 1:
            stream = backend.thread.stream
            partials = stream.pool.take(partial_bytes)
            values += partials.pointer, stream.counters.pointer
        elif sums:
            values += 0, 0
        (launcher_for(unaligned) if unaligned else aligned)(values)

    return launch


def _alignment_mask(variant: Variant, n: int) -> int | None:
    """The address bits that must be clear for operand n's vector accesses; None for a number."""
    operand = variant.body.operands[n]
    if operand.by_value:
        return None
    return variant.width * operand.dtype.itemsize - 1 if variant.access[n] is Access.VECTOR else 0
