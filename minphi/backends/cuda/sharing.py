"""Streams and memory that are shared with another library."""

from collections.abc import Callable
from functools import partial

from minphi.backends.cuda.driver import Context
from minphi.backends.cuda.stream import Stream
from minphi.core.backend import Memory


class ExternalStream(Stream):
    """Another library's stream, with that library's allocator in place of our pool."""

    def __init__(self, ours: Stream, allocate: Callable[[int], Memory]) -> None:
        super().__init__(ours._context, ours.handle)
        self.claim = ours.claim  # type: ignore[method-assign]
        self.pool.take = allocate  # type: ignore[method-assign, assignment]


class SharedMemory(Memory):
    """Memory that is used on a stream of which its allocator knows nothing.

    When this dies, its owner is kept until the device has next been waited for.
    """

    __slots__ = ("__del__", "writeable")

    def __init__(self, context: Context, memory: Memory, nbytes: int, writeable: bool) -> None:
        super().__init__(memory.pointer, memory)
        self.writeable = writeable
        # Not a Python function, in which Ctrl-C would be lost, and the owner with it.
        self.__del__ = partial(context.dropped.append, (memory, nbytes))
