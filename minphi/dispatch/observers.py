"""How a profile is told of each kernel that runs."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from minphi.core.keys import KernelKey
from minphi.dispatch.prepare import Plan

T = TypeVar("T")


class Activity(NamedTuple):
    """What an observer is told of a call."""

    op: str
    key: KernelKey | None  # of the kernel; None for a program's conversion
    device: str  # of the results
    fallback: bool
    bytes_copied: int
    kernel: str = ""  # its name, if it is one of several that can share a key
    handed_from: str = ""  # the kernel that handed the call over to it


class Observer(Protocol):
    def __call__(self, run: Callable[..., T], activity: Activity) -> Callable[..., T]: ...


class Profiler:
    """The observer is part of a call's key, so unobserved calls stay bound and pay nothing."""

    def __init__(self) -> None:
        self.observer: Observer | None = None


profiler = Profiler()


def activity_of(plan: Plan, name: str, copied: int) -> Activity:
    kernel, selection = plan.kernel, plan.selection
    before = selection.passed[-1].label if selection.passed else ""
    return Activity(
        name,
        kernel.key,
        plan.device,
        selection.is_fallback,
        copied,
        kernel.label * bool(kernel.name or before),
        before,
    )
