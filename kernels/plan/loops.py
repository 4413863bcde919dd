"""Turns an elementwise call into loops over as few dimensions as its strides allow.

A loop reads each input once, writes the full-size outputs, and sums into the smaller ones.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from minphi.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, DType
from minphi.core.meta import TensorMeta
from minphi.kernels.plan.body import (
    INPUT,
    OUTPUT,
    ROW_SUM,
    SUM,
    Body,
    Formula,
    Operand,
    adding_body,
    body_of,
)
from minphi.kernels.plan.spaces import Dim, Space, ceil_div, merge
from minphi.kernels.plan.sums import choose_pass

Tensors = list[TensorMeta | None]
Positions = tuple[int, ...]
Strides = list[list[int]]  # of each tensor, along each axis
PieceLength = Callable[[Body, int], int]  # how much of a row of some length goes into one ROW_SUM
_Kind = tuple[DType, bool, bool]  # an argument's dtype, if it is a number, and if it is broadcast


class Loop(NamedTuple):
    body: Body
    positions: Positions  # of each operand among the launch's arguments, and then the temporaries
    lead: int  # the operand whose memory order the loop follows
    kept: Space  # the dimensions of the sums; empty when there is none
    swept: Space  # the dimensions that they are summed over; all of them when there is no sum
    inner_is_kept: bool
    piece_stride: int = 0  # of the row sums, in elements
    temporaries: tuple[int, ...] = ()  # the bytes of each one that it fills with partial sums

    @property
    def inner(self) -> Dim:
        return (self.kept if self.inner_is_kept else self.swept)[0]


def plan_loops(
    formula: Formula, reads: Positions, inputs: Tensors, outputs: Tensors, piece_length: PieceLength
) -> list[Loop] | None:
    """`reads` has the input behind each parameter. None means that the shapes do not broadcast."""
    tensors = inputs + [meta if meta and 0 not in meta.shape else None for meta in outputs]
    if not (found := broadcast(tensors)):
        return None
    shape, strides = found
    size = math.prod(shape)
    kinds = tuple([m and (m.dtype, m.is_number, math.prod(m.shape) != size) for m in tensors])
    body, at = _whole_body(formula, reads, kinds)
    if len(body.sums) > 1:
        return _share_passes(body, at, tensors, shape, strides, piece_length)
    if not (body.sums or body.outputs):
        return []
    return [_loop(body, at, _lead(body, at, tensors), shape, [strides[p] for p in at])]


def broadcast(tensors: Tensors, rank: int = 0) -> tuple[list[int], Strides] | None:
    """The common shape, and each tensor's strides along it, both innermost first."""
    rank = max(rank, *[len(meta.shape) if meta else 0 for meta in tensors])
    shape, strides = [1] * rank, [[0] * rank for _ in tensors]
    for n, meta in enumerate(tensors):
        if meta:
            for axis, size in enumerate(meta.shape[::-1]):
                if size != 1:
                    if shape[axis] not in (1, size):
                        return None
                    shape[axis], strides[n][axis] = size, meta.strides[~axis]
    return shape, strides


@lru_cache(maxsize=1024)
def _whole_body(
    formula: Formula, reads: Positions, kinds: tuple[_Kind | None, ...]
) -> tuple[Body, Positions]:
    """The body of one loop that gives every result, and its operands' positions."""
    first = len(kinds) - len(formula.results)
    operands = input_operands(formula, reads, kinds)
    for role in (OUTPUT, SUM):
        for i, kind in enumerate(kinds[first:]):
            if kind and kind[2] == (role is SUM):
                operands[first + i] = Operand(kind[0], role, i)
    return body_of(formula, tuple(operands.values())), tuple(operands)


def input_operands(
    formula: Formula, reads: Positions, kinds: tuple[_Kind | None, ...]
) -> dict[int, Operand]:
    """By position, for the inputs that are given."""
    pairs = zip(reads, formula.parameters, strict=True)
    return {p: _input_operand(kind, dtype) for p, dtype in pairs if (kind := kinds[p])}


