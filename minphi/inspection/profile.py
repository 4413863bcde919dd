"""What ran, for how long, and what fallback cost.

While a profile is open, calls are bound apart, with a timer around them. So none pays otherwise.
"""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from minphi.core.backend import Backend
from minphi.core.devices import get_backend
from minphi.core.files import write_text
from minphi.core.keys import KernelKey
from minphi.core.text import table
from minphi.dispatch.fallback import users_frame
from minphi.dispatch.instruments import Activity, profiler

T = TypeVar("T")
_MOST_PENDING = 4096  # calls whose GPU events are alive
_open: list["Profile"] = []
_lock = threading.RLock()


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
        """The totals for each op and kernel key, then each place that fell back."""
        events = self.events
        totals = [
            (
                group[0].op,
                group[0].key or "",
                len(group),
                _time(group),
                sum(e.fallback for e in group),
                _bytes(group),
            )
            for group in _grouped(events, lambda e: (e.op, e.key))
        ]
        text = table(
            [("op", "key", "calls", "time", "fallbacks", "bytes copied"), *totals], range(2, 6)
        )
        fallbacks = [
            (group[0].op, group[0].device, len(group), _time(group), _bytes(group), group[0].caller)
            for group in _grouped(
                [e for e in events if e.fallback], lambda e: (e.op, e.device, e.caller)
            )
        ]
        header = ("fallback", "from", "calls", "time", "bytes copied", "called at")
        return f"{text}\n\n{table([header, *fallbacks], range(2, 5))}" if fallbacks else text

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
        event = Event(*activity, caller, threading.get_native_id(), 0.0, 0.0)
        start = backend.mark()
        result = run(*arguments)
        stop = backend.mark()
        for one in profiles:
            one._add(event, backend, start, stop)
        return result

    return timed


def _grouped(events: Iterable[Event], key: Callable[[Event], Hashable]) -> list[list[Event]]:
    """The slowest group first."""
    groups: dict[Hashable, list[Event]] = {}
    for event in events:
        groups.setdefault(key(event), []).append(event)
    return sorted(groups.values(), key=lambda group: -sum(event.seconds for event in group))


def _time(events: list[Event]) -> str:
    return f"{sum(event.seconds for event in events) * 1e3:,.3f} ms"


def _bytes(events: list[Event]) -> str:
    return f"{sum(event.bytes_copied for event in events):,}"
