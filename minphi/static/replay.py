"""A program's steps, bound to kernels and memory."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

from minphi.backends.cpu import array_over
from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Buffer, Memory
from minphi.core.devices import get_backend
from minphi.core.meta import HOST, TensorMeta
from minphi.core.modes import checks_numerics, current_mode
from minphi.core.regions import MOST_SCANNED, Region, RegionIndex, region_at
from minphi.dispatch.bind import BoundCall, bare
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.libraries import ArrayLibrary, evaluate
from minphi.dispatch.observers import Activity, activity_of, profiler
from minphi.dispatch.transforms import copier
from minphi.static.memory import Slab
from minphi.static.passes import segments
from minphi.static.steps import Step, Value

Action = Callable[[], object]
Libraries = Mapping[Value | None, ArrayLibrary]


def buffer_in(memory: Memory, meta: TensorMeta) -> Buffer:
    """A tensor of any strides, over memory as large as its span."""
    if low := meta.byte_span()[0]:
        memory = Memory(memory.pointer - low, memory)
    return array_over(memory, meta) if meta.device == HOST else memory


def _allocating(fresh: Sequence[tuple[int, TensorMeta, ArrayLibrary]]) -> Callable[..., object]:
    """A function that fills these places of the buffers and the addresses with new arrays."""
    lines = ["def function(quick, careful, slots, addresses):", "pass"]
    for i, (at, meta, library) in enumerate(fresh):
        lines += f"try: y = quick[{i}]()", f"except RuntimeError: y = careful[{i}]()"
        lines.append(f"slots[{at}], addresses[{at}] = y, {library.address(meta).format('y')}")
    quick = [library.allocator(meta) for _, meta, library in fresh]
    careful = [partial(library.allocate, meta) for _, meta, library in fresh]
    return partial(evaluate("\n    ".join(lines)), quick, careful)


class Replay:
    """It owns the temporary buffers, so it serves one call at a time, on one set of streams."""

    def __init__(
        self,
        steps: Sequence[Step],
        slabs: dict[Value, Slab],
        arguments: Sequence[Value | None],
        outputs: Sequence[Value],
        moving: Collection[Value],
        libraries: Libraries,
    ) -> None:
        """`moving` are the arguments and the `outputs` that lie elsewhere at each call.

        Those in `libraries` are that library's own arrays, not buffers.
        """
        self._libraries = libraries
        memories = {s: get_backend(s.device).allocate(s.nbytes) for s in {*slabs.values()}}
        arrays = [value for value in outputs if not value.meta.is_number]
        reused = {v: BUFFERS.allocator(v.meta)() for v in arrays if v not in moving}
        self.reused = [region_at(value.meta, buffer) for value, buffer in reused.items()]
        self._index = RegionIndex[Region]()
        for region in self.reused:
            self._index.add(region, region)
        self.apart_at: list[int] | None = None  # arguments' addresses that miss all of those
        held: dict[Value | None, Buffer] = {None: None}
        held |= {value: value.data for step in steps for value in step.operands}
        held |= {v: buffer_in(memories[slab], v.meta) for v, slab in slabs.items()}
        held.update(reused.items())

        # Each value's buffer and its address have one place in these lists, the arguments first.
        order = [*arguments, *outputs, *(held.keys() - {*arguments, *outputs}), None]
        self._places = {value: at for at, value in enumerate(order)}
        self._slots = [held.get(value) for value in order]
        self._addresses = [
            None if value is None or slot is None else BUFFERS.address_reader(value.meta)(slot)
            for value, slot in zip(order, self._slots, strict=True)
        ]
        self._arguments = slice(len(arguments))
        self._outputs = slice(len(arguments), len(arguments) + len(outputs))
        self._blank = self._slots[: self._outputs.stop]
        fresh = [(self._places[v], v.meta, self._library(v)) for v in arrays if v in moving]
        self._allocate = _allocating(fresh)

        moving = {*moving, *(v for step in steps for v in step.writes if v.meta.is_number)}
        self._steps = {step: self._action(step, moving) for step in steps}
        self._checked: dict[Step, Action] = {}
        self._actions: list[Action] = []
        for device, run in segments(steps):
            graph = device and self._graph(device, run, moving)
            self._actions += [graph] if graph else [self._steps[step] for step in run]

    def run(self, buffers: list[Buffer], addresses: list[Buffer]) -> list[Buffer]:
        """From the arguments to the outputs. A number is its own address."""
        slots = self._slots
        try:
            slots[self._arguments], self._addresses[self._arguments] = buffers, addresses
            self._allocate(slots, self._addresses)
            for action in self._watched() if profiler.observer or current_mode() else self._actions:
                action()
            return slots[self._outputs]
        finally:
            slots[: len(self._blank)] = self._blank

    def holds(self, region: Region) -> bool:
        """Whether it overlaps a reused result."""
        near = self.reused if len(self.reused) <= MOST_SCANNED else self._index.near(region)
        return any(map(region.overlaps, near))

    def _library(self, value: Value | None) -> ArrayLibrary:
        return self._libraries.get(value, BUFFERS)

    def _watched(self) -> Iterator[Action]:
        """Step by step, with no graph, if each is to be timed or checked."""
        observer, is_checked = profiler.observer, checks_numerics()
        if not (observer or is_checked):
            yield from self._actions
            return
        if is_checked and not self._checked:
            self._checked = {step: self._action(step, self._places, True) for step in self._steps}
        for step, action in (self._checked if is_checked else self._steps).items():
            if plan := step.plan:
                activity = activity_of(plan, step.op, 0)
            else:
                activity = Activity(step.op, None, step.device, False, step.writes[0].meta.nbytes)
            yield observer(action, activity) if observer else action

    def _action(
        self, step: Step, moving: Container[Value | None], is_checked: bool = False
    ) -> Action:
        slots, addresses, operands = self._slots, self._addresses, step.inputs + step.outputs
        fetch = itemgetter(*[self._places[value] for value in operands])
        if step.plan is None:
            return self._conversion(*step.operands)
        outputs = tuple([value.meta if value else None for value in step.outputs])
        plan = bare(replace(step.plan, kernel_outputs=outputs))
        call = BoundCall(replace(plan, is_checked=is_checked))
        if not any(value in moving for value in step.operands):
            return call.fixed(fetch(slots))
        if launch := call.by_addresses():
            return lambda: launch(*fetch(addresses))
        run, attributes = call.on_buffers(), step.plan.attributes
        libraries = list(map(self._library, operands))
        if any(library is not BUFFERS for library in libraries):
            places = {i: len(step.inputs) + i for i in range(len(outputs))}
            run = call.on(libraries, BUFFERS, places)
        return lambda: run(fetch(slots), attributes)

    def _conversion(self, source: Value, target: Value) -> Action:
        slots, addresses = self._slots, self._addresses
        start, end = self._places[source], self._places[target]
        read, write = (self._library(v).buffer_reader(v.meta) for v in (source, target))

        def read_number() -> None:
            slots[end] = addresses[end] = read(slots[start]).item()

        if target.meta.is_number:
            return read_number
        copy = copier(source.meta, target.meta)
        if self._library(source) is self._library(target) is BUFFERS:
            return lambda: copy(slots[start], slots[end])
        return lambda: copy(read(slots[start]), write(slots[end]))

    def _graph(self, device: str, steps: list[Step], moving: Collection[Value]) -> Action:
        from minphi.backends.cuda.graph import Graph

        backend = gpu_backend(device)
        addresses, actions = self._addresses, [self._steps[step] for step in steps]
        graph = Graph(backend, [step.op for step in steps], actions)
        users: dict[Value, set[int]] = {}
        for position, step in enumerate(steps):
            for value in step.operands:
                if value in moving:
                    users.setdefault(value, set()).add(position)
        # By its text, a number differs from its negative zero and equals its NaN.
        watched = [(self._places[v], v.meta.is_number, steps) for v, steps in users.items()]
        seen: dict[int, object] = {}
        moved: set[int] = set()  # cleared only once the graph has caught up

        def replay() -> None:
            if backend.is_capturing():  # into the caller's own graph
                graph.launch_singly()
                return
            for at, is_number, positions in watched:
                if (now := repr(addresses[at]) if is_number else addresses[at]) != seen.get(at):
                    moved.update(positions)
                    seen[at] = now
            graph.launch(moved)
            moved.clear()

        return replay