def _input_operand(kind: _Kind, computed: DType) -> Operand:
    stored, is_number, _ = kind
    if not is_number:
        return Operand(stored)
    if computed in FLOATS or (stored in FLOATS and computed == BOOL):
        return Operand(FLOAT64, by_value=True)
    return Operand(UINT64 if UINT64 in (stored, computed) else INT64, by_value=True)


def _lead(body: Body, at: Positions, tensors: Tensors) -> int:
    """Scattered writes cost more than scattered reads, so a full output leads if there is one."""
    if body.outputs:
        return body.outputs[-1]
    return max([(meta.size, n) for n in body.inputs if (meta := tensors[at[n]])])[1]


def _loop(body: Body, at: Positions, lead: int, shape: Sequence[int], strides: Strides) -> Loop:
    axes = zip(shape, zip(*strides, strict=True), strict=True)
    dims = [Dim(size, steps) for size, steps in axes if size != 1]
    dims.sort(key=lambda dim: abs(dim.strides[lead]) or max(map(abs, dim.strides)) + 0.5)
    kept = [dim for dim in dims if dim.strides[-1]] if body.sums else []
    swept = [dim for dim in dims if not dim.strides[-1]] if body.sums else dims
    if 0 in shape:
        swept = [Dim(0, (0,) * len(at))]
    elif not swept:
        swept = [Dim(1, tuple([int(not operand.by_value) for operand in body.operands]))]
    return Loop(body, at, lead, merge(kept), merge(swept), bool(kept) and kept[0] is dims[0])


def _share_passes(
    whole: Body, at: Positions, tensors: Tensors, shape: list[int], strides: Strides,
    piece_length: PieceLength,
) -> list[Loop]:  # fmt: skip
    """Each pass over the big operands, followed by the loops that finish its partial sums."""
    dtype, operands = whole.dtype, dict(zip(at, whole.operands, strict=True))
    axes = range(len(shape))
    left = {at[n]: frozenset(a for a in axes if strides[at[n]][a]) for n in whole.sums}
    loops: list[Loop] = []
    while left:
        roles = (INPUT,) if loops else (INPUT, OUTPUT)
        taken = {p: operand for p, operand in operands.items() if operand.role in roles}
        lead = _lead(body_of(whole.formula, tuple(taken.values())), at, tensors)
        order = sorted(axes, key=lambda axis: abs(strides[at[lead]][axis]) or math.inf)
        inner = order[0] if strides[at[lead]][order[0]] == 1 else None
        kept, sums, row_sums = choose_pass(left, shape, inner)

        pieces = ceil_div(shape[order[0]], piece_length(whole, shape[order[0]]))
        steps, piece_stride, temporaries, finishing = [strides[p] for p in taken], 0, [], []
        for p in row_sums + sums:
            if p in sums:
                role, sizes = SUM, [shape[axis] if axis in kept else 1 for axis in axes]
            else:
                role, sizes = ROW_SUM, [pieces if axis == inner else shape[axis] for axis in axes]
            if left.pop(p) == {axis for axis in axes if sizes[axis] != 1}:
                taken[p] = operands[p]._replace(role=role)
                steps.append(strides[p])
                continue
            dense = _dense(sizes, order if role is SUM else order[1:] + order[:1])
            taken[temporary := len(strides)] = Operand(dtype, role, operands[p].result)
            strides.append(dense)
            temporaries.append(math.prod(sizes) * dtype.itemsize)
            last = adding_body(dtype, (operands[p]._replace(result=0),))
            finishing.append(_loop(last, (temporary, p), 0, sizes, [dense, strides[p]]))
            if role is ROW_SUM:
                piece_stride = dense[order[0]]
                dense = [0 if axis == inner else step for axis, step in enumerate(dense)]
            steps.append(dense)
        body = body_of(whole.formula, tuple(taken.values()))
        loop = _loop(body, tuple(taken), lead, shape, steps)
        assert loop.inner_is_kept or not row_sums
        loops += loop._replace(piece_stride=piece_stride, temporaries=(*temporaries,)), *finishing
    return loops


def _dense(shape: Sequence[int], order: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in order:
        strides[axis], step = step * (shape[axis] != 1), step * shape[axis]
    return strides
