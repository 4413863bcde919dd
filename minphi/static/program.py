"""A built program, and a call to it."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import numpy as np

from minphi.core.devices import get_backend
from minphi.core.meta import HOST
from minphi.core.op import Array
from minphi.core.regions import region_at
from minphi.core.trees import leaves_like, rebuilt, tree_map
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.libraries import ExternalArray, is_foreign, records_ops, region_of
from minphi.eager.apply import is_compiling
from minphi.eager.tensor import Tensor, external_of, to_tensor
from minphi.eager.traced import with_kind_of
from minphi.eager.tracing import catching_trace, trace_for
from minphi.interop.foreign import FunctionScope
from minphi.static import passes
from minphi.static.arguments import Parameter, check_fit, check_fixed, reader, relocated
from minphi.static.listing import listing
from minphi.static.memory import plan_memory
from minphi.static.recorder import Kind
from minphi.static.replay import Replay
from minphi.static.steps import Role, Step, Value

_PLAIN = {Tensor, np.ndarray, float}


@dataclass(frozen=True)
class Returned:
    value: Value
    kind: Kind


class Program:
    """Call it as its function. Print it for the plan."""

    def __init__(
        self,
        function: Callable[..., Array],
        argument_nesting: tuple[Array, ...],
        parameters: list[Parameter],
        steps: list[Step],
        result_nesting: Array,
        results: list[Array],
        reuse_outputs: bool,
        externals: dict[Value, ExternalArray],
    ) -> None:
        self._externals = externals
        self._function, self._name = function, getattr(function, "__name__", "program")
        self._argument_nesting, self._nest = argument_nesting, _nester(result_nesting)
        self._is_flat = _is_flat(argument_nesting)
        self._results, self._reuse_outputs = results, reuse_outputs
        self._outputs = [value for value in values_of(results) if value.role is Role.COMPUTED]
        written = dict.fromkeys(value for step in steps for value in step.writes)
        self._parameters = [p._replace(is_written=p.value in written) for p in parameters]
        self._arguments = {p.value: i for i, p in enumerate(parameters) if p.value}

        moving = {*self._arguments, *([] if reuse_outputs else self._outputs)}
        self.steps = tuple(passes.with_staging(passes.with_host_work_first(steps), moving))
        self._slabs = plan_memory(self.steps, set(self._outputs))

        used = dict.fromkeys(value for step in self.steps for value in step.reads + step.writes)
        self._devices = sorted({value.meta.device for value in used} - {HOST, ""})
        self._fallbacks = [step.plan for step in self.steps if step.plan and step.fallback]
        self._given = [v for v in used if v.role is not Role.COMPUTED and not v.meta.is_number]
        self._written = [value for value in self._given if value in written]
        self._readers = [
            (i, reader(self._name, p)) for i, p in enumerate(self._parameters) if p.value
        ]
        self._pickers = list(map(self._picker, results))
        self._replays: dict[tuple[Array, ...], Replay] = {}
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
        results = values_of(self._results)
        return listing(
            self._name, self._parameters, self.steps, results, self._slabs, self.peak_bytes
        )

    def __call__(self, *args: Array) -> Array:
        if "torch" in sys.modules and is_compiling():
            return self._function(*args)
        is_flat = self._is_flat and len(args) == len(self._parameters)
        given = args if is_flat else self._leaves(args)
        if len(self._readers) < len(given):
            check_fixed(self._name, self._parameters, given)
        if catching_trace() or self._externals or not _PLAIN.issuperset(map(type, given)):
            if trace_for(given) or any(map(records_ops, [*given, *self._captured()])):
                for parameter, argument in zip(self._parameters, given, strict=True):
                    check_fit(self._name, parameter, argument)
                return self._function(*args)
            if any(map(is_foreign, given)):
                return self._call_as_tensors(given)
        for plan in self._fallbacks:
            permit_fallback(plan.selection, get_backend(plan.device))

        afterwards: list[Callable[[], None]] = []
        with self._lock:
            buffers = [read(given[position], afterwards) for position, read in self._readers]
            streams = tuple([get_backend(device).current_stream() for device in self._devices])
            replay = self._replays.get(streams) or self._load(streams)
            if self._reuse_outputs:
                given = self._apart_from(replay.outputs, given, buffers)
            if self._written:
                self._before_writing(given)
            outputs = replay.run(buffers)
            for finish in afterwards:
                finish()
        return self._nest([pick(given, outputs) for pick in self._pickers])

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
        names = [f"{self._name}: {parameter.name}" for parameter in self._parameters]
        with FunctionScope(given, names) as scope:
            results = self(*rebuilt(self._argument_nesting, scope.operands))
            return tree_map(scope.handed_back, results)

    def _leaves(self, args: tuple[Array, ...]) -> Sequence[Array]:
        given = leaves_like(self._argument_nesting, args)
        if given is None:
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(
                f"{self._name}: its {len(args)} arguments are not nested like the examples; "
                f"pass {len(self._argument_nesting)}, holding {names or 'nothing'}"
            )
        return given

    def _load(self, streams: tuple[Array, ...]) -> Replay:
        arguments = list(self._arguments)
        replay = Replay(self.steps, self._slabs, arguments, self._outputs, self._reuse_outputs)
        self._replays[streams] = replay
        return replay

    def _apart_from(
        self, outputs: list[Array], given: Sequence[Array], buffers: list[Array]
    ) -> list[Array]:
        """The last call's result may be this call's argument, which must outlast the run.

        Puts a copy in its place among `buffers`, and returns the arguments likewise.
        """
        arguments = list(given)
        regions = [region_at(v.meta, b) for v, b in zip(self._outputs, outputs, strict=True)]
        for i, (value, position) in enumerate(self._arguments.items()):
            if any(map(region_at(value.meta, buffers[i]).overlaps, regions)):
                if value in self._written:
                    raise ValueError(
                        f"{self._name}: a reused result cannot be updated in place; pass a copy"
                    )
                buffers[i] = relocated(buffers[i], value.meta, value.meta)
                arguments[position] = with_kind_of(Tensor(value.meta, buffers[i]), given[position])
        for region in regions:
            region.note_write(self._name)
        return arguments

    def _before_writing(self, given: Sequence[Array]) -> None:
        """The plan takes each argument for a separate tensor."""
        regions = {
            value: region_of(given[self._arguments[value]])
            if value.role is Role.ARGUMENT
            else value.region
            for value in self._given
        }
        for target in self._written:
            for other, region in regions.items():
                pair = [v for v in (target, other) if v.role is Role.ARGUMENT]
                if pair and other is not target and region.overlaps(regions[target]):
                    raise ValueError(
                        f"{self._name}: {self._parameters[self._arguments[pair[0]]].name} shares "
                        "memory with another operand, and one is updated in place; pass a copy"
                    )
        for target in self._written:
            position = self._arguments.get(target)
            external = (
                self._externals.get(target) if position is None else external_of(given[position])
            )
            if external:
                external.note_written()
            regions[target].note_write(self._name)

    def _picker(self, result: Array) -> Callable[[Sequence[Array], list[Array]], Array]:
        """A function of the arguments and the output buffers."""
        if not isinstance(result, Returned):
            return lambda given, outputs: result
        value, (is_tensor, deciding) = result.value, result.kind
        if value in self._arguments:
            position = self._arguments[value]
            return lambda given, outputs: (
                to_tensor(given[position]) if is_tensor else given[position]
            )
        meta, index = value.meta, self._outputs.index(value) if value in self._outputs else None
        if index is not None and meta.device != HOST and not meta.is_number:
            return lambda given, outputs: Tensor(meta, outputs[index])

        def pick(given: Sequence[Array], outputs: list[Array]) -> Array:
            buffer = value.data if index is None else outputs[index]
            if meta.is_number or not (
                is_tensor or any(isinstance(given[i], Tensor) for i in deciding)
            ):
                return buffer
            return Tensor(meta, buffer)

        return pick


def _nester(nesting: Array) -> Callable[[list[Array]], Array]:
    if nesting is None:
        return itemgetter(0)
    if isinstance(nesting, tuple) and _is_flat(nesting):
        return getattr(nesting, "_make", tuple)
    return partial(rebuilt, nesting)


def _is_flat(nesting: tuple[Array, ...]) -> bool:
    return all(part is None for part in nesting)


def values_of(results: Sequence[Array]) -> list[Value]:
    return list(dict.fromkeys(result.value for result in results if isinstance(result, Returned)))
