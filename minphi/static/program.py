"""`build`, and the program that it returns."""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minphi.core.devices import get_backend
from minphi.core.meta import HOST, dense_meta
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.inplace import overlaps_itself
from minphi.eager.apply import is_operand, plain_operand
from minphi.eager.spec import TensorSpec
from minphi.eager.tensor import Tensor, to_tensor
from minphi.eager.tracing import CATCHING, meta_of, trace_for, with_kind_of
from minphi.eager.trees import leaves, leaves_like, rebuilt, tree_map
from minphi.eager.writes import WATCHES, note_write, region_at, region_of
from minphi.static import passes
from minphi.static.arguments import Parameter, check_fit, check_fixed, reader, relocated
from minphi.static.listing import listing
from minphi.static.memory import plan_memory
from minphi.static.recorder import Kind, Recorder, Symbol, kind_of, region_of_value
from minphi.static.replay import Replay
from minphi.static.steps import Role, Step, Value

_PLAIN = {Tensor, np.ndarray, float}


def build(f: Callable[..., Any], *examples: Any, reuse_outputs: bool = False) -> "Program":
    """Traces `f` once, on arrays or TensorSpecs, and plans its kernels and memory. Nothing runs.

    With `reuse_outputs`, each call writes its results where the last one did.
    """
    if not callable(f):
        raise TypeError(f"build: got {f!r:.60}; pass a function first")
    parameters = list(_parameters(f, examples))
    recorder = Recorder()
    nesting, results = _trace(recorder, f, examples, parameters)
    steps, copies = recorder.finish(_values(results))
    results = [
        _Result(copies.get(r.value, r.value), r.kind) if isinstance(r, _Result) else r
        for r in results
    ]
    steps = passes.without_dead_steps(steps, _values(results))
    for step in steps:
        if step.plan and step.fallback:
            permit_fallback(step.plan.selection)
    return Program(
        f, tree_map(lambda _: None, examples), parameters, steps, nesting, results, reuse_outputs
    )


@dataclass(frozen=True)
class _Result:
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
    ) -> None:
        self._function, self._name = function, getattr(function, "__name__", "program")
        self._argument_nesting, self._result_nesting = argument_nesting, result_nesting
        self._is_flat = all(part is None for part in argument_nesting)
        self._results, self._reuse_outputs = results, reuse_outputs
        self._outputs = [value for value in _values(results) if value.role is Role.COMPUTED]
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
        results = _values(self._results)
        return listing(
            self._name, self._parameters, self.steps, results, self._slabs, self.peak_bytes
        )

    def __call__(self, *args: Any) -> Any:
        is_flat = self._is_flat and len(args) == len(self._parameters)
        given = args if is_flat else self._leaves(args)
        if len(self._readers) < len(given):
            check_fixed(self._name, self._parameters, given)
        if (CATCHING or not _PLAIN.issuperset(map(type, given))) and trace_for(given):
            for parameter, argument in zip(self._parameters, given, strict=True):
                check_fit(self._name, parameter, argument)
            return self._function(*args)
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
        results = [pick(given, outputs) for pick in self._pickers]
        return (
            results[0] if self._result_nesting is None else rebuilt(self._result_nesting, results)
        )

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
        for target in self._written if WATCHES else ():
            note_write(regions[target], self._name)

    def _picker(self, result: Any) -> Callable[[Sequence[Any], list[Any]], Any]:
        """A function of the arguments and the output buffers."""
        if not isinstance(result, _Result):
            return lambda given, outputs: result
        value, (is_tensor, deciding) = result.value, result.kind
        if value in self._arguments:
            position = self._arguments[value]
            return lambda given, outputs: (
                to_tensor(given[position]) if is_tensor else given[position]
            )
        meta, index = value.meta, self._outputs.index(value) if value in self._outputs else None
        is_tensor |= meta.device != HOST

        def pick(given: Sequence[Any], outputs: list[Any]) -> Any:
            buffer = value.data if index is None else outputs[index]
            if meta.is_number or not (
                is_tensor or any(isinstance(given[i], Tensor) for i in deciding)
            ):
                return buffer
            return Tensor(meta, buffer)

        return pick


def _parameters(f: Callable[..., Any], examples: tuple[Any, ...]) -> Iterator[Parameter]:
    """Arrays and Python floats may change between calls. All else is fixed."""
    try:
        signature = inspect.signature(f).parameters.values()
        names = [p.name for p in signature if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    for position, example in enumerate(examples):
        stem, parts = (
            names[position] if position < len(names) else f"arg{position}",
            leaves(example),
        )
        for number, leaf in enumerate(parts):
            name = stem if leaf is example else f"{stem}[{number}]"
            if isinstance(leaf, TensorSpec):
                yield Parameter(name, Value(leaf._meta, Role.ARGUMENT))
            elif is_operand(leaf) and not isinstance(leaf, int):
                meta = meta_of(plain_operand(leaf, f"build: {name}"))
                if overlaps_itself(meta.shape, meta.strides, 1):  # it could hold no other argument
                    meta = dense_meta(meta.shape, meta.dtype, meta.device)
                yield Parameter(name, Value(meta, Role.ARGUMENT))
            else:
                yield Parameter(name, None, leaf)


def _trace(
    recorder: Recorder, f: Callable[..., Any], examples: Any, parameters: list[Parameter]
) -> tuple[Any, list[Any]]:
    """How the results are nested, and a `_Result` or a constant for each."""
    symbols = [
        Symbol(recorder, p.value, Kind(arguments=frozenset([i]))) if p.value else p.example
        for i, p in enumerate(parameters)
    ]

    def result(leaf: Any) -> Any:
        value = isinstance(leaf, Tensor | np.ndarray) and recorder.value_of(
            plain_operand(leaf, "build")
        )
        return _Result(value, kind_of([leaf])) if value else leaf

    try:
        with recorder.catching_every_op():
            returned = f(*rebuilt(examples, symbols))
        recorder.check_results(returned)
    finally:
        recorder.is_open = False
    return tree_map(lambda _: None, returned), list(map(result, leaves(returned)))


def _values(results: Sequence[Any]) -> list[Value]:
    return list(dict.fromkeys(result.value for result in results if isinstance(result, _Result)))
