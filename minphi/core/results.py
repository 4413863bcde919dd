"""The named tuple that an op with several outputs returns."""

from collections import namedtuple
from functools import lru_cache
from typing import TypeAlias

Result: TypeAlias = tuple[object, ...]


@lru_cache(maxsize=1024)
def result_type(fields: tuple[str, ...]) -> type[Result]:
    kind: type[Result] = namedtuple("Result", fields, rename=True)  # type: ignore[misc]
    # The class has no importable name, so a pickle carries the fields instead.
    kind.__reduce__ = lambda self: (restore_result, (fields, tuple(self)))  # type: ignore[assignment, method-assign, misc]
    return kind


def restore_result(fields: tuple[str, ...], values: Result) -> Result:
    """Stored pickles name this function."""
    return result_type(fields)(*values)
