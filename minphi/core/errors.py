"""Exceptions and warnings."""

import difflib
from collections.abc import Iterable


class KernelNotFoundError(NotImplementedError):
    """No registered kernel can serve the call."""


class UnknownOpError(KernelNotFoundError, ValueError):
    """No op has this name."""


class DeviceError(RuntimeError):
    """A device cannot be used, or its driver reported a fault."""


class FallbackWarning(UserWarning):
    """An op ran on the CPU because its operands' device has no kernel for it."""


def suggest(name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(choices)}"
