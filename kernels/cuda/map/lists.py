"""Runs a list of elementwise loops in a few GPU launches.

The items are described in the kernel's parameters, which a CUDA graph copies. So a launch needs no
memory that would have to outlive it. Each block finds its item by bisection.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minphi.backends.cuda.backend import CudaBackend
from minphi.backends.cuda.launch import MAX_PARAMETER_BYTES, Launcher, launcher
from minphi.core.dtypes import DType
from minphi.core.kernel import ListItem, ListLaunch
from minphi.kernels.compile.cuda import load_cubin
from minphi.kernels.cuda.map.tiling import THREADS
from minphi.kernels.cuda.map.variants import (
    NARROW_LIMIT,
    SAME,
    VECTOR,
    GpuVariant,
    is_costly,
    widest_pack,
)
from minphi.kernels.plan.loops import Loop, Positions
from minphi.kernels.plan.spaces import count, divisor_words

BUILDER = "minphi.kernels.cuda.map.list_code:build"
_MOST_STRIDED = 1 << 22  # elements, beyond which a launch of its own costs less than lost vectors
_PAST_THE_END = (1 << 31) - 1


class ListVariant(NamedTuple):
    """Dense items have packs, and one dimension whose strides are known. Others have neither."""

    loop: GpuVariant
    shared: tuple[int, ...]  # the numbers that are the same for every item

    @property
    def own(self) -> list[int]:
        return [n for n in range(len(self.loop.access)) if n not in self.shared]

    @property
    def is_dense(self) -> bool:
        return self.loop.width > 1

    @property
    def tile(self) -> int:
        """The elements of a block."""
        return THREADS * self.loop.unroll * self.loop.width


@lru_cache(maxsize=256)
def table_type(variant: ListVariant) -> DType:
    """The kernel's one parameter. An item's words are its size, and then any `divisor_words`."""
    loop, shared, own = variant.loop, len(variant.shared), len(variant.own)
    words = 1 if variant.is_dense else 1 + loop.ranks[1] * (3 + len(loop.access))
    items = (MAX_PARAMETER_BYTES - 8 * shared) // (8 * own + 4 * words + 4)
    fields = [
        ("shared", np.uint64, (shared,)),
        ("operands", np.uint64, (own, items)),
        ("first_blocks", np.uint32, (items,)),
        ("words", np.uint32, (items, words)),
    ]
    return np.dtype(fields, align=True)


def plan_variant(loop: Loop, differs: Sequence[bool]) -> ListVariant | None:
    body, space = loop.body, loop.swept
    moves = tuple([not operand.by_value for operand in body.operands])
    reach = max([sum([size * abs(steps[n]) for size, steps in space]) for n in range(len(moves))])
    is_dense = len(space) == 1 and {*loop.inner.strides} <= {0, 1}
    if reach >= NARROW_LIMIT or (count(space) > _MOST_STRIDED and not is_dense):
        return None
    width, unroll, access = 1, 2 if is_costly(body) else 4, (SAME,) * len(moves)
    if is_dense:
        width, moves = widest_pack(loop), tuple(map(bool, loop.inner.strides))
        access = tuple([VECTOR if flag else SAME for flag in moves])
        # More packs than a plain kernel has, to repay the search.
        unroll //= 1 + (sum(moves[: body.inputs.stop]) > 2)
    packs = GpuVariant(
        body, width, unroll, access, moves, (0, len(space)), False, False, 32, None, 0, ()
    )
    numbers = [n for n in body.inputs if body.operands[n].by_value]
    variant = ListVariant(packs, tuple([n for n in numbers if not differs[loop.positions[n]]]))
    return variant if table_type(variant)["first_blocks"].shape[0] > 0 else None


def plan_item(loop: Loop, differs: Sequence[bool], backend: CudaBackend) -> ListItem | None:
    """`differs` says of each of the launch's inputs whether the items have their own."""
    if not (variant := plan_variant(loop, differs)):
        return None
    cubin = load_cubin(BUILDER, variant, backend.capability, loop.body.describe("GPU"))
    dims = () if variant.is_dense else divisor_words(loop.swept, 32)
    return ListItem(_Binder(variant, loop.positions, cubin, backend), (count(loop.swept), *dims))


@dataclass(frozen=True)
class _Binder:
    variant: ListVariant
    positions: Positions
    cubin: bytes
    backend: CudaBackend

    def __call__(self, items: Sequence[ListItem]) -> ListLaunch:
        variant, room = self.variant, table_type(self.variant)["first_blocks"].shape[0]
        own, shared = ([self.positions[n] for n in ns] for ns in (variant.own, variant.shared))
        parts = [slice(start, start + room) for start in range(0, len(items), room)]
        launchers = [(part, len(items[part]), self._launcher(items[part])) for part in parts]

        def launch(arguments: Sequence[Any]) -> None:
            for part, length, run in launchers:
                values = [arguments[at] for at in shared]
                for at in own:
                    column = arguments[at]
                    values += (
                        column[part] if isinstance(column, tuple | list) else [column] * length
                    )
                run(values)

        return launch

    def _launcher(self, items: Sequence[ListItem]) -> Launcher:
        """A function of the shared numbers, and then of one operand after another of every item."""
        variant, kind, length = self.variant, table_type(self.variant), len(items)
        table, words = np.zeros((), kind), np.array([item.words for item in items], np.int64)
        blocks = -(-words[:, 0] // variant.tile)
        table["words"][:length] = words
        table["first_blocks"] = _PAST_THE_END
        table["first_blocks"][:length] = np.cumsum(blocks) - blocks
        codes, unused = variant.loop.body.struct_codes, 8 * (len(table["words"]) - length)
        layout = [codes[n] for n in variant.shared]
        layout += [f"{length}{codes[n]}{unused}x" for n in variant.own]
        constants = table.tobytes()[table["shared"].nbytes + table["operands"].nbytes :]
        grid = int(blocks.sum()), 1
        return launcher(self.backend, self.cubin, grid, THREADS, "".join(layout), constants)
