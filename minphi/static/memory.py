"""Gives each temporary value a buffer, which passes to another value once it is dead."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from minphi.dispatch.inplace import maps_elements
from minphi.static.steps import Role, Step, Value


@dataclass(eq=False)
class Slab:
    device: str
    nbytes: int


class _Timeline:
    """A segment tree over the steps, whose nodes hold a bit for each of one device's buffers."""

    def __init__(self, steps: int) -> None:
        self.slabs: list[Slab] = []
        self._steps = steps
        self._spanning = defaultdict[int, int](int)  # in use at all of the node's steps
        self._starting = defaultdict[int, int](int)  # taken at one of them

    def take(self, first: int, last: int) -> int:
        """The number of the first buffer that is free for these steps, which may be a new one."""
        low, high = first + self._steps, last + self._steps + 1
        above, within = [low >> shift for shift in range(low.bit_length())], []
        while low < high:
            within += [low] * (low & 1) + [high - 1] * (high & 1)
            low, high = (low + 1) >> 1, high >> 1
        # Two lives meet if either starts during the other.
        busy = 0
        for table, nodes in (self._spanning, above), (self._starting, within):
            for node in nodes:
                busy |= table[node]
        free = ~busy & (busy + 1)
        for table, nodes in (self._spanning, within), (self._starting, above):
            for node in nodes:
                table[node] |= free
        return free.bit_length() - 1


def plan_memory(steps: Sequence[Step], results: Collection[Value]) -> dict[Value, Slab]:
    """A result has memory of its own, so it is left out."""
    last_use = {value: i for i, step in enumerate(steps) for value in step.operands}
    # A value that is computed in the place of a dying one prolongs the life of that one's origin.
    origins: dict[Value, Value] = {}
    lives: dict[Value, tuple[int, int]] = {}
    for i, step in enumerate(steps):
        may_overwrite = step.plan and len(step.outputs) == 1 and maps_elements(step.plan)
        dying = [
            origins[v] for v in step.reads if may_overwrite and v in origins and last_use[v] == i
        ]
        for value in step.writes:
            is_temporary = value.role is Role.COMPUTED and value not in results
            if is_temporary and value not in origins and not value.meta.is_number:
                origins[value] = origin = next((v for v in dying if v.meta == value.meta), value)
                lives[origin] = (i if origin is value else lives[origin][0]), last_use[value]

    # Largest first, each takes the first buffer that is free for its whole life.
    timelines = defaultdict[str, _Timeline](lambda: _Timeline(len(steps)))
    homes: dict[Value, Slab] = {}
    for origin in sorted(lives, key=lambda value: -value.meta.span):
        meta, timeline = origin.meta, timelines[origin.meta.device]
        if (number := timeline.take(*lives[origin])) == len(timeline.slabs):
            timeline.slabs.append(Slab(meta.device, meta.span))
        homes[origin] = timeline.slabs[number]
    return {value: homes[origin] for value, origin in origins.items()}
