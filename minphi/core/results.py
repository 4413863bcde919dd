"""The named tuple that an op with several outputs returns."""

from collections import namedtuple
from functools import lru_cache
from typing import Any, TypeAlias, cast

Result: TypeAlias = tuple[object, ...]


@lru_cache(maxsize=1024)
def result_type(fields: tuple[str, ...]) -> type[Result]:
    kind = cast(Any, namedtuple)("Result", fields, rename=True)
    # The class has no importable name, so a pickle carries the fields instead.
    kind.__reduce__ = lambda self: (restore_result, (fields, tuple(self)))
    return cast(type[Result], kind)


def restore_result(fields: tuple[str, ...], values: Result) -> Result:
    """Stored pickles name this function."""
    return tuple.__new__(result_type(fields), values)
