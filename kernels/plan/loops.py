"""Turns an elementwise call into loops over as few dimensions as its strides allow.

A loop reads each input once, writes any number of full-size outputs, and sums into at most one
smaller output. So a gradient needs no temporary, and needs a second loop only when two of its
outputs are sums.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from types import FunctionType
from typing import NamedTuple

from minphi.core.dtypes import FLOAT64, FLOATS, INT64, DType, compute_dtype
from minphi.core.kernel import Signature
from minphi.core.meta import Shape, TensorMeta
from minphi.kernels.compile.captures import functions_called
from minphi.kernels.plan.spaces import Dim, Space, merge

_NUMBER_CODES = {"f": "d", "i": "q", "u": "Q"}


class Operand(NamedTuple):
    dtype: DType
    by_value: bool = False
    result: int | None = None  # which of the formula's results it stores; None for an input
    summed: bool = False


class Body(NamedTuple):
    """What a loop does to one element. Operands are the inputs, full outputs, then the sum."""

    formula: FunctionType
    results: int
    dtype: DType  # of the arithmetic
    operands: tuple[Operand, ...]
    # The rest follow from those, and are kept because every plan needs them.
    inputs: int
    sums: bool
    calls: tuple[str, ...]  # the library functions behind the formula, which hint at its cost
    itemsizes: tuple[int, ...]
    struct_codes: str  # every operand travels as 8 bytes: an address, or a number


class Loop(NamedTuple):
    body: Body
    positions: tuple[int, ...]  # of each operand among the launch's arguments
    lead: int  # the operand whose memory order the loop follows
    kept: Space  # the dimensions of the sum's output; empty when there is no sum
    swept: Space  # the dimensions that it is summed over; all of them when there is no sum
    inner_is_kept: bool

    @property
    def inner(self) -> Dim:
        return (self.kept if self.inner_is_kept else self.swept)[0]


def plan_loops(
    formula: FunctionType, signature: Signature, reads: Sequence[str] = ()
) -> list[Loop]:
    """`reads` names the input behind each parameter, where the parameters themselves do not."""
    code, inputs, outputs = formula.__code__, signature.inputs, signature.outputs
    reads = tuple(reads) or code.co_varnames[: code.co_argcount]
    read = [meta for name in reads if (meta := inputs[name])]
    written = [meta if meta and 0 not in meta.shape else None for meta in outputs]
    shape = _broadcast({meta.shape for meta in read + written if meta})
    sources = tuple([(meta.dtype, meta.is_number) for meta in read])
    size, metas = math.prod(shape), [*inputs.values(), *outputs]
    targets = tuple([(meta.dtype, meta.size != size) if meta else None for meta in written])
    bodies = _bodies(formula, signature.dtype, tuple(inputs), reads, sources, targets)
    return [_loop(body, at, [meta for p in at if (meta := metas[p])], shape) for body, at in bodies]


@lru_cache(maxsize=1024)
def _bodies(
    formula: FunctionType,
    dtype: DType,
    names: tuple[str, ...],
    reads: tuple[str, ...],
    sources: tuple[tuple[DType, bool], ...],
    targets: tuple[tuple[DType, bool] | None, ...],
) -> list[tuple[Body, tuple[int, ...]]]:
    """What sizes do not change: each loop's body, and its operands' positions."""
    dtype, bodies = compute_dtype(dtype), []
    inputs = {names.index(n): _input(*one, dtype) for n, one in zip(reads, sources, strict=True)}
    outputs = [Operand(one[0], False, i, one[1]) for i, one in enumerate(targets) if one]
    full, sums = ([one for one in outputs if one.summed == summed] for summed in (False, True))
    for group in [full + sums[:1], *([one] for one in sums[1:])] if outputs else []:
        operands = (*inputs.values(), *group)
        codes = "".join(_NUMBER_CODES[one.dtype.kind] if one.by_value else "Q" for one in operands)
        body = Body(
            formula, len(targets), dtype, operands, len(inputs), operands[-1].summed,
            functions_called(formula), tuple(one.dtype.itemsize for one in operands), codes,
        )  # fmt: skip
        bodies.append((body, (*inputs, *(len(names) + (one.result or 0) for one in group))))
    return bodies


def _input(stored: DType, is_number: bool, computed: DType) -> Operand:
    if not is_number:
        return Operand(stored)
    wide = FLOAT64 if computed in FLOATS else stored if stored.name == "uint64" else INT64
    return Operand(wide, by_value=True)


def _broadcast(shapes: set[Shape]) -> Shape:
    if len(shapes) == 1:
        return shapes.pop()
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            if size != 1:
                sizes[axis] = size
    return tuple(sizes)


def _loop(body: Body, positions: tuple[int, ...], tensors: list[TensorMeta], shape: Shape) -> Loop:
    # Scattered writes cost more than scattered reads, so a full output leads if there is one.
    lead = len(tensors) - 1 - body.sums
    if lead < body.inputs:
        lead = max([(tensors[n].size, n) for n in range(body.inputs)])[1]
    strides = [meta.strides if meta.shape == shape else _stretched(meta, shape) for meta in tensors]
    axes = zip(shape, zip(*strides, strict=True), strict=True)
    dims = [Dim(size, steps) for size, steps in axes if size != 1][::-1]
    if len(dims) > 1:
        dims.sort(key=lambda dim: abs(dim.strides[lead]) or max(map(abs, dim.strides)))
    kept = [dim for dim in dims if dim.strides[-1]] if body.sums else []
    swept = [dim for dim in dims if not dim.strides[-1]] if body.sums else dims
    if 0 in shape:
        swept = [Dim(0, (0,) * len(tensors))]
    elif not swept:
        swept = [Dim(1, tuple([int(not operand.by_value) for operand in body.operands]))]
    return Loop(body, positions, lead, merge(kept), merge(swept), bool(kept) and kept[0] is dims[0])


def _stretched(meta: TensorMeta, shape: Shape) -> Shape:
    """The tensor's strides once it is broadcast to `shape`."""
    own = [0 if meta.shape[axis] == 1 else step for axis, step in enumerate(meta.strides)]
    return (0,) * (len(shape) - len(own)) + tuple(own)
