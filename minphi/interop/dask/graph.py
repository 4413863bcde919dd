"""A call as a Dask graph. Each block is one call, and sums that span blocks are added afterwards.

A call runs over the axes of its largest tensor. Each tensor has some of those axes, and a result
that lacks one, or has it at size 1, is a sum along it.
"""

from functools import partial
from operator import itemgetter

import dask.array as da

from minphi.core.dtypes import FLOAT32, HALVES, DType
from minphi.core.meta import Shape, TensorMeta
from minphi.core.op import Array
from minphi.dispatch.arguments import Call
from minphi.dispatch.prepare import Plan
from minphi.eager import by_name
from minphi.infermeta import is_elementwise, is_rowwise, is_selection
from minphi.infermeta.rows import CROSS_ENTROPY_RULE
from minphi.interop.dask.chunks import Axes, in_one_piece, meta_like, unified
from minphi.interop.dask.selection import selected
from minphi.interop.dask.task import BlockCall


def lazy_results(call: Call, plan: Plan) -> list[Array]:
    operands = call.operands
    arrays = {i: one for i, one in enumerate(operands) if isinstance(one, da.Array)}
    task = BlockCall(
        plan.op.name,
        plan.op,
        plan.op.revision,
        plan.attributes,
        call.options._replace(like=None),
        constants={i: one for i, one in enumerate(operands) if i not in arrays},
        widens=False,
        missing_axes=((),) * len(plan.outputs),
    )
    if is_selection(plan.op):
        return selected(plan, arrays, task)
    grid = _Grid(plan, arrays)
    shapes = [meta.shape for meta in plan.outputs if meta]
    task.widens = any(map(grid.summed_axes, shapes)) and _can_widen(plan)
    task.missing_axes = tuple([grid.missing_axes(m.shape) if m else () for m in plan.outputs])
    blocks = grid.run(task)
    return [m and grid.result(blocks, i, m, task.widens) for i, m in enumerate(plan.outputs)]


class _Grid:
    """The call's axes, and the chunks along them that all of its arrays share."""

    def __init__(self, plan: Plan, arrays: dict[int, Array]) -> None:
        rank = max(len(meta.shape) for meta in plan.inputs + plan.outputs if meta)
        self._axes, (self._reduced, whole) = tuple(range(rank)), _structure(plan, rank)
        self._operands: list[Array] = []  # each array, then its axes
        for position, array in arrays.items():
            sizes = self._sizes(array.shape)
            array = in_one_piece(array, [axis in whole or n <= 1 for axis, n in sizes.items()])
            if plan.op.inputs[position] in plan.unread and array.size:
                array = da.empty_like(array)  # so that it is not computed
            self._operands += array, tuple(sizes)
        self._chunks, self._operands[::2] = unified(self._operands[::2], self._operands[1::2])
        self._split = [axis for axis in self._axes if len(self._chunks.get(axis, ())) > 1]

    def missing_axes(self, shape: Shape) -> Axes:
        return tuple(axis for axis in self._axes if axis not in self._sizes(shape))

    def summed_axes(self, shape: Shape) -> Axes:
        """Those along which a result's blocks are only partial sums."""
        return tuple(axis for axis in self._split if self._sizes(shape).get(axis, 1) == 1)

    def run(self, task: BlockCall) -> Array:
        """An array in name only: each of its blocks is a tuple of the results' blocks."""
        new_axes = {axis: 1 for axis in self._axes if axis not in self._chunks}
        options = {"token": task.name, "meta": self._meta(FLOAT32), "align_arrays": False}
        return da.blockwise(task, self._axes, *self._operands, new_axes=new_axes, **options)

    def result(self, blocks: Array, position: int, meta: TensorMeta, is_widened: bool) -> Array:
        dtype = FLOAT32 if is_widened and meta.dtype in HALVES else meta.dtype
        sizes, summed = self._sizes(meta.shape), self.summed_axes(meta.shape)
        chunks: list[Shape] = [(sizes.get(axis, 1),) for axis in self._axes]
        for axis in self._split:
            chunks[axis] = (1,) * len(self._chunks[axis]) if axis in summed else self._chunks[axis]
        like = self._meta(dtype)
        array = blocks.map_blocks(itemgetter(position), chunks=tuple(chunks), meta=like)
        if summed:
            array = da.reduction(array, _total, _total, summed, True, dtype, meta=array._meta)
        if dtype != meta.dtype:
            array = array.map_blocks(partial(_cast, meta.dtype), meta=self._meta(meta.dtype))
        missing = self.missing_axes(meta.shape)
        kept = tuple(0 if axis in missing else slice(None) for axis in self._axes)
        return array[kept] if missing else array

    def _sizes(self, shape: Shape) -> dict[int, int]:
        """A tensor's size along each of the call's axes that it has."""
        axes = self._axes[len(self._axes) - len(shape) :]
        if self._reduced and axes != self._axes:
            axes = tuple(axis for axis in self._axes if axis not in self._reduced)
        return dict(zip(axes, shape, strict=True))

    def _meta(self, dtype: DType) -> Array:
        return meta_like(self._operands[::2], dtype, len(self._axes))


def _structure(plan: Plan, rank: int) -> tuple[Axes, Axes]:
    """The axes that the forward op removes, and those that a block must hold whole."""
    op = plan.op
    attributes = op.named_attributes(plan.attributes)
    family, every = op.root.name, tuple(range(rank))
    if is_elementwise(op) or family == "cast" or not rank:
        return (), ()
    if is_rowwise(op):
        return (), (attributes.get("axis", -1) % rank,)
    if op.root.infer_meta == CROSS_ENTROPY_RULE:
        return every[-1:], every[-1:]
    if family == "sum":
        return tuple(axis % rank for axis in attributes["axis"] or every), ()
    return (), every  # nothing is known of which elements a user's op combines


def _can_widen(plan: Plan) -> bool:
    key = plan.kernel.key
    others = plan.op.kernel_table.items()
    return plan.dtype not in HALVES or any(
        (k.backend, k.dtype, kernel.source) == (key.backend, "float32", plan.kernel.source)
        for k, kernel in others
    )


def _total(block: Array, axis: Axes, keepdims: bool) -> Array:
    return by_name.call("sum", block, axis, keepdims)


def _cast(dtype: DType, block: Array) -> Array:
    return by_name.call("cast", block, dtype)
