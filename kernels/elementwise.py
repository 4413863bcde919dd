"""A formula as a kernel, on whichever backend the call is for, and its derivative as another."""

import importlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from minphi.backends.cuda.install import check_installed
from minphi.core.attributes import Attributes
from minphi.core.cache import Cache
from minphi.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, DType, compute_dtype
from minphi.core.kernel import Launch, PlannedKernel, Signature, Usage, Wiring
from minphi.core.meta import TensorMeta, number_meta
from minphi.kernels.compile.cache import compile_lock
from minphi.kernels.expr.deriving import gradients
from minphi.kernels.expr.graph import Graph, as_text, hoisted, host_function, values_only
from minphi.kernels.expr.nodes import Level, Node, cast, constant, parameter, substitute, walk
from minphi.kernels.expr.operations import Untraceable
from minphi.kernels.expr.symbols import arithmetic_dtype
from minphi.kernels.expr.tracing import Argument
from minphi.kernels.plan.body import Formula
from minphi.kernels.plan.loops import Loop, plan_loops

ENGINES = {"CPU": "minphi.kernels.cpu.map.launch", "GPU": "minphi.kernels.cuda.map.launch"}
_imported = lru_cache(maxsize=len(ENGINES))(importlib.import_module)
_MOST_FORMS = 256  # of one formula

Arguments: TypeAlias = Mapping[str, Argument]
Results: TypeAlias = list[Node | None]
Align: TypeAlias = Callable[[Signature], Signature]


class Form(NamedTuple):
    """A formula for one set of dtypes, absent operands and wanted results."""

    formula: Formula
    reads: tuple[int, ...]  # the operand behind each parameter: the host's numbers, then the inputs
    usage: Usage
    text: Callable[[], str]
    numbers: tuple[TensorMeta, ...] = ()
    compute_numbers: Callable[[Attributes], Attributes] | None = None


