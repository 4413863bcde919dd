"""Plans how the CPU engine copies awkward inputs into dense blocks, on which it can use SIMD.

An input is awkward if it is strided, or if rows are so short that a block spans several and the
input does not run straight through them. A table gives each element's offset within a block.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minphi.core.meta import Shape
from minphi.kernels.plan.body import Body
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import Dim, Space, count

COLUMN_TILE = 1024  # sums that a column task keeps in L1 at once, and the largest block
_BLOCK = 256  # a longer copy would stall the stream from memory; a reused one may be double
_MOST_OPERANDS = 63  # the bits of a word
SHORT_ROW = 128
_TRIGONOMETRY = "sin cos tan tan2 sinh cosh tanh"
_LONG = "pow power exp exp2 expm1 log log2 log10 log1p erf erfc hypot"
LONG_FUNCTIONS = frozenset(
    _LONG.split() + [arc + name for arc in ("", "a", "arc") for name in _TRIGONOMETRY.split()]
)
# Starting a row, and its end that fills no vector, take as long as copying this many elements.
_ROW_COST, _HALF_ROW_COST, _LONG_ROW_COST = 12, 32, 400
_INDICES = np.arange(COLUMN_TILE, dtype=np.int64)


class Gathering(NamedTuple):
    inputs: int  # a bit for each operand that is gathered
    block: int  # elements, or for column sums the rows of a block
    pitch: int  # the words of the table for each input
    table: bytes  # for each input: how often its elements repeat, then their byte offsets


NO_GATHERING = Gathering(0, 1, 0, b"")


def runs_without_simd(loop: Loop) -> bool:
    """True for a strided output, and for a cheap formula that has no dense input."""
    body, strides = loop.body, loop.inner.strides
    inputs, outputs = strides[: body.inputs.stop], strides[body.outputs.start : body.outputs.stop]
    if 1 not in inputs and any(inputs) and _row_cost(body) == _ROW_COST:
        return True
    return outputs.count(1) < len(outputs) or len(strides) > _MOST_OPERANDS


def _row_cost(body: Body) -> int:
    if not LONG_FUNCTIONS.isdisjoint(body.calls):
        return _LONG_ROW_COST
    return _HALF_ROW_COST if min(body.itemsizes) <= 2 else _ROW_COST


def plan_gathering(loop: Loop) -> tuple[Loop, Gathering]:
    """For plain work and row sums, the new loop's innermost dimension runs through whole blocks.

    A gathered operand's stride there is from one block to the next.
    """
    if loop.inner_is_kept:
        return loop, _down_columns(loop)
    depth, body, swept = 1, loop.body, loop.swept
    if len(swept) == 1 and {0, 1}.issuperset(swept[0].strides):
        return loop, NO_GATHERING
    while depth < len(swept) and _is_worth_joining(body, swept[:depth], swept[depth].strides):
        depth += 1
    *whole, last = swept[:depth]
    rows = min(_block(body, swept[:depth]) // count(whole), last.size)
    gathering = _gathering(body, (*whole, Dim(rows, last.strides)))
    if gathering is NO_GATHERING:
        return loop, gathering
    strides = [
        rows * last.strides[n] if gathering.inputs >> n & 1 else inner
        for n, inner in enumerate(swept[0].strides)
    ]
    swept = (Dim(count(swept[:depth]), tuple(strides)), *swept[depth:])
    return Loop(body, loop.positions, loop.lead, loop.kept, swept, False), gathering


def _down_columns(loop: Loop) -> Gathering:
    body, columns, down = loop.body, loop.kept[0], loop.swept[0]
    # Each element of a block has a total to clear and add up, which a short sum does not repay.
    is_tall = count(loop.swept) * columns.size >= 128 * _BLOCK
    block = _block(body, (columns, down)) if is_tall else _BLOCK
    rows = min(block // columns.size, down.size // 2)
    if rows > 1 and not body.row_sums and _is_worth_joining(body, (columns,), down.strides):
        return _gathering(body, (columns, Dim(rows, down.strides)))._replace(block=rows)
    tile = Dim(min(columns.size, COLUMN_TILE), columns.strides)
    return _gathering(body, (tile,))._replace(block=1)


@lru_cache(maxsize=256)
def _is_worth_joining(body: Body, row: Space, strides: Shape) -> bool:
    """Whether rows should also span the next dimension, which has these strides."""
    length, block = count(row), (*row, Dim(2, strides))
    if not 0 < length < SHORT_ROW or not all(_is_dense(block, n) for n in body.outputs):
        return False
    copies = _copies(body, block) - _copies(body, row)
    return copies <= 0 or length * copies <= _row_cost(body) * (1 + bool(body.sums))


def _block(body: Body, dims: Space) -> int:
    is_reused = all(_is_dense(dims, n) or not dims[-1].strides[n] for n in body.inputs)
    return 2 * _BLOCK if is_reused else _BLOCK


def _copies(body: Body, block: Space) -> int:
    """An input that repeats from block to block is copied once, and filling rows is cheap."""
    first, last = block[0].strides, block[-1].strides
    return len([n for n in body.inputs if first[n] and last[n] and not _is_dense(block, n)])


@lru_cache(maxsize=256)  # a block's size is capped, so many shapes have the same one
def _gathering(body: Body, block: Space) -> Gathering:
    length = count(block)
    if not length or (len(block) == 1 and {0, 1}.issuperset(block[0].strides[: len(body.inputs)])):
        return NO_GATHERING
    inputs, table = 0, np.zeros((len(body.inputs), 1 + length), np.int64)
    for n in body.inputs:
        if not body.operands[n].by_value and not _is_dense(block, n):
            inputs |= 1 << n
            offsets = _INDICES[: block[0].size] * (block[0].strides[n] * body.itemsizes[n])
            for size, strides in block[1:]:
                starts = _INDICES[:size, None] * (strides[n] * body.itemsizes[n])
                offsets = (starts + offsets).ravel()
            table[n, 0], table[n, 1:] = 1 if block[0].strides[n] else block[0].size, offsets
    return Gathering(inputs, length, 1 + length, table.tobytes())


def _is_dense(block: Space, operand: int) -> bool:
    step = 1
    for size, strides in block:
        if strides[operand] != step:
            return False
        step *= size
    return True
