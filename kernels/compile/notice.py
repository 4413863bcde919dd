"""Tells a user at a terminal what a long wait is for, once, while it lasts."""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from minphi.core.text import printable

DELAY_SECONDS = 2.0
GAP_SECONDS = 1.0  # compilations that are no further apart than this are one wait


@dataclass
class _Wait:
    began: float = -math.inf
    ended: float = -math.inf  # infinite while something compiles
    is_told: bool = False


_wait = _Wait()


@contextmanager
def announced(what: str) -> Iterator[None]:
    """Call it with the compile lock held. That guards `_wait`, and keeps a fork from the timer."""
    global _wait
    if _wait.ended == math.inf or not _is_terminal():  # a part goes by the name of the whole
        yield
        return
    now = time.monotonic()
    if now - _wait.ended > GAP_SECONDS:
        _wait = _Wait(began=now)
    left = _wait.began + DELAY_SECONDS - now
    timer = threading.Timer(left, _tell, [what])
    try:
        _wait.ended = math.inf
        if left <= 0:
            _tell(what)
        elif not _wait.is_told:
            with suppress(RuntimeError):  # no thread can be had, as when Python is exiting
                timer.start()
        yield
    finally:
        _wait.ended = time.monotonic()
        timer.cancel()
        if timer.is_alive():
            timer.join()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # it is None, or closed
        return False


def _tell(what: str) -> None:
    if not _wait.is_told:
        _wait.is_told = True
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"minphi: compiling {printable(what)}\n")
            sys.stderr.flush()
