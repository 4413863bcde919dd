"""A bounded cache of freed memory blocks.

Blocks come back from `__del__`, which can interrupt any code on any thread, so there is no lock:
a block changes hands only through one atomic list operation.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from minphi.core.backend import Memory
from minphi.core.settings import integer_setting

_SMALLEST_STEP = 512


class PoolUsage(NamedTuple):
    in_use: int
    cached: int
    peak: int  # of in_use


class Block(Memory):
    __slots__ = ("size",)
    __init__ = object.__init__  # `take` fills the slots, which saves each op a Python call
    owner: "Pool"
    size: int

    def __del__(self) -> None:
        try:
            pool, size = self.owner, self.size
        except AttributeError:  # Ctrl-C came before `take` had filled it in
            return
        pool._in_use -= size
        if pool._cached + size > pool.limit:
            if size > pool.limit:
                pool._release(self.pointer)
                return
            pool.trim(pool.limit - size)
        pool._free[size].append(self.pointer)
        pool._cached += size


class Pool:
    def __init__(
        self, acquire: Callable[[int], int], release: Callable[[int], object], precision: int
    ) -> None:
        """Sizes are rounded up to `precision` significant bits, so that near sizes share blocks."""
        self._acquire, self._release, self._precision = acquire, release, precision
        self._free: dict[int, list[int]] = defaultdict(list)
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
        self._in_use += size
        if self._in_use > self._peak:
            self._peak = self._in_use
        block: Block = Block()
        block.pointer, block.owner, block.size = pointer, self, size
        return block

    def trim(self, keep: int = 0) -> None:
        """Releases blocks, longest-known sizes first, until at most `keep` bytes are cached."""
        for size, pointers in self._free.copy().items():
            while self._cached > keep:
                try:
                    pointer = pointers.pop()
                except IndexError:
                    break
                self._cached -= size
                self._release(pointer)

    def usage(self) -> PoolUsage:
        return PoolUsage(self._in_use, self._cached, self._peak)

    def reset_peak(self) -> None:
        self._peak = self._in_use
