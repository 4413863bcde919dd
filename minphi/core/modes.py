"""What `prefer` and `check_numerics` have set for this thread or task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Mode(NamedTuple):
    """It is part of a call's key, so calls outside it stay bound and pay nothing."""

    preferred: tuple[tuple[str, str], ...] = ()  # an op's name, and its kernel's
    checks_numerics: bool = False


_mode: ContextVar[Mode | None] = ContextVar("minphi_mode", default=None)
current_mode = _mode.get
# Told of each change, by a library that goes on with a caller's work in a thread of its own.
listeners: list[Callable[[Mode | None], None]] = []
in_use: list[Mode | None] = []  # by any thread


@contextmanager
def using(mode: Mode | None) -> Iterator[None]:
    token = _mode.set(mode)
    in_use.append(mode)
    try:
        _announce()
        yield
    finally:
        _mode.reset(token)
        in_use.remove(mode)
        _announce()


def _announce() -> None:
    for listener in listeners:
        listener(_mode.get())
