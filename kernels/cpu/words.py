"""A CPU kernel's one argument, an array of 64-bit words, as it is packed and as it is read.

In order: the operands, the address of the call's scratch memory, a record of integers that the
kernel's planner declares, and the dimensions of its spaces. Only the first two vary between calls.
"""

import struct
from collections.abc import Callable, Sequence
from operator import mul
from typing import Generic, TypeVar

from minphi.kernels.plan.spaces import Space

Record = TypeVar("Record", bound=tuple[int, ...])
STRIDES = 1  # a dimension's words are its size and, from here, each operand's stride in bytes


class WordLayout(Generic[Record]):
    """The position of each word. A kernel reads a field of the record as `words[at.field]`."""

    def __init__(self, record: Callable[..., Record], operands: int) -> None:
        self.scratch = operands
        self.dims = self.scratch + 1 + len(record.__annotations__)
        self.at = record(*range(self.scratch + 1, self.dims))
        self.dim_words = STRIDES + operands


def call_packer(codes: str) -> Callable[..., bytes]:
    """Packs the operands, given their struct codes, and the scratch address."""
    return struct.Struct(codes + "Q").pack


def pack_constants(record: tuple[int, ...], space: Space, itemsizes: Sequence[int]) -> bytes:
    words = list(record)
    for size, strides in space:
        words += size, *map(mul, itemsizes, strides)
    return struct.pack(f"{len(words)}q", *words)
