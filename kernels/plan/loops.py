"""Turns an elementwise call into loops over as few dimensions as its strides allow.

A loop reads each input once, writes any number of full-size outputs, and sums into at most one
smaller output. So a gradient needs no temporary, and needs a second loop only when two of its
outputs are sums.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple

from minphi.core.dtypes import FLOAT64, FLOATS, INT64, DType, compute_dtype
from minphi.core.kernel import Signature
from minphi.core.meta import Shape, TensorMeta
from minphi.kernels.plan.spaces import Dim, Space, merge


class Operand(NamedTuple):
    dtype: DType
    by_value: bool = False
    result: int | None = None  # which of the formula's results it stores; None for an input
    summed: bool = False

    @property
    def struct_code(self) -> str:
        """Every operand travels as 8 bytes: an address, or a number."""
        return {"f": "d", "i": "q", "u": "Q"}[self.dtype.kind] if self.by_value else "Q"


class Body(NamedTuple):
    """What a loop does to one element. Operands are the inputs, full outputs, then the sum."""

    formula: FunctionType
    results: int
    dtype: DType  # of the arithmetic
    operands: tuple[Operand, ...]

    @property
    def sums(self) -> bool:
        return self.operands[-1].summed

    def calls_any(self, names: frozenset[str]) -> bool:
        """A hint of the formula's cost. It does not look inside helpers."""
        return not names.isdisjoint(self.formula.__code__.co_names)


@dataclass(frozen=True)
class Loop:
    body: Body
    positions: tuple[int, ...]  # of each operand among the launch's arguments
    lead: int  # the operand whose memory order the loop follows
    kept: Space  # the dimensions of the sum's output; empty when there is no sum
    swept: Space  # the dimensions that it is summed over; all of them when there is no sum
    inner_is_kept: bool


def plan_loops(
    formula: FunctionType, signature: Signature, reads: Sequence[str] = ()
) -> list[Loop]:
    """`reads` names the input behind each parameter, where the parameters themselves do not."""
    names, dtype = list(signature.inputs), compute_dtype(signature.dtype)
    parameters = reads or formula.__code__.co_varnames[: formula.__code__.co_argcount]
    metas = dict(enumerate([*signature.inputs.values(), *signature.outputs]))
    present = {position: meta for position, meta in metas.items() if meta}
    inputs = {p: _input(present[p], dtype) for p in map(names.index, parameters)}
    outputs = {p: meta for p, meta in present.items() if p >= len(names) and meta.size}
    shape = _broadcast([present[p].shape for p in (*inputs, *outputs)])

    full, sums = dict[int, Operand](), list[dict[int, Operand]]()
    for position, meta in outputs.items():
        output = Operand(meta.dtype, result=position - len(names))
        if meta.size == math.prod(shape):
            full[position] = output
        else:
            sums.append({position: output._replace(summed=True)})
    groups = [full | sums[0], *sums[1:]] if sums else [full] if full else []
    body = Body(formula, len(signature.outputs), dtype, ())
    return [_loop(body, inputs | group, present, shape) for group in groups]


def _input(meta: TensorMeta, dtype: DType) -> Operand:
    if not meta.is_number:
        return Operand(meta.dtype)
    wide = FLOAT64 if dtype in FLOATS else meta.dtype if meta.dtype.name == "uint64" else INT64
    return Operand(wide, by_value=True)


def _broadcast(shapes: list[Shape]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(0 if 0 in sizes else max(sizes) for sizes in columns)


def _loop(
    body: Body, operands: dict[int, Operand], metas: dict[int, TensorMeta], shape: Shape
) -> Loop:
    body, tensors = body._replace(operands=tuple(operands.values())), [metas[p] for p in operands]
    # Scattered writes cost more than scattered reads, so a full output leads if there is one.
    lead = max(
        range(len(tensors)),
        key=lambda i: (not body.operands[i].summed, tensors[i].size, i),
    )
    dims = [
        Dim(shape[axis], tuple(_stride(meta, axis) for meta in tensors))
        for axis in range(-1, -len(shape) - 1, -1)
        if shape[axis] != 1
    ]
    dims.sort(key=lambda dim: abs(dim.strides[lead]) or max(map(abs, dim.strides)))
    kept = [dim for dim in dims if body.sums and dim.strides[-1]]
    swept = [dim for dim in dims if not (body.sums and dim.strides[-1])]
    if 0 in shape:
        swept = [Dim(0, (0,) * len(tensors))]
    single = Dim(1, tuple(int(not operand.by_value) for operand in body.operands))
    inner_is_kept = bool(kept) and kept[0] is dims[0]
    return Loop(body, tuple(operands), lead, merge(kept), merge(swept or [single]), inner_is_kept)


def _stride(meta: TensorMeta, axis: int) -> int:
    return meta.strides[axis] if -axis <= len(meta.shape) and meta.shape[axis] != 1 else 0
