"""From the steps as traced to the steps that run."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from minphi.core.meta import HOST
from minphi.static.steps import Role, Step, Value

# A step whose operands never move is replayed with no work by the host. Up to this size, copying
# an argument to a fixed place costs less than pointing more than two steps at it.
_STAGED_BYTES = 32 << 10
_MOST_REPOINTED = 2


def without_dead_steps(steps: Sequence[Step], results: Collection[Value]) -> list[Step]:
    needed, kept = set(results), []
    for step in reversed(steps):
        if any(value in needed or value.role is not Role.COMPUTED for value in step.writes):
            kept.append(step)
            needed.difference_update(step.writes)  # every step writes the whole of its outputs
            needed.update(step.reads)
    return kept[::-1]


def with_host_work_first(steps: Sequence[Step]) -> list[Step]:
    """Our own work on unchanging host operands, and their upload, need not split a graph."""
    if all(step.outside_graph for step in steps):
        return list(steps)
    writers = Counter(value for step in steps for value in step.writes)
    writes_constants = any(value.role is Role.CONSTANT for value in writers)
    early: dict[Step, None] = {}
    ready: set[Value] = set()

    def is_ready(value: Value) -> bool:
        if value.meta.device != HOST and not value.meta.is_number:
            return False
        if value.role is Role.CONSTANT:  # constants may be views of one another
            return value.meta.is_number or not writes_constants
        return value in ready if value.role is Role.COMPUTED else value not in writers

    for step in steps:
        is_final = all(v.role is Role.COMPUTED and writers[v] == 1 for v in step.writes)
        if step.outside_graph and step.is_planned and is_final and all(map(is_ready, step.reads)):
            early[step] = None
            ready.update(step.writes)
    return [*early, *(step for step in steps if step not in early)]


def with_staging(steps: Sequence[Step], moving: Collection[Value]) -> list[Step]:
    """`moving` values lie elsewhere at each call. Copies some of them to and from fixed places.

    A plain kernel in a graph needs this, since only our own launches can be pointed elsewhere.
    """
    readers = Counter(value for step in steps if _gains_if_fixed(step) for value in set(step.reads))
    written = {value for step in steps for value in step.writes}
    small = (v for v in moving if not v.meta.is_number and v.meta.span <= _STAGED_BYTES)
    popular = {value for value in small if readers[value] > _MOST_REPOINTED} - written
    staged: dict[Value, Value] = {}
    result: list[Step] = []

    def fixed_input(value: Value) -> Value:
        if value not in staged:
            staged[value] = Value(value.meta)
            result.append(Step((value,), (staged[value],)))
        return staged[value]

    for step in steps:
        is_rigid = not step.is_planned and not step.outside_graph
        unwanted = moving if is_rigid else popular if _gains_if_fixed(step) else ()
        copies = {v: fixed_input(v) for v in step.reads if v in unwanted}
        fixed = {v: Value(v.meta) for v in step.writes if v in unwanted}
        result.append(_redirected(step, copies, fixed))
        result += [Step((place,), (value,)) for value, place in fixed.items()]
        for value in step.writes:
            staged.pop(value, None)
        staged |= fixed
    return result


def _redirected(step: Step, inputs: dict[Value, Value], outputs: dict[Value, Value]) -> Step:
    return replace(
        step,
        inputs=tuple([v and inputs.get(v, v) for v in step.inputs]),
        outputs=tuple([v and outputs.get(v, v) for v in step.outputs]),
        members=tuple([_redirected(member, inputs, outputs) for member in step.members]),
    )


def _gains_if_fixed(step: Step) -> bool:
    on_host = step.device == HOST and step.plan is not None and step.plan.kernel.is_elementwise
    return on_host or not step.outside_graph


def segments(steps: Sequence[Step]) -> list[tuple[str | None, list[Step]]]:
    """Runs of steps, each with the GPU whose graph holds it, or None."""
    # A fused step's launch costs less than a graph's, and has no scratch for one to keep.
    if len(steps) == 1 and steps[0].members:
        return [(None, list(steps))]
    runs = itertools.groupby(steps, lambda step: None if step.outside_graph else step.device)
    return [(device, list(run)) for device, run in runs]
