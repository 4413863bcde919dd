"""A built program, and a call to it."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from minphi.core.devices import get_backend
from minphi.core.meta import HOST
from minphi.dispatch.fallback import permit_fallback
from minphi.eager.foreign import (
    Lender,
    is_compiling,
    is_foreign,
    lender_of,
    records_ops,
    tell_lender,
)
from minphi.eager.operands import plain_operand
from minphi.eager.tensor import Tensor, to_tensor
from minphi.eager.tracing import CATCHING, trace_for, with_kind_of
from minphi.eager.trees import leaves_like, rebuilt, tree_map
from minphi.eager.visit import Visit
from minphi.eager.writes import WATCHES, note_write, region_at, region_of
from minphi.static import passes
from minphi.static.arguments import Parameter, check_fit, check_fixed, reader, relocated
from minphi.static.listing import listing
from minphi.static.memory import plan_memory
from minphi.static.recorder import Kind, region_of_value
from minphi.static.replay import Replay
from minphi.static.steps import Role, Step, Value

_PLAIN = {Tensor, np.ndarray, float}


@dataclass(frozen=True)
class Result:
    value: Value
    kind: Kind


class Program:
    """Call it as its function. Print it for the plan."""

    def __init__(
        self,
        function: Callable[..., Any],
        argument_nesting: tuple[Any, ...],
        parameters: list[Parameter],
        steps: list[Step],
        result_nesting: Any,
        results: list[Any],
        reuse_outputs: bool,
        lenders: dict[Value, Lender],
    ) -> None:
        self._lenders = lenders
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
        self._replays: dict[tuple[Any, ...], Replay] = {}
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

    def __call__(self, *args: Any) -> Any:
        if "torch" in sys.modules and is_compiling():
            return self._function(*args)
        is_flat = self._is_flat and len(args) == len(self._parameters)
        given = args if is_flat else self._leaves(args)
        if len(self._readers) < len(given):
            check_fixed(self._name, self._parameters, given)
        if CATCHING or self._lenders or not _PLAIN.issuperset(map(type, given)):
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

    def _captured(self) -> list[Any]:
        """The other libraries' arrays that the function uses without being given them."""
        for value, lender in self._lenders.items():
            if lender.has_moved():
                raise RuntimeError(
                    f"{self._name}: a {value.meta} array that it captured now has other memory; "
                    "build again, or pass the array as an argument"
                )
        return [lender.array for lender in self._lenders.values()]

    def _call_as_tensors(self, given: Sequence[Any]) -> Any:
        names = [f"{self._name}: {parameter.name}" for parameter in self._parameters]
        with Visit(given, names).of_function() as visit:
            results = self(*rebuilt(self._argument_nesting, visit.operands))
            return tree_map(visit.handed_back, results)

    def _leaves(self, args: tuple[Any, ...]) -> Sequence[Any]:
        given = leaves_like(self._argument_nesting, args)
        if given is None:
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(
                f"{self._name}: its {len(args)} arguments are not nested like the examples; "
                f"pass {len(self._argument_nesting)}, holding {names or 'nothing'}"
            )
        return given

    def _load(self, streams: tuple[Any, ...]) -> Replay:
        arguments = list(self._arguments)
        replay = Replay(self.steps, self._slabs, arguments, self._outputs, self._reuse_outputs)
        self._replays[streams] = replay
        return replay

    def _apart_from(
        self, outputs: list[Any], given: Sequence[Any], buffers: list[Any]
    ) -> list[Any]:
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
        for region in regions if WATCHES else ():
            note_write(region, self._name)
        return arguments

    def _before_writing(self, given: Sequence[Any]) -> None:
        """The plan takes each argument for a separate tensor."""
        regions = {
            value: region_of(plain_operand(given[self._arguments[value]], self._name))
            if value.role is Role.ARGUMENT
            else region_of_value(value)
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
            tell_lender(
                self._lenders.get(target) if position is None else lender_of(given[position])
            )
            if WATCHES:
                note_write(regions[target], self._name)

    def _picker(self, result: Any) -> Callable[[Sequence[Any], list[Any]], Any]:
        """A function of the arguments and the output buffers."""
        if not isinstance(result, Result):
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

        def pick(given: Sequence[Any], outputs: list[Any]) -> Any:
            buffer = value.data if index is None else outputs[index]
            if meta.is_number or not (
                is_tensor or any(isinstance(given[i], Tensor) for i in deciding)
            ):
                return buffer
            return Tensor(meta, buffer)

        return pick


def _nester(nesting: Any) -> Callable[[list[Any]], Any]:
    if nesting is None:
        return itemgetter(0)
    return tuple if type(nesting) is tuple and _is_flat(nesting) else partial(rebuilt, nesting)


def _is_flat(nesting: tuple[Any, ...]) -> bool:
    return all(part is None for part in nesting)


def values_of(results: Sequence[Any]) -> list[Value]:
    return list(dict.fromkeys(result.value for result in results if isinstance(result, Result)))
