"""What happens when a call falls back to the CPU."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import FrameType

from minphi.core.backend import Backend
from minphi.core.errors import FallbackWarning
from minphi.core.keys import KernelKey
from minphi.core.selection import Selection

_POLICIES = ("allow", "warn", "error")
_policy: ContextVar[str | None] = ContextVar("minphi_fallback", default=None)
_warned: set[tuple[str, KernelKey]] = set()


def fallback(policy: str) -> AbstractContextManager[None]:
    """Sets the fallback policy, "allow", "warn" or "error", for this thread or task."""
    return _using(_checked(policy, "fallback: policy"))


def current_policy() -> str:
    return _policy.get() or _checked(os.environ.get("MINPHI_FALLBACK") or "warn", "MINPHI_FALLBACK")


def permit_fallback(selection: Selection, backend: Backend | None = None) -> None:
    """Raises or warns, as the policy says, before a fallback runs."""
    op, key, policy = selection.op, selection.key, current_policy()
    register = f"register a {key.backend} kernel for {key.dtype}"
    if policy == "error":
        raise selection.not_found(
            'off (the policy is "error")', f'{register}, or use minphi.fallback("allow")'
        )
    if backend and backend.is_capturing():
        raise selection.not_found(
            "off during graph capture", f"{register}, or call the op outside the capture"
        )
    if policy == "warn" and (op, key) not in _warned:
        warnings.warn(
            f"{op}: no kernel for {key}, so it runs on the CPU, with copies both ways; "
            f'{register}, or silence this with minphi.fallback("allow")',
            FallbackWarning,
            stacklevel=users_frame()[1],
        )
        _warned.add((op, key))


@contextmanager
def _using(policy: str) -> Iterator[None]:
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def _checked(policy: object, where: str) -> str:
    if not isinstance(policy, str) or policy.lower() not in _POLICIES:
        raise ValueError(f"{where}={policy!r} is not valid; use one of {', '.join(_POLICIES)}")
    return policy.lower()


def users_frame() -> tuple[FrameType, int]:
    """The nearest caller outside minphi and generated code, and how many levels up it is."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and (
        str(frame.f_globals.get("__name__")).partition(".")[0] == "minphi"
        or "_MINPHI_FORMAT" in frame.f_globals
    ):
        frame, level = frame.f_back, level + 1
    return frame, level
