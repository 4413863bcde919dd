"""Chooses the GPU kernel for a loop. Pure arithmetic: it needs no GPU.

A thread handles packs of `width` consecutive elements, `unroll` packs at a time. Where rows do not
hold whole aligned packs, they are ragged: a row's packs start at its first aligned element, and
the few elements at its edges are taken singly.
"""

from enum import StrEnum
from functools import lru_cache
from typing import Generic, NamedTuple

from minphi.kernels.plan.body import Body
from minphi.kernels.plan.loops import Loop
from minphi.kernels.plan.spaces import Dim, Space, Word, ceil_div, ceil_power_of_two, count

PACK_BYTES, SECTOR_BYTES, WARP = 16, 32, 32
SHORT_ROW = 64
WIDEST_PACK = 8
_RAGGED_ROW = 256  # in a shorter row, the edges cost more than the vectors save
_LONG_FUNCTIONS = frozenset({"pow", "erfc", "gamma", "lgamma", "sin", "cos", "tan"})
_COSTLY_FUNCTIONS = _LONG_FUNCTIONS | {"erf"}
NARROW_LIMIT = 1 << 30  # leaves 32-bit indices room to overshoot the end


class Access(StrEnum):
    """How a thread reaches one operand's share of a pack."""

    VECTOR = "one aligned access"
    UNALIGNED = "consecutive, but unaligned"
    SAME = "one value serves the pack"
    SCATTERED = "each element is located by itself"


VECTOR, UNALIGNED, SAME, SCATTERED = Access


class GpuVariant(NamedTuple):
    """All that the machine code depends on. Sizes and strides are run-time arguments."""

    body: Body
    width: int
    unroll: int
    access: tuple[Access, ...]
    swept_moves: tuple[bool, ...]  # False for an operand that a thread can load once
    ranks: tuple[int, int]  # of the kept and the swept space
    by_columns: bool  # packs run along the kept space
    short_rows: bool  # the swept space is then the whole loop
    index_bits: int
    aligned_to: int | None  # in ragged rows, the operand whose packs are aligned
    group: int  # the threads that add up a piece of a row, where there are row sums
    streamed: tuple[int, ...]  # the inputs whose unaligned packs are worth two vectors and a shift

    @property
    def is_prefetching(self) -> bool:
        """Such a sum has registers for few threads, whose arithmetic would leave memory idle."""
        return self.by_columns and self.width == WIDEST_PACK and is_costly(self.body)

    @property
    def shifted(self) -> list[int]:
        """The inputs whose loads must be told where their memory ends."""
        return [n for n in self.streamed if self.access[n] is UNALIGNED]

    def unaligned(self, operands: tuple[int, ...]) -> "GpuVariant":
        """For addresses that rule out these operands' vectors. It adds in the same order."""
        access = [UNALIGNED if n in operands else one for n, one in enumerate(self.access)]
        return self._replace(access=tuple(access))


class Sizes(NamedTuple, Generic[Word]):
    """The kernel's first constants. Then come its spaces, and the spans of the shifted inputs."""

    kept: Word
    swept: Word
    lanes: Word  # as a power of two, or for short rows the rows of a block
    row_length: Word  # before `in_packs`
    rows: Word  # in the swept space
    is_partial: Word  # whether each sum's address is that of its partial sums
    piece_stride: Word


class _Rows(NamedTuple):
    are_short: bool
    may_be_ragged: bool
    piece: int  # for row sums


def piece_length(body: Body, row_length: int) -> int:
    """What a warp holds of a row."""
    width = PACK_BYTES // max(body.dtype.itemsize, 4)
    return WARP * (1 if row_length % width else width)


