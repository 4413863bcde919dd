"""Runs a call on its library's GPU stream and allocator, in order with its other operands'."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Self

from minphi.backends.cuda.install import gpu_backend
from minphi.core.attributes import Attributes
from minphi.core.devices import backend_name
from minphi.core.errors import DeviceError
from minphi.core.op import Array, Run
from minphi.dispatch.libraries import ArrayLibrary, describe, library_of


def on_stream_of(library: ArrayLibrary, device: str, run: Run, has_little_scratch: bool) -> Run:
    """On the default stream, a little scratch may come from our own pool, which saves a switch."""
    if not (current := library.stream(device)):
        return run
    backend, scratch = gpu_backend(device), library.scratch
    thread = backend.thread

    def on_stream(operands: Sequence[Array], attributes: Attributes) -> Array:
        previous, handle = thread.stream, current()
        if has_little_scratch and not handle and not previous.handle:
            return run(operands, attributes)
        thread.stream = backend.external_stream(handle, scratch)
        try:
            return run(operands, attributes)
        finally:
            thread.stream = previous

    return on_stream


class StreamScope:
    """Imports arrays. On each GPU, the work inside goes to the library of the first array there.

    Its stream first waits for the other arrays' streams, and they wait for it afterwards.
    """

    def __init__(
        self, given: Sequence[Array], names: Iterable[str], home: ArrayLibrary | None = None
    ) -> None:
        """`home`, if given, takes the place of each device's first library."""
        self.operands = list(given)
        self.libraries: dict[str, ArrayLibrary] = {}  # for each device
        self.streams: dict[str, set[int]] = {}
        self.must_finish: set[str] = set()
        self._where = ""
        for position, (value, where) in enumerate(zip(given, names, strict=True)):
            library = library_of(value)
            if not (home or library.priority):  # a function's argument, which may be anything
                continue
            self.operands[position], stream, needs_sync = library.imported(value, where)
            if library.priority:
                device = describe(self.operands[position]).device
                self.libraries.setdefault(device, home or library)
                self.include(device, stream)
                self._where = where if library.is_foreign else self._where
                if needs_sync:
                    self.must_finish.add(device)

    def include(self, device: str, stream: int | None) -> None:
        if backend_name(device) == "GPU":
            handle = gpu_backend(device).current_stream() if stream is None else stream
            self.streams.setdefault(device, set()).add(handle)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for device, streams in self.streams.items():
                backend, library = gpu_backend(device), self.libraries[device]
                if current := library.stream(device):
                    external = backend.external_stream(current(), library.scratch)
                    stack.enter_context(backend.using(external))
                others = [stream for stream in streams if not backend.is_current(stream)]
                # Whoever replays a graph orders it against other streams.
                if (others or device in self.must_finish) and not backend.is_capturing():
                    self._join(device, others, stack)
            self._leave = stack.pop_all()
        return self

    def _join(self, device: str, others: list[int], stack: ExitStack) -> None:
        backend = gpu_backend(device)
        if any(backend.stream(other).is_capturing() for other in others):
            raise DeviceError(
                f"{self._where} is on a stream under graph capture, but an earlier operand decides "
                "the call's stream; pass arrays of one library"
            )
        for other in others:
            backend.follow(other)
            stack.callback(backend.precede, other)
        if device in self.must_finish:
            stack.callback(backend.thread.stream.synchronize)

    def __exit__(self, *_: object) -> None:
        self._leave.close()
