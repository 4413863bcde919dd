"""What ran, for how long, and what fallback cost.

While a profile is open, calls are bound apart, with a timer around them. So none pays otherwise.
"""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from minphi.core.backend import Backend
from minphi.core.devices import get_backend
from minphi.core.files import write_text
from minphi.core.keys import KernelKey
from minphi.core.locks import module_lock
from minphi.core.text import table
from minphi.dispatch.fallback import users_frame
from minphi.dispatch.observers import Activity, profiler

T = TypeVar("T")
_MOST_PENDING = 4096  # calls whose GPU events are alive
_open: list["Profile"] = []
_lock = module_lock()


class Event(NamedTuple):
    """One call."""

    op: str
    key: KernelKey | None  # of the kernel that ran; None for a program's conversion
    device: str  # of the results
    fallback: bool
    bytes_copied: int
    caller: str
    thread: int
    start: float  # seconds after the profile was made
    seconds: float
    kernel: str = ""  # its name, if it was given one or was handed the call
    handed_from: str = ""  # the kernel that handed this call over, whose own time includes it


class Profile:
    def __init__(self) -> None:
        self._created = time.perf_counter()
        self._events: list[Event] = []
        self._pending: deque[tuple[Event, Backend, object, object]] = deque()
        # For each device: one of its marks, and the host's time at that mark.
        self._origins: dict[Backend, tuple[object, float]] = {}

    def __enter__(self) -> Self:
        with _lock:
            if self in _open:
                raise RuntimeError("profile: this one is already open; make another to nest them")
            _open.append(self)
            profiler.observer = _timed
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _open.remove(self)
            profiler.observer = _timed if _open else None

    @property
    def events(self) -> list[Event]:
        """Every call, in order. It waits for those that are still running on a device."""
        self._settle(keep=0)
        return list(self._events)

    def table(self) -> str:
        """The totals for each op and key; each place that fell back; each named kernel."""
        events = self.events
        whole_calls = _totals([event for event in events if not event.handed_from], "op", "key")
        totals = [(e.op, e.key or "", *figures) for e, *figures in whole_calls]
        fell_back = _totals([event for event in events if event.fallback], "op", "device", "caller")
        places = [
            (e.op, e.device, n, took, copied, e.caller) for e, n, took, _, copied in fell_back
        ]
        named = _totals([event for event in events if event.kernel], "op", "kernel", "handed_from")
        kernels = [(e.op, e.kernel, n, took, e.handed_from) for e, n, took, *_ in named]
        header = ("op", "key", "calls", "time", "fallbacks", "bytes copied")
        parts = [table([header, *totals], range(2, 6))]
        if places:
            header = ("fallback", "from", "calls", "time", "bytes copied", "called at")
            parts.append(table([header, *places], range(2, 5)))
        if kernels:
            parts.append(
                table([("op", "kernel", "calls", "time", "handed over by"), *kernels], (2, 3))
            )
        return "\n\n".join(parts)

    __str__ = table

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for Perfetto or chrome://tracing: a track for each device and thread."""
        tracks: dict[tuple[str, int], int] = {}
        slices = [
            {
                "name": event.op,
                "cat": "fallback" if event.fallback else "kernel",
                "ph": "X",
                "pid": os.getpid(),
                "tid": tracks.setdefault((event.device, event.thread), len(tracks)),
                "ts": event.start * 1e6,
                "dur": event.seconds * 1e6,
                "args": {
                    "key": str(event.key),
                    "kernel": event.kernel,
                    "fallback": event.fallback,
                    "bytes_copied": event.bytes_copied,
                    "caller": event.caller,
                },
            }
            for event in self.events
        ]
        label = {"name": "thread_name", "ph": "M", "pid": os.getpid()}
        labels = [
            label | {"tid": track, "args": {"name": f"{device}, thread {thread}"}}
            for (device, thread), track in tracks.items()
        ]
        write_text(Path(path), json.dumps({"traceEvents": slices + labels}))

    def _meet(self, backend: Backend) -> None:
        if backend not in self._origins:
            backend.synchronize()
            self._origins[backend] = backend.mark(), time.perf_counter() - self._created

    def _add(self, event: Event, backend: Backend, start: object, stop: object) -> None:
        self._pending.append((event, backend, start, stop))
        if len(self._pending) > _MOST_PENDING:
            self._settle(keep=_MOST_PENDING // 2)

    def _settle(self, keep: int) -> None:
        with _lock:
            while len(self._pending) > keep:
                event, backend, start, stop = self._pending.popleft()
                origin, offset = self._origins[backend]
                began = offset + backend.seconds_between(origin, start)
                seconds = backend.seconds_between(start, stop)
                self._events.append(event._replace(start=began, seconds=seconds))


def profile() -> Profile:
    """`with profile() as p:` records the ops that every thread calls meanwhile."""
    return Profile()


def _timed(run: Callable[..., T], activity: Activity) -> Callable[..., T]:
    backend = get_backend(activity.device)

    def timed(*arguments: object) -> T:
        profiles = tuple(_open)
        if backend.is_capturing():  # nothing runs now, and an event would become part of the graph
            return run(*arguments)
        for one in profiles:
            one._meet(backend)
        frame = users_frame()[0]
        caller = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        event = Event(*activity[:5], caller, threading.get_native_id(), 0.0, 0.0, *activity[5:])
        start = backend.mark()
        result = run(*arguments)
        stop = backend.mark()
        for one in profiles:
            one._add(event, backend, start, stop)
        return result

    return timed


def _totals(events: list[Event], *fields: str) -> Iterator[tuple[Event, int, str, int, str]]:
    """Groups by `fields`, slowest first: one event, and the calls, time, fallbacks and bytes."""
    groups: dict[object, list[Event]] = {}
    for event in events:
        groups.setdefault(attrgetter(*fields)(event), []).append(event)
    timed = [(sum(event.seconds for event in group), group) for group in groups.values()]
    for seconds, group in sorted(timed, key=lambda pair: -pair[0]):
        fallbacks, copied = sum(e.fallback for e in group), sum(e.bytes_copied for e in group)
        yield group[0], len(group), f"{seconds * 1e3:,.3f} ms", fallbacks, f"{copied:,}"