def widest_pack(loop: Loop) -> int:
    body, strides = loop.body, loop.inner.strides
    moving = [body.itemsizes[n] for n in range(body.outputs.stop) if strides[n]]
    # Packs of eight need too many registers where there is much else to do.
    return min(PACK_BYTES // max(moving or [PACK_BYTES]), WIDEST_PACK // (1 + _is_long(body)))


def is_costly(body: Body) -> bool:
    return not _COSTLY_FUNCTIONS.isdisjoint(body.calls)


def _is_long(body: Body) -> bool:
    return not _LONG_FUNCTIONS.isdisjoint(body.calls)


def plan_variant(loop: Loop) -> GpuVariant:
    body, _, lead, kept, swept, by_columns = loop[:6]
    is_along_rows, length = bool(kept) and not by_columns and len(swept) == 1, loop.inner.size
    if short_rows := is_along_rows and 1 < length <= SHORT_ROW:
        kept, swept = (), swept + kept
    reach, piece = [0] * len(body.operands), 0
    for size, strides in kept + swept:
        for n, stride in enumerate(strides):
            reach[n] += size * abs(stride)
    if body.row_sums:
        piece = min(piece_length(body, length), ceil_power_of_two(length))
        reach.append(2 * count(kept + swept))  # with padding, and all the pieces' sums
    index_bits = 32 if max(*reach, count(kept), count(swept)) < NARROW_LIMIT else 64
    is_long = not by_columns and length >= _RAGGED_ROW
    pattern = Loop(body, (), lead, _pattern(kept), _pattern(swept), by_columns)
    rows = _Rows(short_rows, is_long, piece)
    return _variant(pattern, (len(loop.kept), len(swept)), rows, index_bits)


def _pattern(space: Space) -> Space:
    """Of the outermost size, packs depend only on the remainder. So a new batch size is no work."""
    return space and (*space[:-1], Dim(space[-1].size % WIDEST_PACK, space[-1].strides))


@lru_cache(maxsize=1024)
def _variant(loop: Loop, ranks: tuple[int, int], rows: _Rows, index_bits: int) -> GpuVariant:
    body, _, lead, _, swept, by_columns = loop[:6]
    widest = min(widest_pack(loop), WIDEST_PACK // (1 + rows.are_short))
    width = widest
    while width > 1 and _access(loop, lead, width) is not VECTOR:
        width //= 2
    if rows.piece:  # its packs lie within rows, and a warp holds a piece
        width = max(width if not loop.inner.size % width else 1, rows.piece // WARP)
    is_ragged = rows.may_be_ragged and widest > 1 and _loses_vectors(loop, width, widest)
    width = widest if is_ragged else width
    access = tuple(
        (_ragged_access if is_ragged else _access)(loop, n, width)
        for n in range(len(body.operands))
    )
    moves = tuple(map(any, zip(*[dim.strides for dim in swept], strict=True)))
    # Shifting takes arithmetic, which only pays where memory is the limit.
    streamed = [n for n in _big(loop) if n in body.inputs and width * body.itemsizes[n] >= 8]
    streamed *= width >= 4 and not is_costly(body)
    return GpuVariant(
        body, width, _unroll(loop, width, access, rows.are_short), access, moves, ranks, by_columns,
        rows.are_short, index_bits, lead if is_ragged else None, rows.piece // width,
        tuple(streamed),
    )  # fmt: skip


def _unroll(loop: Loop, width: int, access: tuple[Access, ...], has_short_rows: bool) -> int:
    """A costly formula is bound by arithmetic, so it is faster with threads that each do less."""
    body = loop.body
    has_whole_vectors = width * body.itemsizes[loop.lead] == PACK_BYTES
    if body.sums and not has_short_rows:
        # These two run as fast with half the code, and so compile sooner.
        needs_few = width == (4 if loop.inner_is_kept else WIDEST_PACK) and not body.row_sums
        return 2 if is_costly(body) or (needs_few and has_whole_vectors) else 4
    if body.calls and width == WIDEST_PACK:  # one pack's load runs under the other's arithmetic
        return 2
    if is_costly(body) or len(body.sums) > 1:  # short rows' terms must fit in shared memory
        return 1
    if width == 1:
        return 4
    if has_short_rows:
        return 2 if has_whole_vectors else 3
    # More threads beat more packs, unless a block would move little, or convert or locate much.
    streams = [n for n in _big(loop) if access[n] in (VECTOR, UNALIGNED)]
    is_enough = SCATTERED not in access and len(streams) > (2 if width == WIDEST_PACK else 1)
    return 1 if has_whole_vectors and is_enough else 2


def _big(loop: Loop) -> list[int]:
    """The inputs and outputs that are not broadcast."""
    dims = loop.kept + loop.swept
    return [n for n in range(loop.body.outputs.stop) if all(dim.strides[n] for dim in dims)]


def _loses_vectors(loop: Loop, width: int, widest: int) -> bool:
    """Whether packs that ignore the rows' ends would be narrow, or scatter a big dense operand."""
    if (strides := loop.inner.strides)[loop.lead] != 1:
        return False
    is_scattered = any(strides[n] == 1 and _access(loop, n, width) is SCATTERED for n in _big(loop))
    return width == 1 or 2 * width < widest or is_scattered


def in_packs(loop: Loop, variant: GpuVariant) -> Loop:
    """The loop as packs run through it: ragged rows lose their edges, and pieces are padded."""
    (size, strides), width = loop.inner, variant.width
    if variant.aligned_to is not None:
        return loop._replace(swept=(Dim((size - width + 1) & -width, strides), *loop.swept[1:]))
    if piece := variant.group * width:
        return loop._replace(kept=(Dim(ceil_div(size, piece) * piece, strides), *loop.kept[1:]))
    return loop


def _access(loop: Loop, operand: int, width: int) -> Access:
    along, across = (loop.kept, loop.swept) if loop.inner_is_kept else (loop.swept, loop.kept)
    if width == 1:
        return SAME
    # The leading dimensions over which the operand advances by `step` for each element.
    step, run, rank = along[0].strides[operand], along[0].size, 1
    while rank < len(along) and along[rank].strides[operand] == step * run:
        run, rank = run * along[rank].size, rank + 1
    if step not in (0, 1) or ((loop.inner_is_kept or rank < len(along)) and run % width):
        return SCATTERED
    if step == 0:
        return SAME
    if width * loop.body.itemsizes[operand] > PACK_BYTES:
        return SCATTERED
    is_aligned = all(dim.strides[operand] % width == 0 for dim in along[rank:] + across)
    return VECTOR if is_aligned else UNALIGNED


def _ragged_access(loop: Loop, operand: int, width: int) -> Access:
    if (step := loop.inner.strides[operand]) != 1:
        return SCATTERED if step else SAME
    gaps = [dim.strides[operand] - dim.strides[loop.lead] for dim in loop.kept + loop.swept]
    return UNALIGNED if any(gap % width for gap in gaps) else VECTOR
