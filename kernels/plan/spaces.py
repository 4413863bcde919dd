"""Index spaces: the dimensions that one flat index runs through, for several tensors at once."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minphi.core.meta import Shape


class Dim(NamedTuple):
    size: int
    strides: Shape  # in elements, one for each tensor


Space = tuple[Dim, ...]  # innermost first


def count(space: Space) -> int:
    return math.prod(dim.size for dim in space)


def merge(dims: Iterable[Dim]) -> Space:
    """Joins neighbours that every tensor steps through as if they were one dimension."""
    merged: list[Dim] = []
    for dim in dims:
        if merged and dim.strides == tuple(s * merged[-1].size for s in merged[-1].strides):
            merged[-1] = Dim(merged[-1].size * dim.size, merged[-1].strides)
        else:
            merged.append(dim)
    return tuple(merged)


def space_words(space: Space, itemsizes: Sequence[int]) -> list[int]:
    """The rank, then for each dimension its size and every tensor's stride in bytes."""
    words = [len(space)]
    for size, strides in space:
        words += [
            size,
            *(step * itemsize for step, itemsize in zip(strides, itemsizes, strict=True)),
        ]
    return words


def divisor_words(space: Space, bits: int) -> list[int]:
    """For each dimension: its size, a multiplier and shift that divide by it, and the strides.

    All unsigned. For n below 2^(bits-1), n // size is (mulhi(n, multiplier) + n) >> shift.
    """
    words = []
    for size, strides in space:
        shift = max(size - 1, 0).bit_length()
        multiplier = (1 << bits) * ((1 << shift) - size) // size + 1 if size else 0
        words += [size, multiplier, shift, *strides]
    return [word % (1 << bits) for word in words]
