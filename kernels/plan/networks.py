"""Sorting networks."""

from functools import lru_cache


@lru_cache(maxsize=64)
def comparators(length: int) -> tuple[tuple[int, int], ...]:
    """Batcher's merge exchange (Knuth's algorithm 5.2.2M). Each pair's lesser key goes first."""
    pairs, top = list[tuple[int, int]](), 1 << (length - 1).bit_length() >> 1
    bit = top
    while bit:
        span, wanted, gap = top, 0, bit
        while gap:
            pairs += [(i, i + gap) for i in range(length - gap) if i & bit == wanted]
            span, wanted, gap = span >> 1, bit, span - bit
        bit >>= 1
    return tuple(pairs)
