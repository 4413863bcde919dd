"""A built program, and a call to it."""

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import numpy as np

from minphi.backends.cuda.install import gpu_backend
from minphi.core.backend import Buffer
from minphi.core.devices import backend_name, get_backend
from minphi.core.meta import BY_VALUE, HOST
from minphi.core.modes import checks_numerics
from minphi.core.op import Array, Arrays, Function
from minphi.core.regions import region_at
from minphi.core.text import printable
from minphi.core.trees import exact_reader, leaves_like, nesting_of, rebuilt
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.labels import check_labels
from minphi.dispatch.libraries import is_foreign, records_ops, region_of
from minphi.eager.apply import is_compiling
from minphi.eager.tensor import Tensor, to_tensor
from minphi.eager.traced import with_kind_of
from minphi.eager.tracing import catching_trace, trace_for
from minphi.interop.foreign import FunctionScope
from minphi.static import passes
from minphi.static.arguments import Parameter, named_leaves, relocated
from minphi.static.constants import check_in_place
from minphi.static.fixed import ATOMS, Snapshot
from minphi.static.listing import listing
from minphi.static.recorder import Recorder, Returned, values_of
from minphi.static.replay import Action, Libraries, Replay
from minphi.static.routes import (
    Finish,
    Replays,
    Route,
    fits,
    foreign_values,
    quick_scope,
    reader_for,
)
from minphi.static.schedule import schedule
from minphi.static.steps import Role
from minphi.static.writes import Writes

_PLAIN = {Tensor, np.ndarray, float, *ATOMS}
_MOST_ROUTES = _MOST_VARIANTS = 8  # since each may have buffers of its own
_programs = weakref.WeakSet["Program"]()


def _unlock_programs() -> None:
    """The thread that was running one does not exist in a forked child."""
    for program in _programs:
        program._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_programs)