class FormulaKernel(PlannedKernel):
    elementwise = True
    is_gradient = False  # so it may sum its results
    align: Align | None = None  # restates a call whose tensors do not line up by broadcasting
    conditions: frozenset[str] = frozenset()  # the inputs that it takes only as true or false

    def __init__(self, name: str, names: Sequence[str]) -> None:
        """`names` are those of the op's arguments that it takes."""
        self.name, self.names = name, tuple(names)
        self._forms = Cache[Hashable, Form](_MOST_FORMS)

    @abstractmethod
    def results(self, arguments: Arguments, dtype: DType, wanted: Sequence[bool]) -> Results:
        """It raises Untraceable."""

    @abstractmethod
    def untraced(self, reason: str, signature: Signature, arguments: Arguments) -> Form: ...

    @property
    def is_fixed(self) -> bool:
        """Whether it will always compute what it does now."""
        return True

    def derivative(self, wiring: Wiring) -> PlannedKernel | None:
        return DerivedKernel(self, wiring)

    def plan(self, signature: Signature) -> Launch:
        aligned = self.align(signature) if self.align else signature
        form = self.form(aligned)
        launch = _bind(self.loops(form, aligned, signature.backend.name), signature)
        return Launch(launch.run, form.compute_numbers) if form.numbers else launch

    def listing(self, signature: Signature, kind: str) -> str:
        signature = self.align(signature) if self.align else signature
        form, backend = self.form(signature), "GPU" if kind == "ptx" else "CPU"
        if kind == "formula":
            return form.text()
        if backend == "GPU":
            check_installed()
        loops = self.loops(form, signature, backend)
        return "\n".join(dict.fromkeys(map(_imported(ENGINES[backend]).listing, loops)))

    def loops(self, form: Form, signature: Signature, backend: str) -> list[Loop]:
        inputs = [meta if name in self.names else None for name, meta in signature.inputs.items()]
        operands, outputs = [*form.numbers, *inputs], list(signature.outputs)
        piece_length = _imported(ENGINES[backend]).piece_length
        loops = plan_loops(form.formula, form.reads, operands, outputs, piece_length)
        if loops is None or (loops and loops[0].body.sums and not (self.is_gradient or self.align)):
            given = ", ".join(f"{n} {m.shape}" for n, m in signature.inputs.items() if m)
            raise ValueError(
                f"{self.name}: a formula cannot give results of shapes "
                f"{[meta.shape for meta in outputs if meta]} from {given}; "
                "give the op a shape rule that broadcasts, such as ElementwiseInferMeta"
            )
        return loops

    def form(self, signature: Signature) -> Form:
        inputs, attributes = signature.inputs, signature.attributes
        key: tuple[object, ...] = (
            signature.dtype,
            signature.integers,
            *inputs,
            *[
                meta and name in signature.integers and meta.dtype.char
                for name, meta in inputs.items()
            ],
            *[(n, v if type(v) is bool else type(v)) for n, v in attributes.items()],
            *[meta and (meta.dtype in FLOATS or meta.dtype.char) for meta in signature.outputs],
        )
        if form := self._forms.get(key):
            return form
        with compile_lock:
            arguments = self._arguments(signature)
            try:
                form = self._traced(signature, arguments)
            except Untraceable as error:
                form = self.untraced(str(error), signature, arguments)
            return self._forms.add(key, form) if self.is_fixed else form

    def _arguments(self, signature: Signature) -> Arguments:
        arguments, computed = dict[str, Argument](), compute_dtype(signature.dtype)
        for name, meta in signature.inputs.items():
            dtype = BOOL if name in self.conditions else computed
            if meta and name in signature.integers - self.conditions and meta.dtype not in FLOATS:
                is_unsigned = computed == UINT64
                dtype = UINT64 if is_unsigned else arithmetic_dtype(meta.dtype, computed)
            arguments[name] = meta and parameter(name, dtype)
        for name, value in signature.attributes.items():
            if value is None or type(value) is bool:
                arguments[name] = value
            elif isinstance(value, int | float):
                arguments[name] = parameter(
                    name, INT64 if type(value) is int else FLOAT64, Level.CALL
                )
        return arguments

    def _traced(self, signature: Signature, arguments: Arguments) -> Form:
        computed, dtypes = compute_dtype(signature.dtype), result_dtypes(signature)
        wanted = [meta is not None for meta in signature.outputs]
        found = self.results(arguments, computed if computed in FLOATS else FLOAT64, wanted)
        marked = [
            cast(node, dtype) if node and is_wanted else constant(0, dtype)
            for node, dtype, is_wanted in zip(found, dtypes, wanted, strict=True)
        ]
        numbers, in_kernel = hoisted(results := values_only(marked))
        names, used = list(signature.inputs), set(walk(in_kernel))
        present = {n: node for n in names if isinstance(node := arguments[n], Node)}
        # A loop needs an operand. The last one that is given is sure to have memory.
        read = {n: node for n, node in present.items() if node in used} or dict(
            [pair for pair in present.items() if pair[0] in self.names][-1:]
        )
        graph = Graph(self.name, [*numbers.values(), *read.values()], in_kernel)
        shown = [node for node, is_wanted in zip(results, wanted, strict=True) if is_wanted]
        named = set(walk(marked))  # a further derivative may read what only a custom gradient takes
        needed = frozenset([*read, *[name for name, node in present.items() if node in named]])
        return Form(
            Formula(graph, computed, tuple([node.dtype for node in graph.parameters]), dtypes),
            (*range(len(numbers)), *[len(numbers) + names.index(name) for name in read]),
            Usage(needed, tuple([node is not None for node in found])),
            lambda: as_text(self.name, list(arguments), shown),
            tuple([number_meta(node.dtype) for node in numbers]),
            host_function(list(numbers), list(signature.attributes)),
        )


def result_dtypes(signature: Signature) -> tuple[DType, ...]:
    """The engine rounds a float result, since it may first have to sum it."""
    computed = compute_dtype(signature.dtype)
    return tuple([m.dtype if m and m.dtype not in FLOATS else computed for m in signature.outputs])


