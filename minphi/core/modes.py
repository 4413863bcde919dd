"""What `prefer` and `check_numerics` have set for this thread or task."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Mode(NamedTuple):
    """It is part of a call's key, so calls outside it stay bound and pay nothing."""

    preferred: tuple[tuple[str, str], ...] = ()  # an op's name, and its kernel's
    checks_numerics: bool = False


_mode: ContextVar[Mode | None] = ContextVar("minphi_mode", default=None)
current_mode = _mode.get
# By thread, innermost last, for a library that goes on with a caller's work in a thread of its own.
in_use: dict[int, list[Mode | None]] = {}


@contextmanager
def using(mode: Mode | None) -> Iterator[None]:
    token, thread = _mode.set(mode), threading.get_ident()
    (entered := in_use.setdefault(thread, [])).append(mode)
    try:
        yield
    finally:
        del entered[~entered[::-1].index(mode)]  # tasks may leave in any order
        if not entered:
            in_use.pop(thread, None)
        _mode.reset(token)


def checks_numerics() -> bool:
    return bool((mode := current_mode()) and mode.checks_numerics)
