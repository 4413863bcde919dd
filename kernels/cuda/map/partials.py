"""Sums that take a second launch, which adds up partial sums in a fixed order.

Blocks that share outputs each write partial sums. So does a sum down odd-length rows, which takes
several rows as one: together they hold whole aligned packs.
"""

from typing import NamedTuple

from minphi.kernels.cuda.map.variants import plan_variant, widest_pack
from minphi.kernels.plan.body import SUM, Operand, adding_body, body_of
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import Dim, Space, count, merge

_LEAST_JOINED_BYTES = 8 << 20  # less does not repay the launches
_LEAST_JOINED_ROWS = 256  # fewer would make the partial sums large


class Joined(NamedTuple):
    loop: Loop  # whose second kept dimension runs through the rows that are taken as one
    rest: Loop | None  # the rows left over. Its sums are the last arguments, in the sums' dtype
    skipped: int  # the rows before those


def join_rows(loop: Loop) -> Joined | None:
    body, down = loop.body, loop.swept[0]
    if not loop.inner_is_kept or body.row_sums or down.size < _LEAST_JOINED_ROWS:
        return None
    if count(loop.kept + loop.swept) * body.itemsizes[loop.lead] < _LEAST_JOINED_BYTES:
        return None
    width, (columns, *outer) = widest_pack(loop), loop.kept
    groups, left = divmod(down.size, width)
    kept = columns, Dim(width, down.strides), *outer
    joined = loop._replace(
        kept=kept, swept=(Dim(groups, down.strides_times(width)), *loop.swept[1:])
    )
    if plan_variant(joined).width < width or (left and len(loop.kept + loop.swept) > 2):
        return None
    if (plain := plan_variant(loop).width) > 1 and 2 * plain >= width:
        return None
    if not left:
        return Joined(joined, None, 0)
    first, sums = body.sums.start, len(body.sums)
    partial = [body.operands[n]._replace(dtype=body.dtype) for n in body.sums]
    rest = loop._replace(
        body=body_of(body.formula, (*body.operands[:first], *partial)),
        positions=(*loop.positions[:first], *range(-sums, 0)),
        kept=(Dim(columns.size, columns.strides[:first] + (1,) * sums),),
        swept=(Dim(left, down.strides),),
    )
    return Joined(joined, rest, groups * width)


def adding_loop(loop: Loop, padded: Space, splits: int, has_rest: bool) -> Loop:
    """Adds up the partial sums, which are the last arguments: `splits` times the `padded` space."""
    body, sums, first = loop.body, len(loop.body.sums), loop.body.sums.start
    dims, step = [], 1
    for (size, strides), room in zip(loop.kept, padded, strict=True):
        dims.append(Dim(size, (step,) * sums + strides[first:]))
        step *= room.size
    dims.append(Dim(splits, (step,) * sums + (0,) * sums))
    kept = merge(dim for dim in dims if dim.strides[-1])
    inner, *outer = merge(dim for dim in dims if not dim.strides[-1])
    swept = Dim(inner.size + has_rest, inner.strides), *outer
    outputs = [Operand(body.operands[n].dtype, SUM, k) for k, n in enumerate(body.sums)]
    positions = *range(-sums, 0), *loop.positions[first:]
    return Loop(adding_body(body.dtype, tuple(outputs)), positions, 0, kept, swept, bool(kept))
