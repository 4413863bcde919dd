"""Plans how the CPU engine copies awkward inputs into dense blocks, on which it can use SIMD.

An input is awkward if it is strided, or if rows are so short that a block spans several and the
input does not run straight through them. A table gives each element's offset within a block.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minphi.kernels.plan.loops import Body, Loop
from minphi.kernels.plan.spaces import Dim, Space, count

COLUMN_TILE = 1024  # sums that a column task keeps in L1 at once, and the largest block
_BLOCK = 256
_MOST_OPERANDS = 63  # the bits of a word
SHORT_ROW = 128
LONG_FUNCTIONS = frozenset({"pow", "exp", "log", "tanh"})
# Starting a row, and its end that fills no vector, take as long as copying this many elements.
_ROW_COST, _HALF_ROW_COST, _LONG_ROW_COST = 12, 40, 400


class Gathering(NamedTuple):
    inputs: int  # a bit for each operand that is gathered
    block: int  # elements, or for column sums the rows of a block
    offsets: NDArray[np.int64]  # for each operand: how often its elements repeat, then byte offsets


_NONE = Gathering(0, 1, np.zeros((0, 0), np.int64))


def runs_without_simd(loop: Loop) -> bool:
    """True for a strided output, and for a cheap formula that has no dense input."""
    inner, operands = (loop.kept if loop.inner_is_kept else loop.swept)[:1], loop.body.operands
    steps = {
        step for step, one in zip(inner[0].strides, operands, strict=True) if one.result is None
    }
    is_strided = 1 not in steps and steps != {0}
    is_cheap = _row_cost(loop.body) == _ROW_COST
    return (
        not _writes_densely(loop, inner)
        or (is_strided and is_cheap)
        or len(operands) > _MOST_OPERANDS
    )


def _row_cost(body: Body) -> int:
    if body.calls_any(LONG_FUNCTIONS):
        return _LONG_ROW_COST
    return _HALF_ROW_COST if any(one.dtype.itemsize <= 2 for one in body.operands) else _ROW_COST


def plan_gathering(loop: Loop) -> tuple[Loop, Gathering]:
    """For plain work and row sums, the new loop's innermost dimension runs through whole blocks.

    A gathered operand's stride there is from one block to the next.
    """
    if runs_without_simd(loop):
        return loop, _NONE
    if loop.inner_is_kept:
        return loop, _down_columns(loop)
    depth, swept = 1, loop.swept
    while depth < len(swept) and _is_worth_joining(loop, swept[: depth + 1]):
        depth += 1
    *whole, last = swept[:depth]
    rows = min(_BLOCK // count(tuple(whole)), last.size)
    gathering = _gathering(loop, (*whole, last._replace(size=rows)))
    if gathering is _NONE:
        return loop, _NONE
    strides = tuple(
        rows * outer if gathering.inputs >> n & 1 else inner
        for n, (inner, outer) in enumerate(zip(swept[0].strides, last.strides, strict=True))
    )
    return replace(loop, swept=(Dim(count(swept[:depth]), strides), *swept[depth:])), gathering


def _down_columns(loop: Loop) -> Gathering:
    columns, rows = loop.kept[0], loop.swept[0]
    block = (columns._replace(size=min(columns.size, COLUMN_TILE)),)
    folded = (columns, rows._replace(size=min(_BLOCK // columns.size, rows.size // 2)))
    if folded[1].size > 1 and _is_worth_joining(loop, folded):
        return _gathering(loop, folded)._replace(block=folded[1].size)
    return _gathering(loop, block)._replace(block=1)


def _is_worth_joining(loop: Loop, block: Space) -> bool:
    """Whether rows should span the last of these dimensions too."""
    body, length = loop.body, count(block[:-1])
    if not 0 < length < SHORT_ROW or not _writes_densely(loop, block):
        return False

    def copied(block: Space) -> int:
        """An input that repeats from block to block is copied once, and filling rows is cheap."""
        inputs = [n for n, operand in enumerate(body.operands) if operand.result is None]
        return sum(
            bool(block[0].strides[n] and block[-1].strides[n]) and not _is_dense(block, n)
            for n in inputs
        )

    return length * (copied(block) - copied(block[:-1])) <= _row_cost(body) * (1 + body.sums)


def _gathering(loop: Loop, block: Space) -> Gathering:
    operands = loop.body.operands
    inputs = [n for n, one in enumerate(operands) if one.result is None and not one.by_value]
    if not count(block) or (len(block) == 1 and all(block[0].strides[n] in (0, 1) for n in inputs)):
        return _NONE
    offsets = np.zeros((len(operands), 1), np.int64)
    for size, strides in block:
        steps = np.array([s * one.dtype.itemsize for s, one in zip(strides, operands, strict=True)])
        offsets = (steps[:, None, None] * np.arange(size)[:, None] + offsets[:, None]).reshape(
            len(operands), -1
        )
    repeats = [[1 if stride else block[0].size] for stride in block[0].strides]
    offsets = np.hstack([repeats, offsets])
    return Gathering(sum(1 << n for n in inputs if not _is_dense(block, n)), count(block), offsets)


def _writes_densely(loop: Loop, block: Space) -> bool:
    operands = enumerate(loop.body.operands)
    return all(
        _is_dense(block, n) for n, one in operands if one.result is not None and not one.summed
    )


def _is_dense(block: Space, operand: int) -> bool:
    return all(dim.strides[operand] == count(block[:axis]) for axis, dim in enumerate(block))
