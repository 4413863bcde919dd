"""Dask arrays, lazily. Each block is one call, and sums that span blocks are added afterwards.

A call runs over the axes of its largest operand. Each tensor has some of those axes, and a result
that lacks one, or has it at size 1, is a sum along it.
"""

import math
from functools import partial
from operator import itemgetter
from typing import Any

import dask.array as da
import numpy as np
from dask import config
from dask.utils import parse_bytes

from minphi.core.dtypes import FLOAT32, HALVES, as_dtype
from minphi.core.factory import KernelFactory
from minphi.core.meta import HOST, Shape, TensorMeta, dense_meta
from minphi.dispatch.prepare import Plan, prepare
from minphi.eager.adapters.dask_task import BlockCall
from minphi.eager.apply import apply, apply_as_tensors
from minphi.eager.foreign import Adapter, adapter_of, borrow, is_foreign, is_on_host
from minphi.eager.instruments import range_checker
from minphi.eager.operands import describe, metas_of, plain_operand
from minphi.eager.producers import Loan
from minphi.eager.tensor import Tensor, to_tensor
from minphi.eager.tracing import Arguments
from minphi.infermeta import is_elementwise

Axes = tuple[int, ...]


class _Dask(Adapter):
    def apply(self, call: Arguments) -> Any:
        op = call.op
        if call.inplace:
            if isinstance(call.target, da.Array):
                raise TypeError(
                    f"{op.name}_: {op.inplace} is a Dask array, which is immutable; use {op.name}"
                )
            return apply_as_tensors(call)
        operands = tuple(map(_lazy, call.operands, op.labels))
        plan = prepare(op, metas_of(op, operands), call.attributes, call.wanted)
        range_checker(plan)(operands)
        results = _graph(plan, operands, call.wanted)
        return results[0] if len(results) == 1 else tuple(results)

    def describe(self, array: Any, where: str) -> TensorMeta:
        if any(map(math.isnan, array.shape)):
            raise ValueError(
                f"{where} has the unknown shape {array.shape}; call its .compute_chunk_sizes()"
            )
        if isinstance(array._meta, np.ma.MaskedArray):
            raise TypeError(f"{where} is a masked array, whose mask would be lost; fill it first")
        device = describe(array._meta, where).device if adapter_of(array._meta) else HOST
        return dense_meta(tuple(map(int, array.shape)), as_dtype(array.dtype, where), device)

    def borrow(self, array: Any, where: str) -> Loan:
        computed = array.compute()
        if is_foreign(computed):
            return borrow(computed, where)
        tensor = to_tensor(plain_operand(computed, where))
        tensor._buffer.flags.writeable = False  # a write would not reach the Dask array
        return Loan(tensor)

    def is_on_host(self, array: Any) -> bool:
        return not is_foreign(array._meta) or is_on_host(array._meta)

    def records_ops(self, array: Any) -> bool:
        return True


def _lazy(operand: Any, where: str) -> Any:
    if isinstance(operand, da.Array):
        return operand
    if is_foreign(operand) and not is_on_host(operand) and hasattr(operand, "__array_function__"):
        return da.from_array(operand, asarray=False)
    plain = plain_operand(operand, where)
    array = plain.numpy() if isinstance(plain, Tensor) else plain
    return da.from_array(array) if isinstance(array, np.ndarray) else array


