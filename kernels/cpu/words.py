"""A CPU kernel's one argument, an array of 64-bit words, as it is packed and as it is read.

In order: the number of operands, the operands, the address of the call's scratch memory, a record
of integers that the kernel's planner declares, and the dimensions of its spaces.
"""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import mul
from typing import TypeVar

from minphi.kernels.plan.spaces import Space

Record = TypeVar("Record", bound=tuple[int, ...])
COUNT, OPERANDS = 0, 1
STRIDES = 1  # a dimension's words are its size and, from here, each operand's stride in bytes


def word_positions(record: Callable[..., Record], operands: int) -> tuple[int, Record, int]:
    """Of the scratch address, of each field (read as `words[at.field]`), and of the dimensions."""
    scratch = OPERANDS + operands
    dims = scratch + 1 + len(record.__annotations__)
    return scratch, record(*range(scratch + 1, dims)), dims


def call_packer(codes: str) -> Callable[..., bytes]:
    """Packs the operands, given their struct codes, and the scratch address."""
    return partial(struct.Struct(f"q{codes}Q").pack, len(codes))


def pack_constants(record: tuple[int, ...], space: Space, itemsizes: Sequence[int]) -> bytes:
    words = list(record)
    for size, strides in space:
        words += size, *map(mul, itemsizes, strides)
    return struct.pack(f"{len(words)}q", *words)
