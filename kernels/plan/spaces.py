"""Index spaces: the dimensions that one flat index runs through, for several tensors at once."""

from collections.abc import Iterable
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from minphi.core.meta import Shape

if TYPE_CHECKING:
    from minphi.kernels.compile.builder_code import Expr

Word = TypeVar("Word", int, "Expr")  # a constant as it is planned, and as a kernel reads it


class Dim(NamedTuple):
    size: int
    strides: Shape  # in elements, one for each tensor

    def strides_times(self, steps: int) -> Shape:
        return tuple([steps * stride for stride in self.strides])


Space = tuple[Dim, ...]  # innermost first


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 0 else 1


def aligned_ends(sizes: Iterable[int], alignment: int) -> list[int]:
    """Of parts that follow one another, each padded to a multiple of `alignment`."""
    return list(accumulate(ceil_div(size, alignment) * alignment for size in sizes))


def count(dims: Iterable[Dim]) -> int:
    total = 1
    for dim in dims:
        total *= dim.size
    return total


def merge(dims: Iterable[Dim]) -> Space:
    """Joins neighbours that every tensor steps through as if they were one dimension."""
    merged: list[Dim] = []
    for dim in dims:
        if merged and dim.strides == merged[-1].strides_times(merged[-1].size):
            merged[-1] = Dim(merged[-1].size * dim.size, merged[-1].strides)
        else:
            merged.append(dim)
    return tuple(merged)


def divisor_words(space: Space, bits: int) -> list[int]:
    """For each dimension: its size, a multiplier and shift that divide by it, and the strides.

    All unsigned. For n below 2^(bits-1), n // size is (mulhi(n, multiplier) + n) >> shift.
    """
    words, mask = [], (1 << bits) - 1
    for size, strides in space:
        shift = (size - 1).bit_length() if size else 0
        multiplier = (1 << bits) * ((1 << shift) - size) // size + 1 if size else 0
        words += [size, multiplier, shift, *strides]
    return [word & mask for word in words]
