"""The operands of a list's items, as the rows of 64-bit words that either engine takes."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Columns = Sequence[tuple[str, int]]  # each operand's struct code, and its place in the arguments


def operand_rows(
    columns: Columns, arguments: Sequence[Any], items: int, rows: int
) -> NDArray[np.uint64]:
    """An argument is a value for each item, or one for all. Any rows left over are zeros."""
    words = np.zeros((rows, len(columns)), np.uint64)
    for n, (code, position) in enumerate(columns):
        values = given if isinstance(given := arguments[position], tuple | list) else (given,)
        # Ten times quicker than NumPy's own reading of Python numbers.
        words[:items, n] = np.frombuffer(struct.pack(f"{len(values)}{code}", *values), np.uint64)
    return words
