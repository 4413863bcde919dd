"""A program's kernels in the order in which they run, and their buffers."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from minphi.static.memory import Slab, plan_memory
from minphi.static.passes import with_staging
from minphi.static.steps import Step, Value


class Schedule(NamedTuple):
    kernels: Sequence[Step]
    slabs: dict[Value, Slab]

    def records(self) -> tuple[Step, ...]:
        """One for each op, in the function's own order. A copy precedes all that run after it."""
        records, least = [], len(self.kernels) + sum(len(step.members) for step in self.kernels)
        for group, kernel in reversed(list(enumerate(self.kernels))):
            for step in reversed(kernel.members or (kernel,)):
                position = least if step.position is None else step.position
                records.append(replace(step, position=position, group=group))
                least = min(least, position)
        return tuple(sorted(reversed(records), key=lambda step: step.position or 0))


def schedule(
    steps: Sequence[Step], outputs: Collection[Value], moving: Collection[Value], fuse: bool
) -> Schedule:
    """`moving` values lie elsewhere at each call."""
    steps = [replace(step, position=position) for position, step in enumerate(steps)]
    if fuse:
        from minphi.static.fusion import fused  # late, so that importing minphi loads no kernel

        steps = fused(steps, outputs)
    kernels = with_staging(steps, moving)
    return Schedule(kernels, plan_memory(kernels, set(outputs)))
