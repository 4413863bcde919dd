"""Brings the Dask arrays of one call to the same chunks."""

import math
from collections.abc import Iterable

import dask.array as da
import numpy as np
from dask import config
from dask.utils import parse_bytes

from minphi.core.dtypes import DType
from minphi.core.meta import Shape
from minphi.core.op import Array
from minphi.dispatch.libraries import is_foreign

Axes = tuple[int, ...]


def unified(arrays: list[Array], axes: list[Axes]) -> tuple[dict[int, Shape], list[Array]]:
    """As `unify_chunks`, which does not take the arrays of Dask's `array.query-planning`."""
    offered: dict[int, set[Shape]] = {}
    for array, own in zip(arrays, axes, strict=True):
        for axis, sizes in zip(own, array.chunks, strict=True):
            offered.setdefault(axis, set()).add(sizes)
    chunks = {axis: da.core.common_blockdim(one - {(1,)} or one) for axis, one in offered.items()}
    pieces = []
    for array, own in zip(arrays, axes, strict=True):
        wanted = tuple(chunks[a] if n > 1 else (n,) for a, n in zip(own, array.shape, strict=True))
        pieces.append(array if wanted == array.chunks else array.rechunk(wanted))
    return chunks, pieces


def in_one_piece(array: Array, is_whole: list[bool]) -> Array:
    """One chunk along some axes. The others shrink, so that a block still fits in memory."""
    if all(count == 1 for count, whole in zip(array.numblocks, is_whole, strict=True) if whole):
        return array
    wanted = tuple(-1 if whole else own for whole, own in zip(is_whole, array.chunks, strict=True))
    joined = array.rechunk(wanted)
    limit = parse_bytes(config.get("array.chunk-size"))
    if math.prod(map(max, joined.chunks)) * array.dtype.itemsize <= limit:
        return joined
    return array.rechunk(tuple(-1 if whole else "auto" for whole in is_whole))


def meta_like(arrays: Iterable[Array], dtype: DType, rank: int) -> Array:
    """What Dask knows a result's blocks by: an empty array of their library's."""
    like = max((array._meta for array in arrays), key=is_foreign)
    return np.empty_like(like if is_foreign(like) else np.empty(0), dtype, shape=(0,) * rank)
