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
from minphi.core.meta import TensorMeta
from minphi.kernels.compile.captures import functions_called
from minphi.kernels.plan.spaces import Dim, Space, merge

_NUMBER_CODES = {"f": "d", "i": "q", "u": "Q"}
Names = tuple[str, ...]
Tensors = list[TensorMeta | None]
_Kind = tuple[DType, bool, bool]  # an argument's dtype, if it is a number, and if it is broadcast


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
    code, inputs = formula.__code__, signature.inputs
    reads = tuple(reads) or code.co_varnames[: code.co_argcount]
    tensors = [meta if name in reads else None for name, meta in inputs.items()]
    tensors += [meta if meta and 0 not in meta.shape else None for meta in signature.outputs]
    shape, strides = _broadcast(tensors)
    size = math.prod(shape)
    kinds = tuple([m and (m.dtype, m.is_number, math.prod(m.shape) != size) for m in tensors])
    bodies = _bodies(formula, signature.dtype, tuple(inputs), reads, kinds)
    return [_loop(body, positions, tensors, shape, strides) for body, positions in bodies]


def _broadcast(tensors: Tensors) -> tuple[list[int], list[list[int]]]:
    """The common shape, and each tensor's strides along it, both innermost first."""
    rank = max([len(meta.shape) if meta else 0 for meta in tensors])
    shape, strides = [1] * rank, [[0] * rank for _ in tensors]
    for n, meta in enumerate(tensors):
        if meta:
            for axis, size in enumerate(meta.shape[::-1]):
                if size != 1:
                    shape[axis], strides[n][axis] = size, meta.strides[~axis]
    return shape, strides


@lru_cache(maxsize=1024)
def _bodies(
    formula: FunctionType, dtype: DType, names: Names, reads: Names, kinds: tuple[_Kind | None, ...]
) -> list[tuple[Body, tuple[int, ...]]]:
    """What sizes do not change: each loop's body, and its operands' positions."""
    dtype, results, bodies = compute_dtype(dtype), kinds[len(names) :], []
    inputs = {p: _input(kind, dtype) for p in map(names.index, reads) if (kind := kinds[p])}
    outputs = [Operand(kind[0], False, i, kind[2]) for i, kind in enumerate(results) if kind]
    full, sums = ([one for one in outputs if one.summed == summed] for summed in (False, True))
    for group in [full + sums[:1], *([one] for one in sums[1:])] if outputs else []:
        operands = (*inputs.values(), *group)
        codes = "".join(_NUMBER_CODES[one.dtype.kind] if one.by_value else "Q" for one in operands)
        body = Body(
            formula, len(results), dtype, operands, len(inputs), operands[-1].summed,
            functions_called(formula), tuple(one.dtype.itemsize for one in operands), codes,
        )  # fmt: skip
        bodies.append((body, (*inputs, *(len(names) + (one.result or 0) for one in group))))
    return bodies


def _input(kind: _Kind, computed: DType) -> Operand:
    stored, is_number, _ = kind
    if not is_number:
        return Operand(stored)
    wide = FLOAT64 if computed in FLOATS else stored if stored.name == "uint64" else INT64
    return Operand(wide, by_value=True)


def _loop(
    body: Body, at: tuple[int, ...], tensors: Tensors, shape: list[int], strides: list[list[int]]
) -> Loop:
    # Scattered writes cost more than scattered reads, so a full output leads if there is one.
    lead = len(at) - 1 - body.sums
    if lead < body.inputs:
        lead = max([(meta.size, n) for n in range(body.inputs) if (meta := tensors[at[n]])])[1]
    axes = zip(shape, zip(*map(strides.__getitem__, at), strict=True), strict=True)
    dims = [Dim(size, steps) for size, steps in axes if size != 1]
    dims.sort(key=lambda dim: abs(dim.strides[lead]) or max(map(abs, dim.strides)))
    kept = [dim for dim in dims if dim.strides[-1]] if body.sums else []
    swept = [dim for dim in dims if not dim.strides[-1]] if body.sums else dims
    if 0 in shape:
        swept = [Dim(0, (0,) * len(at))]
    elif not swept:
        swept = [Dim(1, tuple([int(not operand.by_value) for operand in body.operands]))]
    return Loop(body, at, lead, merge(kept), merge(swept), bool(kept) and kept[0] is dims[0])