class DerivedKernel(FormulaKernel):
    is_gradient = is_derived = True

    def __init__(self, forward: FormulaKernel, wiring: Wiring) -> None:
        taken = [*map(wiring.arguments.get, forward.names), *wiring.outputs, *wiring.out_grads]
        super().__init__(wiring.name, list(filter(None, taken)))
        self._forward, self._wiring, self.align = forward, wiring, forward.align
        self.keeps_kinds, self.is_users = forward.keeps_kinds, forward.is_users
        self.conditions = frozenset(filter(None, map(wiring.arguments.get, forward.conditions)))

    @property
    def is_fixed(self) -> bool:
        return self._forward.is_fixed

    def keep_values(self) -> None:
        self._forward.keep_values()

    def fingerprint(self) -> str:
        return f"{self._forward.fingerprint()}'"

    def usage(self, signature: Signature) -> Usage:
        return self.form(signature).usage

    def plan(self, signature: Signature) -> Launch:
        self.form(signature)  # a call that fails fixes nothing
        self.keep_values()
        return super().plan(signature)

    def results(self, arguments: Arguments, dtype: DType, wanted: Sequence[bool]) -> Results:
        wiring, given, lacking = self._wiring, dict[str, Argument](), dict[Argument, str]()
        for name in self._forward.names:
            own = wiring.arguments.get(name)
            if own is None and name in wiring.optional:
                raise Untraceable(f"{self.name} does not take {name}, which may be None")
            given[name] = arguments[own] if own else parameter(f"{name} of {self.name}", dtype)
            if own is None or own in wiring.unread:
                lacking[given[name]] = name
        seeds = [arguments[name] if name else None for name in wiring.out_grads]
        values = self._forward.results(given, dtype, [seed is not None for seed in seeds])
        pairs = [(v, s) for v, s in zip(values, seeds, strict=True) if v and isinstance(s, Node)]
        varying = {
            name: node
            for name, is_wanted in zip(wiring.gradients, wanted, strict=True)
            if is_wanted and isinstance(node := given.get(name), Node) and node.is_float
        }
        ends, weights = [cast(value, dtype) for value, _ in pairs], [seed for _, seed in pairs]
        found = gradients(ends, weights, [*varying.values()], dtype)
        # A backward entry may take the forward op's results in place of some of its arguments.
        # Where it has a choice it recomputes them, since a half type has rounded them.
        if lacking.keys() & walk(values_only(found)):
            saved = [arguments[n] if n and n not in wiring.unread else None for n in wiring.outputs]
            both = zip(values, saved, strict=True)
            found = substitute(found, {v: s for v, s in both if v and isinstance(s, Node)})
        for name in filter(None, map(lacking.get, walk(values_only(found)))):
            raise Untraceable(f"it needs the values of {name}, which {self.name} lacks")
        by_name = dict(zip(varying, found, strict=True))
        return [by_name.get(name, constant(0, dtype)) for name in wiring.gradients]

    def untraced(self, reason: str, signature: Signature, arguments: Arguments) -> Form:
        pairs = zip(self._wiring.gradients, signature.outputs, strict=True)
        raise NotImplementedError(
            f"{self._wiring.forward}: no gradient for {', '.join(n for n, meta in pairs if meta)} "
            f"can be derived, since {reason}; write one, as a `.gradient` formula or as the kernel "
            "of a `backward` entry"
        )


def _bind(loops: list[Loop], signature: Signature) -> Launch:
    backend, engine = signature.backend, _imported(ENGINES[signature.backend.name])
    launches: list[Launch] = [engine.bind_loop(loop, backend) for loop in loops]
    if len(launches) == 1:
        return launches[0]
    sizes = [size for loop in loops for size in loop.temporaries]

    def launch_all(*addresses: object) -> None:
        temporaries = list(map(backend.allocate, sizes))
        addresses += tuple([memory.pointer for memory in temporaries])
        for launch in launches:
            launch.run(*addresses)

    return Launch(launch_all)
