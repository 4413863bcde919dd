"""Plain tables, for the reports that are returned as strings."""

import operator
from collections.abc import Collection, Sequence


def printable(text: object) -> str:
    """Users' text, with no character left that could break a row or steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(rows: Sequence[Sequence[object]], numbers: Collection[int] = (), indent: str = "") -> str:
    """The columns in `numbers` are aligned right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.rjust if i in numbers else str.ljust for i in range(len(widths))]
    lines = ("  ".join(map(operator.call, aligns, row, widths)) for row in cells)
    return "\n".join(indent + line.rstrip() for line in lines)
