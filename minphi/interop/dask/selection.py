"""A selection as a Dask graph. Each block holds whole rows, and all of their results."""

from operator import itemgetter

import dask.array as da

from minphi.core.meta import Shape, TensorMeta, chosen_axes
from minphi.core.op import Array
from minphi.dispatch.prepare import Plan
from minphi.interop.dask.chunks import in_one_piece, meta_like, unified
from minphi.interop.dask.task import BlockCall

_QUANTILES = -1  # the label of their axis; any other is labelled by its place in x


def selected(plan: Plan, arrays: dict[int, Array], task: BlockCall) -> list[Array]:
    op, x = plan.op, plan.inputs[0]
    assert x
    attributes = op.named_attributes(plan.attributes)
    every = tuple(range(len(x.shape)))
    kept = [axis for axis in every if axis not in chosen_axes(attributes["axis"], len(every))]
    has_quantile_axis = isinstance(attributes.get("q"), tuple)

    def labels(name: str, meta: TensorMeta) -> Shape:
        """Those of a tensor that is shaped like x, or else like a result."""
        first = (_QUANTILES,) * (has_quantile_axis and op.is_result_of_root(name))
        return *first, *(every if len(meta.shape) - len(first) == len(every) else kept)

    # The axes that a block holds whole differ in size, so each tensor's get labels of their own.
    pieces, indices = [], []
    for position, array in arrays.items():
        own = labels(name := op.inputs[position], plan.inputs[position] or x)
        array = da.empty_like(array) if name in plan.unread and array.size else array
        pieces.append(in_one_piece(array, [axis not in kept for axis in own]))
        indices.append(tuple([a if a in kept else (position + 1) * 100 + a for a in own]))
    pieces = unified(pieces, indices)[1]
    operands = [one for pair in zip(pieces, indices, strict=True) for one in pair]
    options = {"token": task.name, "align_arrays": False, "concatenate": True}
    like = meta_like(pieces, x.dtype, len(kept))
    blocks = da.blockwise(task, tuple(kept), *operands, meta=like, **options)

    def result(position: int, meta: TensorMeta) -> Array:
        own = labels(op.outputs[position], meta)
        sizes = {axis: n for axis, n in zip(own, meta.shape, strict=True) if axis not in kept}
        like = meta_like(pieces, meta.dtype, len(own))
        return da.blockwise(
            itemgetter(position), own, blocks, tuple(kept), new_axes=sizes, meta=like
        )

    return [meta and result(position, meta) for position, meta in enumerate(plan.outputs)]
