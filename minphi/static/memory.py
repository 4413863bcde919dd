"""Gives each temporary value a buffer, which passes to another value once it is dead."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from minphi.dispatch.inplace import maps_elements
from minphi.static.steps import Role, Step, Value


@dataclass(eq=False)
class Slab:
    device: str
    nbytes: int


@dataclass(eq=False)
class _Life:
    """From a value's first write to its last use, or that of its successor in place."""

    device: str
    nbytes: int
    first: int
    last: int


def plan_memory(steps: Sequence[Step], results: Collection[Value]) -> dict[Value, Slab]:
    """Largest first, each takes the first buffer that is free for its whole life."""
    lives = _lives(steps, results)
    tenants: dict[Slab, list[_Life]] = {}
    homes: dict[_Life, Slab] = {}
    for life in sorted(dict.fromkeys(lives.values()), key=lambda life: -life.nbytes):
        vacant = (
            slab
            for slab, others in tenants.items()
            if slab.device == life.device
            and all(
                other.last < life.first or life.last < other.first for other in reversed(others)
            )
        )
        homes[life] = slab = next(vacant, None) or Slab(life.device, life.nbytes)
        tenants.setdefault(slab, []).append(life)
    return {value: homes[life] for value, life in lives.items()}


def _lives(steps: Sequence[Step], results: Collection[Value]) -> dict[Value, _Life]:
    """A result has memory of its own, so it is left out."""
    last_use = {value: i for i, step in enumerate(steps) for value in step.reads + step.writes}
    lives: dict[Value, _Life] = {}
    for i, step in enumerate(steps):
        for value in step.writes:
            is_temporary = value.role is Role.COMPUTED and value not in results
            if not is_temporary or value in lives or value.meta.is_number:
                continue
            dying = [
                v for v in step.reads if last_use[v] == i and v in lives and v.meta == value.meta
            ]
            if dying and step.plan and len(step.outputs) == 1 and maps_elements(step.plan):
                lives[value] = lives[dying[0]]
                lives[value].last = last_use[value]
            else:
                lives[value] = _Life(value.meta.device, value.meta.span, i, last_use[value])
    return lives