class Program:
    """Call it as its function. Print it for the plan."""

    def __init__(
        self, function: Function, examples: Arrays, reuse_outputs: bool, fuse: bool = True
    ) -> None:
        self._function, self._name = function, getattr(function, "__name__", "program")
        self._parameters = [Parameter(self._name, *n) for n in named_leaves(function, examples)]
        self._arguments = {p.value: i for i, p in enumerate(self._parameters) if p.value}
        self._nesting = nesting_of(examples)
        self._is_flat, self._exact_leaves = _is_flat(self._nesting), exact_reader(examples)
        self._objects = [i for i, p in enumerate(self._parameters) if type(p.fixed) not in ATOMS]
        self._snapshot = Snapshot([self._parameters[at].fixed for at in self._objects])

        recorder = Recorder()
        nesting, results = recorder.trace(function, self._nesting, self._parameters)
        steps, results = recorder.finish(results)
        self._snapshot.settle(len(steps), recorder.constants.overlapping)
        externals = recorder.constants.externals
        self._captured = [(v, one) for v, ones in externals.items() for one in ones.values()]
        self._captured_arrays = [external.array for _, external in self._captured]
        # One of each type shows whether its library is tracing.
        self._samples = {type(e.array): e for v, e in self._captured if v.meta.size}
        self._returned, self._results = results, values_of(results)
        self._nest = _nester(nesting)
        steps = passes.without_dead_steps(steps, self._results)
        self._fallbacks = [step.plan for step in steps if step.plan and step.fallback]
        for plan in self._fallbacks:
            permit_fallback(plan.selection)

        self._outputs = [value for value in self._results if value.role is Role.COMPUTED]
        self._moving = {*self._arguments, *([] if reuse_outputs else self._outputs)}
        steps = passes.with_host_work_first(steps)
        scheduled = partial(schedule, steps, self._outputs, self._moving)
        self._schedule, self._unfused = scheduled(fuse), partial(scheduled, False)
        self.steps, self._fuse = self._schedule.records(), fuse

        devices = {value.meta.device for step in self.steps for value in step.operands}
        self._devices = sorted(devices - {HOST, BY_VALUE})
        self._writes = Writes(self._name, self.steps, self._parameters, externals)
        for parameter in self._parameters:
            parameter.is_written = parameter.value in self._writes.values
        self._reuse_outputs, self._variants = reuse_outputs, list[Program]()
        self._replays: Replays = {}
        self._routes: dict[tuple[type, ...], Route] = {}
        self._lock = threading.RLock()
        _programs.add(self)

    @property
    def peak_bytes(self) -> dict[str, int]:
        """For each device: the buffers and results, without arguments or a kernel's scratch."""
        totals = Counter[str]()
        for slab in set(self._schedule.slabs.values()):
            totals[slab.device] += slab.nbytes
        for value in self._outputs:
            if not value.meta.is_number:
                totals[value.meta.device] += value.meta.nbytes
        return dict(sorted(totals.items()))

    def __repr__(self) -> str:
        peaks = ", ".join(f"{n:,} bytes on {device}" for device, n in self.peak_bytes.items())
        plan = listing(self._parameters, self._schedule, self._results)
        return f"{printable(self._name)}{plan}\npeak memory: {peaks or '0 bytes'}"

    def __call__(self, *args: Array) -> Array:
        if "torch" in sys.modules and is_compiling():
            return self._function(*args)
        is_flat = self._is_flat and len(args) == len(self._parameters)
        given = args if is_flat else self._exact_leaves(args)
        if given is None:
            return self._call_variant(args)
        if self._objects and not self._snapshot.matches([given[at] for at in self._objects]):
            return self._op_by_op(args, given)
        if (catching_trace() and trace_for(())) or (self._captured and self._is_followed()):
            return self._op_by_op(args, given)
        route = self._routes.get(tuple(map(type, given)))
        if route is None or (read := route.read(given)) is None:
            others = [argument for argument in given if type(argument) not in _PLAIN]
            if trace_for(others) or any(map(records_ops, others)):
                return self._op_by_op(args, given)
            route = None if route else self._new_route(given)
            if route is None or (read := route.read(given)) is None:
                return self._run_adapted(given)
        if route.leaders:
            with route.quick_scope() or self._scope(given, route.leaders):
                return route.finish(*self._run(given, *read, route.replays, route.libraries))
        return route.finish(*self._run(given, *read, route.replays, route.libraries))

    def _call_variant(self, args: Arrays) -> Array:
        """The function can tell these containers from the examples', so it is traced again."""
        for variant in self._variants:
            if variant._exact_leaves(args) is not None:
                return variant(*args)
        given = self._leaves(args)
        pairs = list(zip(self._parameters, given, strict=True))
        # As an example, an int in a float's place would be fixed.
        is_unfit = any(p.value and (type(one) is int or records_ops(one)) for p, one in pairs)
        if is_unfit or trace_for(given) or len(self._variants) >= _MOST_VARIANTS:
            return self._op_by_op(args, given)
        for parameter, argument in pairs:
            parameter.check(argument)
        variant = Program(self._function, args, self._reuse_outputs, self._fuse)
        self._variants.append(variant)
        return variant(*args)

    def _op_by_op(self, args: Arrays, given: Sequence[Array]) -> Array:
        for parameter, argument in zip(self._parameters, given, strict=True):
            parameter.check(argument)
        return self._function(*args)

    def _run(
        self,
        given: Sequence[Array],
        buffers: list[Buffer],
        addresses: list[Buffer],
        replays: Replays,
        libraries: Libraries,
        is_adapted: bool = False,
    ) -> tuple[Sequence[Array], list[Buffer]]:
        """The arguments as the results may refer to them, and the outputs."""
        for plan in self._fallbacks:
            permit_fallback(plan.selection, get_backend(plan.device))
        with self._lock:
            streams = tuple(map(_stream_on, self._devices)) if self._devices else ()
            # A check must see each op's result, so it has a replay of its own, without fusion.
            is_checked = checks_numerics()
            if (replay := replays.get(key := (*streams, None) if is_checked else streams)) is None:
                arguments = [parameter.value for parameter in self._parameters]
                steps, slabs = self._unfused() if is_checked else self._schedule
                replay = replays[key] = Replay(
                    steps, slabs, arguments, self._outputs, self._moving, libraries
                )
            if replay.reused:
                given = self._apart_from(replay, given, buffers, addresses, is_adapted)
            if self._writes.values:
                self._writes.prepare(given, None if is_adapted else addresses)
            return given, replay.run(buffers, addresses)

    def _run_adapted(self, given: Sequence[Array]) -> Array:
        """For arguments that must be imported or copied first."""
        names = (parameter.name for parameter in self._parameters)
        check_labels(self._name, zip(names, given, strict=True), broadcasts=False)
        if not any(map(is_foreign, given)):
            return self._nest(self._adapted_results(given))
        with self._scope(given, range(len(given))) as scope:
            results = self._adapted_results(scope.operands)
            return self._nest(list(map(scope.restorer(given), results)))

    def _adapted_results(self, given: Sequence[Array]) -> list[Array]:
        afterwards: list[Action] = []
        with self._lock:
            pairs = list(zip(self._parameters, given, strict=True))
            buffers = [parameter.read(argument, afterwards) for parameter, argument in pairs]
            addresses = [
                p.value and BUFFERS.address_reader(p.value.meta)(buffer)
                for p, buffer in zip(self._parameters, buffers, strict=True)
            ]
            given, outputs = self._run(given, buffers, addresses, self._replays, {}, True)
            for finish in afterwards:
                finish()
        return [pick(given, outputs) for pick in self._pickers(given, {})]

    def _scope(self, given: Sequence[Array], places: Sequence[int]) -> FunctionScope:
        names = [self._parameters[at].where for at in places]
        return FunctionScope([given[at] for at in places], names)

    def _is_followed(self) -> bool:
        """Whether another library must see the ops on an array that the function captured."""
        for value, external in self._captured:
            if external.has_moved():
                check_in_place(external, f"{self._name}: a {value.meta} array that it captured")
        arrays = self._captured_arrays
        if self._samples and all(e.library.is_plain(e.array) for e in self._samples.values()):
            # Only autograd is left, and it follows all that require gradients, or none.
            arrays = [array for array in arrays if getattr(array, "requires_grad", False)][:1]
        return any(map(records_ops, arrays))

    def _new_route(self, given: Sequence[Array]) -> Route | None:
        if len(self._routes) >= _MOST_ROUTES or not all(map(fits, self._parameters, given)):
            return None
        if (found := foreign_values(self._parameters, given, self._returned)) is None:
            return None
        libraries, leaders = found
        if libraries and not self._moving.issuperset(self._outputs):
            return None
        nest, pickers = self._nest, self._pickers(given, libraries)

        # Most often the results are the outputs' own buffers, in order.
        marks = [object() for _ in self._outputs]
        picked = [pick(given, marks) for pick in pickers]
        are_outputs = list(map(id, picked)) == list(map(id, marks))

        def finish(given: Sequence[Array], outputs: list[Buffer]) -> Array:
            return nest(outputs if are_outputs else [pick(given, outputs) for pick in pickers])

        read, replays = reader_for(self._parameters, given), {} if libraries else self._replays
        scope = quick_scope([given[at] for at in leaders])
        route = Route(read, finish, replays, libraries, leaders, scope)
        return self._routes.setdefault(tuple(map(type, given)), route)

    def _leaves(self, args: Arrays) -> Sequence[Array]:
        given = leaves_like(self._nesting, args)
        if given is None:
            names = ", ".join(parameter.name for parameter in self._parameters)
            raise TypeError(
                f"{self._name}: its {len(args)} arguments are not nested like the examples; "
                f"pass {len(self._nesting)}, holding {names or 'nothing'}"
            )
        return given

    def _apart_from(
        self,
        replay: Replay,
        given: Sequence[Array],
        buffers: list[Buffer],
        addresses: list[Buffer],
        is_adapted: bool,
    ) -> Sequence[Array]:
        """The last call's result may be this call's argument, which must outlast the run.

        Puts a copy in its place in `buffers` and `addresses`, and returns the arguments likewise.
        """
        arguments = list(given)
        if is_adapted or addresses != replay.apart_at:
            apart_at = None if is_adapted else addresses.copy()
            for value, at in self._arguments.items():
                own = region_of(given[at]) if is_adapted else region_at(value.meta, buffers[at])
                if replay.holds(own):
                    if value in self._writes.values:
                        raise ValueError(
                            f"{self._name}: a reused result cannot be updated in place; pass a copy"
                        )
                    buffers[at] = copy = relocated(buffers[at], value.meta, value.meta)
                    addresses[at], apart_at = BUFFERS.address_reader(value.meta)(copy), None
                    arguments[at] = with_kind_of(Tensor(value.meta, copy), given[at])
            replay.apart_at = apart_at
        for region in replay.reused:
            if region.space.watches:
                region.note_write(self._name)
        return arguments

    def _pickers(self, given: Sequence[Array], libraries: Libraries) -> list[Finish]:
        """One for each result, for arguments of these types."""
        tensors = sum(1 << at for at, one in enumerate(given) if isinstance(one, Tensor))
        places = {value: at for at, value in enumerate(self._outputs)}

        def picker(result: object) -> Finish:
            if not isinstance(result, Returned):
                return lambda given, outputs: result
            value, meta = result.value, result.value.meta
            is_own = value in libraries
            if (at := self._arguments.get(value)) is not None:
                if result.kind.is_tensor and not is_own:
                    return lambda given, outputs: to_tensor(given[at])
                return lambda given, outputs: given[at]
            is_tensor = not (is_own or meta.is_number) and result.is_tensor(tensors)
            if (place := places.get(value)) is None:
                return lambda given, outputs: Tensor(meta, value.data) if is_tensor else value.data
            if is_tensor:
                return lambda given, outputs: Tensor(meta, outputs[place])
            return lambda given, outputs: outputs[place]

        return list(map(picker, self._returned))


def _stream_on(device: str) -> object:
    """Not a GPU's handle, since one handle stands for every thread's own default stream."""
    handle = get_backend(device).current_stream()
    return (
        gpu_backend(device).stream(handle) if handle and backend_name(device) == "GPU" else handle
    )


def _nester(nesting: Array) -> Callable[[list[Array]], Array]:
    if nesting is None:
        return itemgetter(0)
    if isinstance(nesting, list) and _is_flat(nesting):
        return list
    if isinstance(nesting, tuple) and _is_flat(nesting):
        return getattr(nesting, "_make", tuple)
    return partial(rebuilt, nesting)


def _is_flat(nesting: Sequence[Array]) -> bool:
    return all(part is None for part in nesting)
