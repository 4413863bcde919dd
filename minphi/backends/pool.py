"""A bounded cache of freed memory blocks.

Blocks come back from `__del__`, which can interrupt any code on any thread, so there is no lock:
a block changes hands only through one atomic list operation.

Python discards an exception in `__del__`, and a function can meet Ctrl-C before its first `try`.
So a block's `__del__` resumes a generator, which is already inside one.
"""

from _thread import interrupt_main
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from minphi.core.backend import Memory
from minphi.core.settings import integer_setting

_SMALLEST_STEP = 512


class PoolUsage(NamedTuple):
    in_use: int
    cached: int
    peak: int  # of in_use


class Block(Memory):
    __slots__ = ("__del__",)
    __init__ = object.__init__  # `take` fills the slots, which saves each op a Python call
    __del__: Callable[[], object]


class _CtrlC:
    """Presses Ctrl-C again as it dies, which is after the `__del__` that returned it."""

    __del__ = staticmethod(interrupt_main)


class Pool:
    def __init__(
        self, acquire: Callable[[int], int], release: Callable[[int], object], precision: int
    ) -> None:
        """Sizes are rounded up to `precision` significant bits, so that near sizes share blocks."""
        self._acquire, self._release, self._precision = acquire, release, precision
        self._free: dict[int, list[int]] = defaultdict(list)
        self._finalizers: dict[int, Callable[[], object]] = {}  # for each address that we hold
        self.limit = integer_setting("MINPHI_POOL_MB", 1024, minimum=0) << 20
        self._in_use = self._cached = self._peak = 0

    def size_class(self, nbytes: int) -> int:
        step = max(_SMALLEST_STEP, 1 << max(nbytes.bit_length() - self._precision, 0))
        return max(-(-nbytes // step), 1) * step

    def take(self, size: int) -> Block:
        """`size` comes from `size_class`."""
        try:
            pointer = self._free[size].pop()
            self._cached -= size
        except IndexError:
            pointer = self._acquire(size)
            next(returns := self._returns(pointer, size))
            # With a default, since collecting a whole pool may close the generator first.
            self._finalizers[pointer] = partial(next, returns, None)
        self._in_use = in_use = self._in_use + size
        if in_use > self._peak:
            self._peak = in_use
        block: Block = Block()
        block.pointer = pointer
        block.owner = self
        block.__del__ = self._finalizers[pointer]
        return block

    def _returns(self, pointer: int, size: int) -> Iterator[object]:
        """Each step after the first takes the address back."""
        free, is_out = self._free[size], False
        try:
            yield (is_out := True)
            while self._cached + size <= self.limit or self._make_room(size):
                # No call or jump from here to the yield, so no other thread finds this running.
                is_out = False
                self._in_use -= size
                self._cached += size
                free += (pointer,)
                yield (is_out := True)
            is_out = False
            self._in_use -= size
            self._drop(pointer)
        except KeyboardInterrupt:
            if is_out:
                self._in_use -= size
                self._drop(pointer)
            yield _CtrlC()

    def _make_room(self, size: int) -> bool:
        if fits := size <= self.limit:
            self.trim(self.limit - size)
        return fits

    def _drop(self, pointer: int) -> None:
        del self._finalizers[pointer]
        self._release(pointer)

    def trim(self, keep: int = 0) -> None:
        """Releases blocks, longest-known sizes first, until at most `keep` bytes are cached."""
        for size, pointers in self._free.copy().items():
            while self._cached > keep:
                try:
                    pointer = pointers.pop()
                except IndexError:
                    break
                self._cached -= size
                self._drop(pointer)

    def usage(self) -> PoolUsage:
        return PoolUsage(self._in_use, self._cached, self._peak)

    def reset_peak(self) -> None:
        self._peak = self._in_use
