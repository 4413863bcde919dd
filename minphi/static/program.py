"""A built program, and a call to it."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from minphi.core.devices import get_backend
from minphi.core.meta import BY_VALUE, HOST
from minphi.core.op import Array, Arrays, Function
from minphi.core.regions import region_at
from minphi.core.text import printable
from minphi.core.trees import leaves_like, nesting_of, rebuilt, tree_map
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.libraries import is_foreign, library_of, records_ops, region_of
from minphi.eager.apply import is_compiling
from minphi.eager.tensor import Tensor, buffer_of, to_tensor
from minphi.eager.traced import with_kind_of
from minphi.eager.tracing import catching_trace, trace_for
from minphi.interop.foreign import FunctionScope
from minphi.static import passes
from minphi.static.arguments import Parameter, named_leaves, relocated
from minphi.static.listing import listing
from minphi.static.memory import plan_memory
from minphi.static.recorder import Recorder, Returned, values_of
from minphi.static.replay import Action, Replay, Slots
from minphi.static.steps import Role

_PLAIN = {Tensor, np.ndarray, float}


class Program:
    """Call it as its function. Print it for the plan."""

    def __init__(self, function: Function, examples: Arrays, reuse_outputs: bool) -> None:
        self._function, self._name = function, getattr(function, "__name__", "program")
        self._parameters = [Parameter(self._name, *n) for n in named_leaves(function, examples)]
        self._arguments = {p.value: i for i, p in enumerate(self._parameters) if p.value}
        self._nesting = nesting_of(examples)
        self._is_flat = _is_flat(self._nesting)

        recorder = Recorder()
        nesting, results = recorder.trace(function, self._nesting, self._parameters)
        steps, results = recorder.finish(results)
        self._externals, self._results = recorder.externals, values_of(results)
        self._nest, self._pickers = _nester(nesting), list(map(self._picker, results))
        steps = passes.without_dead_steps(steps, self._results)
        self._fallbacks = [step.plan for step in steps if step.plan and step.fallback]
        for plan in self._fallbacks:
            permit_fallback(plan.selection)

        self._outputs = [value for value in self._results if value.role is Role.COMPUTED]
        self._moving = {*self._arguments, *([] if reuse_outputs else self._outputs)}
        self.steps = tuple(passes.with_staging(passes.with_host_work_first(steps), self._moving))
        self._slabs = plan_memory(self.steps, set(self._outputs))

        used = dict.fromkeys(v for step in self.steps for v in step.operands)
        written = {value for step in self.steps for value in step.writes}
        self._devices = sorted({value.meta.device for value in used} - {HOST, BY_VALUE})
        self._given = [v for v in used if v.role is not Role.COMPUTED and not v.meta.is_number]
        self._written = [value for value in self._given if value in written]
        for parameter in self._parameters:
            parameter.is_written = parameter.value in written
        # One for each stream in use. None is dropped, since a caller's graph may hold its buffers.
        self._replays: dict[tuple[object, ...], Replay] = {}
        self._lock = threading.RLock()

    @property
    def peak_bytes(self) -> dict[str, int]:
        """For each device: the buffers and results, without arguments or a kernel's scratch."""
        totals = Counter[str]()
        for slab in set(self._slabs.values()):
            totals[slab.device] += slab.nbytes
        for value in self._outputs:
            if not value.meta.is_number:
                totals[value.meta.device] += value.meta.nbytes
        return dict(sorted(totals.items()))

    def __repr__(self) -> str:
        peaks = ", ".join(f"{n:,} bytes on {device}" for device, n in self.peak_bytes.items())
        plan = listing(self._parameters, self.steps, self._results, self._slabs)
        return f"{printable(self._name)}{plan}\npeak memory: {peaks or '0 bytes'}"

    def __call__(self, *args: Array) -> Array:
        if "torch" in sys.modules and is_compiling():
            return self._function(*args)
        is_flat = self._is_flat and len(args) == len(self._parameters)
        given = args if is_flat else self._leaves(args)
        if catching_trace() or self._externals or not _PLAIN.issuperset(map(type, given)):
            if trace_for(given) or any(map(records_ops, [*given, *self._captured()])):
                for parameter, argument in zip(self._parameters, given, strict=True):
                    parameter.check(argument)
                return self._function(*args)
            if any(map(is_foreign, given)):
                return self._call_as_tensors(given)
        for plan in self._fallbacks:
            permit_fallback(plan.selection, get_backend(plan.device))

        afterwards: list[Action] = []
        buffers: Slots = {}
        with self._lock:
            for position, parameter in enumerate(self._parameters):
                buffers[parameter.value] = parameter.read(given[position], afterwards)
            streams = tuple([get_backend(device).current_stream() for device in self._devices])
            if (replay := self._replays.get(streams)) is None:
                replay = Replay(self.steps, self._slabs, self._outputs, self._moving)
                self._replays[streams] = replay
            if replay.reused:
                given = self._apart_from(replay, given, buffers)
            if self._written:
                self._before_writing(given)
            replay.run(buffers)
            for finish in afterwards:
                finish()
        return self._nest([pick(given, buffers) for pick in self._pickers])

    def _captured(self) -> list[Array]:
        """The other libraries' arrays that the function uses without being given them."""
        for value, external in self._externals.items():
            if external.has_moved():
                raise RuntimeError(
                    f"{self._name}: a {value.meta} array that it captured now has other memory; "
                    "build again, or pass the array as an argument"
                )
        return [external.array for external in self._externals.values()]

    def _call_as_tensors(self, given: Sequence[Array]) -> Array:
        with FunctionScope(given, [parameter.where for parameter in self._parameters]) as scope:
            results = self(*rebuilt(self._nesting, scope.operands))
            return tree_map(scope.handed_back, results)

    def _leaves(self, args: Arrays) -> Sequence[Array]:
        given = leaves_like(self._nesting, args)
        if given is None:
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(
                f"{self._name}: its {len(args)} arguments are not nested like the examples; "
                f"pass {len(self._nesting)}, holding {names or 'nothing'}"
            )
        return given

    def _apart_from(self, replay: Replay, given: Sequence[Array], buffers: Slots) -> list[Array]:
        """The last call's result may be this call's argument, which must outlast the run.

        Puts a copy in its place among `buffers`, and returns the arguments likewise.
        """
        arguments = list(given)
        regions = [region_at(value.meta, buffer) for value, buffer in replay.reused.items()]
        for value, position in self._arguments.items():
            argument, buffer = given[position], buffers[value]
            is_copy = buffer is not buffer_of(argument) and not value.meta.is_number
            own = region_of(argument) if is_copy else region_at(value.meta, buffer)
            if any(map(own.overlaps, regions)):
                if value in self._written:
                    raise ValueError(
                        f"{self._name}: a reused result cannot be updated in place; pass a copy"
                    )
                buffers[value] = copy = relocated(buffer, value.meta, value.meta)
                arguments[position] = with_kind_of(Tensor(value.meta, copy), argument)
        for region in regions:
            region.note_write(self._name)
        return arguments

    def _before_writing(self, given: Sequence[Array]) -> None:
        """The plan takes each argument for a separate tensor."""
        arrays = {value: given[position] for value, position in self._arguments.items()}
        regions = {v: region_of(arrays[v]) if v in arrays else v.region for v in self._given}
        for target in self._written:
            for other, region in regions.items():
                at = self._arguments.get(target, self._arguments.get(other))
                if at is not None and other is not target and region.overlaps(regions[target]):
                    raise ValueError(
                        f"{self._parameters[at].where} shares memory with another operand, "
                        "and one is updated in place; pass a copy"
                    )
        for target in self._written:
            if target in arrays:
                library_of(arrays[target]).note_written(arrays[target])
            elif target in self._externals:
                self._externals[target].note_written()
            regions[target].note_write(self._name)

    def _picker(self, result: object) -> Callable[[Sequence[Array], Slots], Array]:
        """A function of the arguments and the outputs' buffers."""
        if not isinstance(result, Returned):
            return lambda given, buffers: result
        value, meta, (is_tensor, deciding) = result.value, result.value.meta, result.kind
        if (at := self._arguments.get(value)) is not None:
            return lambda given, buffers: to_tensor(given[at]) if is_tensor else given[at]
        if meta.is_number:
            return lambda given, buffers: buffers.get(value, value.data)
        is_tensor |= meta.device != HOST

        def pick(given: Sequence[Array], buffers: Slots) -> Array:
            buffer = buffers.get(value, value.data)
            if is_tensor or any(isinstance(given[i], Tensor) for i in deciding):
                return Tensor(meta, buffer)
            return buffer

        return pick


def _nester(nesting: Array) -> Callable[[list[Array]], Array]:
    if nesting is None:
        return itemgetter(0)
    if isinstance(nesting, tuple) and _is_flat(nesting):
        return getattr(nesting, "_make", tuple)
    return partial(rebuilt, nesting)


def _is_flat(nesting: Arrays) -> bool:
    return all(part is None for part in nesting)
