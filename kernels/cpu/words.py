"""A CPU kernel's one argument, an array of 64-bit words, as it is packed and as it is read.

In order: the operands, the address of the call's scratch memory, a record of integers that the
kernel's planner declares, and the dimensions of its spaces. Only the first two vary between calls.
"""

import struct
from collections.abc import Callable, Sequence
from operator import mul
from typing import TypeVar

from minphi.kernels.plan.spaces import Space

Record = TypeVar("Record", bound=tuple[int, ...])
STRIDES = 1  # a dimension's words are its size and, from here, each operand's stride in bytes


def word_positions(record: Callable[..., Record], operands: int) -> tuple[int, Record, int]:
    """Of the scratch address, of each field (read as `words[at.field]`), and of the dimensions."""
    dims = operands + 1 + len(record.__annotations__)
    return operands, record(*range(operands + 1, dims)), dims


def call_packer(codes: str) -> Callable[..., bytes]:
    """Packs the operands, given their struct codes, and the scratch address."""
    return struct.Struct(codes + "Q").pack


def pack_constants(record: tuple[int, ...], space: Space, itemsizes: Sequence[int]) -> bytes:
    words = list(record)
    for size, strides in space:
        words += size, *map(mul, itemsizes, strides)
    return struct.pack(f"{len(words)}q", *words)
