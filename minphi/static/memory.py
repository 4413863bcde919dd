"""Gives each temporary value a buffer, which passes to another value once it is dead."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from minphi.dispatch.inplace import maps_elements
from minphi.static.steps import Role, Step, Value


@dataclass(eq=False)
class Slab:
    device: str
    nbytes: int
    lives: list[tuple[int, int]]  # of the values in it: each one's first and last step

    def is_free(self, first: int, last: int) -> bool:
        return all(end < first or last < start for start, end in reversed(self.lives))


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
    slabs: list[Slab] = []
    homes: dict[Value, Slab] = {}
    for origin in sorted(lives, key=lambda value: -value.meta.span):
        meta, life = origin.meta, lives[origin]
        slab = next((s for s in slabs if s.device == meta.device and s.is_free(*life)), None)
        if slab is None:
            slabs.append(slab := Slab(meta.device, meta.span, []))
        slab.lives.append(life)
        homes[origin] = slab
    return {value: homes[origin] for value, origin in origins.items()}