def _graph(plan: Plan, operands: tuple[Any, ...], wanted: Any) -> list[Any]:
    op, rank = plan.op, max(len(meta.shape) for meta in plan.inputs + plan.outputs if meta)
    reduced, whole = _structure(plan, rank)
    arrays = {i: value for i, value in enumerate(operands) if isinstance(value, da.Array)}
    like = max((array._meta for array in arrays.values()), key=is_foreign)

    def axes_of(shape: Shape) -> Axes:
        kept = tuple(axis for axis in range(rank) if axis not in reduced)
        return kept if reduced and len(shape) < rank else tuple(range(rank - len(shape), rank))

    def prepared(position: int, array: Any) -> Any:
        sizes = zip(axes_of(array.shape), array.shape, strict=True)
        array = _in_one_piece(array, [axis in whole or size <= 1 for axis, size in sizes])
        is_unread = op.inputs[position] in plan.unread  # and so need not be computed
        return da.empty_like(array) if is_unread and array.size else array

    pairs = [x for i, array in arrays.items() for x in (prepared(i, array), axes_of(array.shape))]
    chunks, aligned = da.core.unify_chunks(*pairs)
    loop = [chunks.get(axis, (1,)) for axis in range(rank)]
    if len(whole) == rank:  # the results' axes may be any, so each is one block of its own shape
        loop = [(1,)] * rank
    shapes = [
        meta and dict(zip(axes_of(meta.shape), meta.shape, strict=True)) for meta in plan.outputs
    ]
    summed = [
        tuple(
            a
            for a in range(rank)
            if sizes is not None and sizes.get(a, 1) == 1 and len(loop[a]) > 1
        )
        for sizes in shapes
    ]
    task = BlockCall(
        op.name,
        plan.attributes,
        wanted,
        {i: value for i, value in enumerate(operands) if i not in arrays},
        origin=KernelFactory.origin(op.name),
        widens=any(summed) and _can_widen(plan),
        missing_axes=tuple(
            tuple(a for a in range(rank) if a not in (sizes or ())) for sizes in shapes
        ),
    )
    pairs[::2] = aligned
    new_axes = {axis: 1 for axis in range(rank) if axis not in chunks}
    blocks = da.blockwise(
        task,
        tuple(range(rank)),
        *pairs,
        token=op.name,
        new_axes=new_axes,
        meta=_meta(like, rank, FLOAT32),
        align_arrays=False,
    )

    def result(position: int, meta: TensorMeta, sizes: dict[int, int], axes: Axes) -> Any:
        dtype = FLOAT32 if task.widens and meta.dtype in HALVES else meta.dtype
        own = tuple(
            (1,) * len(loop[a])
            if a in axes
            else loop[a]
            if len(loop[a]) > 1
            else (sizes.get(a, 1),)
            for a in range(rank)
        )
        array = blocks.map_blocks(itemgetter(position), chunks=own, meta=_meta(like, rank, dtype))
        if axes:
            array = da.reduction(
                array, _total, _total, axes, keepdims=True, dtype=dtype, meta=array._meta
            )
        if dtype != meta.dtype:
            array = array.map_blocks(partial(_cast, meta.dtype), meta=_meta(like, rank, meta.dtype))
        return array.squeeze(task.missing_axes[position]) if len(sizes) < rank else array

    rows = enumerate(zip(plan.outputs, shapes, summed, strict=True))
    return [meta and result(i, meta, sizes or {}, axes) for i, (meta, sizes, axes) in rows]


def _structure(plan: Plan, rank: int) -> tuple[Axes, Axes]:
    """The axes that the forward op removes, and those that a block must hold whole."""
    op = plan.op
    attributes = dict(zip(op.arguments[len(op.inputs) :], plan.attributes, strict=True))
    family, every = op.forward or op.name, tuple(range(rank))
    if is_elementwise(op) or family == "cast" or not rank:
        return (), ()
    if family == "sum":
        return tuple(axis % rank for axis in attributes["axis"] or every), ()
    if family == "kthvalue":
        return (attributes["axis"] % rank,), (attributes["axis"] % rank,)
    return (), every  # nothing is known of which elements a user's op combines


def _in_one_piece(array: Any, is_whole: list[bool]) -> Any:
    """One chunk along some axes. The others shrink, so that a block still fits in memory."""
    if all(count == 1 for count, whole in zip(array.numblocks, is_whole, strict=True) if whole):
        return array
    wanted = tuple(-1 if whole else own for whole, own in zip(is_whole, array.chunks, strict=True))
    joined = array.rechunk(wanted)
    limit = parse_bytes(config.get("array.chunk-size"))
    if math.prod(joined.chunksize) * array.itemsize <= limit:
        return joined
    return array.rechunk(tuple(-1 if whole else "auto" for whole in is_whole))


def _can_widen(plan: Plan) -> bool:
    key = plan.kernel.key
    others = KernelFactory[plan.op.name].items()
    return plan.dtype not in HALVES or any(
        (k.backend, k.dtype, kernel.source) == (key.backend, "float32", plan.kernel.source)
        for k, kernel in others
    )


def _meta(like: Any, rank: int, dtype: Any) -> Any:
    return np.empty_like(like if is_foreign(like) else np.empty(0), dtype, shape=(0,) * rank)


def _total(block: Any, axis: Axes, keepdims: bool) -> Any:
    return apply("sum", (block,), (axis, keepdims))


def _cast(dtype: Any, block: Any) -> Any:
    return apply("cast", (block,), (dtype,))


adapter = _Dask()
