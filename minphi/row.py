"""What an `@minphi.rowwise` formula may ask of the row that its element is in.

Each stands for a node of the formula's graph, so none can be called from Python.
"""

from typing import Any, NoReturn

__all__ = ["index", "length", "max", "mean", "min", "sum"]


def sum(x: float) -> Any:
    """The sum of x over the row. Bools and integers give an integer."""
    _refuse("sum")


def mean(x: float) -> float:
    """The mean of x over the row, which is NaN for an empty one."""
    _refuse("mean")


def max(x: float) -> Any:
    """The largest x in the row, or NaN if any is. A tie splits the gradient evenly."""
    _refuse("max")


def min(x: float) -> Any:
    """The smallest x in the row, or NaN if any is. A tie splits the gradient evenly."""
    _refuse("min")


def index() -> int:
    """The element's place in the row, from 0."""
    _refuse("index")


def length() -> int:
    _refuse("length")


def _refuse(name: str) -> NoReturn:
    raise TypeError(f"row.{name}: there is no row here; call it inside an @minphi.rowwise formula")
