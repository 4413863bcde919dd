"""A program's steps, bound to kernels and memory."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter, setitem

from minphi.backends.cpu import array_over
from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Buffer, Memory
from minphi.core.devices import get_backend
from minphi.core.meta import HOST, TensorMeta
from minphi.dispatch.bind import BoundCall, bare
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.instruments import Activity, Observer, profiler
from minphi.dispatch.transforms import copier
from minphi.static.memory import Slab
from minphi.static.passes import segments
from minphi.static.steps import Step, Value

Action = Callable[[], object]
Slots = dict[Value | None, Buffer]  # an absent operand, None, has None


def buffer_in(memory: Memory, meta: TensorMeta) -> Buffer:
    """A tensor of any strides, over memory as large as its span."""
    if low := meta.byte_span()[0]:
        memory = Memory(memory.pointer - low, memory)
    return array_over(memory, meta) if meta.device == HOST else memory


class Replay:
    """It owns the temporary buffers, so it serves one call at a time, on one set of streams."""

    def __init__(
        self,
        steps: Sequence[Step],
        slabs: dict[Value, Slab],
        outputs: Sequence[Value],
        moving: Collection[Value],
    ) -> None:
        """`moving` are the arguments and the `outputs` that lie elsewhere at each call."""
        memories = {s: get_backend(s.device).allocate(s.nbytes) for s in {*slabs.values()}}
        allocators = [(v, BUFFERS.allocator(v.meta)) for v in outputs if not v.meta.is_number]
        self._fresh = [(value, allocate) for value, allocate in allocators if value in moving]
        self.reused = {value: allocate() for value, allocate in allocators if value not in moving}
        self._slots: Slots = {v: v and v.data for step in steps for v in step.inputs + step.outputs}
        self._slots |= {v: buffer_in(memories[slab], v.meta) for v, slab in slabs.items()}
        self._slots.update(self.reused.items())
        self._outputs = outputs
        self._blank: Slots = dict.fromkeys(moving)

        moving = {*moving, *(v for step in steps for v in step.writes if v.meta.is_number)}
        self._steps = {step: self._action(step, moving) for step in steps}
        self._actions: list[Action] = []
        for device, run in segments(steps):
            graph = device and self._graph(device, run, moving)
            self._actions += [graph] if graph else [self._steps[step] for step in run]

    def run(self, buffers: Slots) -> None:
        """`buffers` holds the arguments, and is given the outputs."""
        slots = self._slots
        try:
            slots |= buffers
            for value, allocate in self._fresh:
                slots[value] = allocate()
            for action in self._observed(profiler.observer) if profiler.observer else self._actions:
                action()
            for value in self._outputs:
                buffers[value] = slots[value]
        finally:
            slots |= self._blank

    def _observed(self, observer: Observer) -> Iterator[Action]:
        """Step by step, with no graph, so that each can be timed."""
        for step, action in self._steps.items():
            if plan := step.plan:
                activity = Activity(step.op, plan.kernel.key, plan.device, step.fallback, 0)
            else:
                activity = Activity(step.op, None, step.device, False, step.writes[0].meta.nbytes)
            yield observer(action, activity)

    def _action(self, step: Step, moving: Collection[Value]) -> Action:
        slots = self._slots
        if step.plan is None:
            source, target = step.operands
            if target.meta.is_number:
                return lambda: setitem(slots, target, slots[source].item())
            copy = copier(source.meta, target.meta)
            return lambda: copy(slots[source], slots[target])
        outputs = tuple([value.meta if value else None for value in step.outputs])
        call = BoundCall(bare(replace(step.plan, kernel_outputs=outputs)))
        fetch = itemgetter(*step.inputs, *step.outputs)
        if not any(value in moving for value in step.operands):
            return call.fixed(fetch(slots))
        run, attributes = call.on_buffers(), step.plan.attributes
        return lambda: run(fetch(slots), attributes)

    def _graph(self, device: str, steps: list[Step], moving: Collection[Value]) -> Action:
        from minphi.backends.cuda.graph import Graph

        backend = gpu_backend(device)
        slots, actions = self._slots, [self._steps[step] for step in steps]
        graph = Graph(backend, [step.op for step in steps], actions)
        users: dict[Value, set[int]] = {}
        for position, step in enumerate(steps):
            for value in step.operands:
                if value in moving:
                    users.setdefault(value, set()).add(position)
        # By its text, a number differs from its negative zero and equals its NaN.
        watched = [
            (value, repr if value.meta.is_number else attrgetter("pointer"), positions)
            for value, positions in users.items()
        ]
        seen: dict[Value, object] = {}
        moved: set[int] = set()  # cleared only once the graph has caught up

        def replay() -> None:
            if backend.is_capturing():  # into the caller's own graph
                graph.launch_singly()
                return
            for value, identify, positions in watched:
                if (now := identify(slots[value])) != seen.get(value):
                    moved.update(positions)
                    seen[value] = now
            graph.launch(moved)
            moved.clear()

        return replay
