"""Printing. Text from users or libraries is never read as markup."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from minphi.core.text import printable


def console() -> Console:
    width = None if sys.stdout.isatty() else 240  # a pipe should get whole rows
    return Console(markup=False, emoji=False, highlight=False, width=width)


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]], numbers: bool = False) -> None:
    """With `numbers`, every column after the first is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column, header in enumerate(head):
        table.add_column(header, justify="right" if numbers and column else "left", overflow="fold")
    for row in rows:
        table.add_row(*("\n".join(map(printable, cell.split("\n"))) for cell in row))
    console().print(table)
