"""A program's steps, bound to kernels and memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter

from minphi.backends.cpu import array_over
from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Buffer, Memory
from minphi.core.devices import get_backend
from minphi.core.meta import HOST, TensorMeta
from minphi.dispatch.bind import BoundCall, bare
from minphi.dispatch.instruments import Activity, Observer, profiler
from minphi.dispatch.transforms import copier
from minphi.static.memory import Slab
from minphi.static.passes import segments
from minphi.static.steps import Role, Step, Value

Action = Callable[[], object]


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
        arguments: Sequence[Value],
        results: Sequence[Value],
        reuse_outputs: bool,
    ) -> None:
        fresh = [] if reuse_outputs else list(results)
        values = [*arguments, *results, *(v for step in steps for v in step.reads + step.writes)]
        # Slots in this order: arguments, results, other values, and last one that is always None.
        self._index = {value: i for i, value in enumerate(dict.fromkeys([*values, None]))}
        self._slots: list[Buffer] = [None] * len(self._index)
        memories = {
            s: get_backend(s.device).allocate(s.nbytes) for s in dict.fromkeys(slabs.values())
        }
        for value in dict.fromkeys(values):
            if value in slabs:
                self._slots[self._index[value]] = buffer_in(memories[slabs[value]], value.meta)
            elif value.role is Role.CONSTANT:
                self._slots[self._index[value]] = value.data
            elif reuse_outputs and value in results:
                self._slots[self._index[value]] = _allocator(value)()
        self._allocators = list(map(_allocator, fresh))
        self._results = slice(len(arguments), len(arguments) + len(results))
        self._blank = [None] * (len(arguments) + len(fresh))

        read_numbers = [v for step in steps for v in step.writes if v.meta.is_number]
        moving = {*arguments, *fresh, *read_numbers}
        self._steps = {step: self._action(step, moving) for step in steps}
        self._actions: list[Action] = []
        for device, run in segments(steps):
            graph = device and self._graph(device, run, moving)
            self._actions += [graph] if graph else [self._steps[step] for step in run]

    @property
    def outputs(self) -> list[Buffer]:
        return self._slots[self._results]

    def run(self, arguments: list[Buffer]) -> list[Buffer]:
        slots, count = self._slots, len(self._blank)
        slots[:count] = arguments + [allocate() for allocate in self._allocators]
        try:
            for action in self._observed(profiler.observer) if profiler.observer else self._actions:
                action()
            return slots[self._results]
        finally:
            slots[:count] = self._blank

    def _observed(self, observer: Observer) -> list[Action]:
        """Step by step, with no graph, so that each can be timed."""
        actions = []
        for step, action in self._steps.items():
            key, nbytes = (
                (step.plan.kernel.key, 0) if step.plan else (None, step.writes[0].meta.nbytes)
            )
            device = step.plan.device if step.plan else step.device
            actions.append(observer(action, Activity(step.op, key, device, step.fallback, nbytes)))
        return actions

    def _action(self, step: Step, moving: Collection[Value]) -> Action:
        slots, operands = self._slots, step.inputs + step.outputs
        places = [self._index[value] for value in operands]
        if step.writes[0].meta.is_number:
            return lambda: slots.__setitem__(places[1], slots[places[0]].item())
        if step.plan is None:
            copy, (source, target) = copier(step.reads[0].meta, step.writes[0].meta), places
            return lambda: copy(slots[source], slots[target])
        outputs = tuple([value.meta if value else None for value in step.outputs])
        plan, fetch = bare(replace(step.plan, kernel_outputs=outputs)), itemgetter(*places)
        if not any(value in moving for value in operands):
            return BoundCall(plan).fixed(fetch(slots))
        run, attributes = BoundCall(plan).on_buffers(), plan.attributes
        return lambda: run(fetch(slots), attributes)

    def _graph(self, device: str, steps: list[Step], moving: Collection[Value]) -> Action:
        from minphi.backends.cuda.graph import Graph

        backend = gpu_backend(device)
        slots, actions = self._slots, [self._steps[step] for step in steps]
        graph = Graph(backend, [step.op for step in steps], actions)
        users: dict[Value, set[int]] = {}
        for position, step in enumerate(steps):
            for value in step.reads + step.writes:
                if value in moving:
                    users.setdefault(value, set()).add(position)
        # By its text, a number differs from its negative zero and equals its NaN.
        watched = [
            (self._index[value], repr if value.meta.is_number else attrgetter("pointer"), positions)
            for value, positions in users.items()
        ]
        seen: dict[int, object] = {}
        moved: set[int] = set()  # cleared only once the graph has caught up

        def replay() -> None:
            if backend.is_capturing():  # into the caller's own graph
                graph.launch_singly()
                return
            for place, identify, positions in watched:
                if (now := identify(slots[place])) != seen.get(place):
                    moved.update(positions)
                    seen[place] = now
            graph.launch(moved)
            moved.clear()

        return replay


def _allocator(value: Value) -> Callable[[], Buffer]:
    return (
        (lambda: None)
        if value.meta.is_number
        else get_backend(value.meta.device).allocator(value.meta)
    )
