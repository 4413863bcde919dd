"""A formula as a kernel, on whichever backend and engine the call is for."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, TypeAlias

from minphi.backends.cuda.install import check_installed
from minphi.core.attributes import Attributes
from minphi.core.cache import Cache
from minphi.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, UINT64, DType, compute_dtype
from minphi.core.kernel import Launch, ListItem, PlannedKernel, Signature, Usage
from minphi.core.meta import TensorMeta, number_meta
from minphi.kernels.compile.cache import compile_lock
from minphi.kernels.engines import bind_loops, bind_row_loop, engine
from minphi.kernels.expr.graph import Graph, as_text, hoisted, host_function, values_only
from minphi.kernels.expr.nodes import (
    EXTREMES,
    Level,
    Node,
    cast,
    constant,
    parameter,
    walk,
)
from minphi.kernels.expr.operations import Untraceable
from minphi.kernels.expr.symbols import arithmetic_dtype
from minphi.kernels.expr.tracing import Argument
from minphi.kernels.plan.body import Formula
from minphi.kernels.plan.loops import Loop, Tensors, plan_loops
from minphi.kernels.plan.row_loops import RowLoop, plan_row_loop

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
    along_rows = False  # it may call `minphi.row`, and runs on the row engine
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

    def usage(self, signature: Signature) -> Usage | None:
        if not (self.is_gradient or self.along_rows):
            return None
        return self.form(self.aligned(signature) if self.along_rows else signature).usage

    def aligned(self, signature: Signature) -> Signature:
        return self.align(signature) if self.align else signature

    def planning(self, signature: Signature) -> AbstractContextManager[None]:
        """Surrounds the work that compiles it for a call."""
        return nullcontext()

    def plan(self, signature: Signature) -> Launch:
        with self.planning(signature):
            form, backend = self.form(aligned := self.aligned(signature)), signature.backend
            if self.along_rows:
                tensors = [*self._operands(form, aligned), *aligned.outputs]
                launch = bind_row_loop(self.row_loop(form, aligned), tensors, backend)
            else:
                launch = bind_loops(self.loops(form, aligned, backend.name), backend)
        return Launch(launch.run, form.compute_numbers) if form.numbers else launch

    def plan_item(self, signature: Signature, varying: Collection[str]) -> ListItem | None:
        if self.along_rows:
            return None
        with self.planning(signature):
            form, backend = self.form(aligned := self.aligned(signature)), signature.backend
            loops = self.loops(form, aligned, backend.name)
            if len(loops) != 1 or loops[0].body.sums:
                return None
            differs = [any(name in varying for name in signature.attributes)] * len(form.numbers)
            differs += [name in varying for name in signature.inputs]
            item: ListItem | None = engine(backend.name, "map", "lists").plan_item(
                loops[0], differs, backend
            )
        return item._replace(numbers=form.compute_numbers) if item and form.numbers else item

    def listing(self, signature: Signature, kind: str) -> str:
        signature = self.aligned(signature)
        form, backend = self.form(signature), "GPU" if kind == "ptx" else "CPU"
        if kind == "formula":
            return form.text()
        if backend == "GPU":
            check_installed()
        if self.along_rows:
            return str(engine(backend, "rows").listing(self.row_loop(form, signature)))
        loops = self.loops(form, signature, backend)
        return "\n".join(dict.fromkeys(map(engine(backend, "map").listing, loops)))

    def loops(self, form: Form, signature: Signature, backend: str) -> list[Loop]:
        tensors = self._operands(form, signature), list(signature.outputs)
        loops = plan_loops(form.formula, form.reads, *tensors, engine(backend, "map").piece_length)
        if loops is None or (loops and loops[0].body.sums and not (self.is_gradient or self.align)):
            raise self._misfit(signature, "ElementwiseInferMeta")
        return loops

    def row_loop(self, form: Form, signature: Signature) -> RowLoop:
        tensors = self._operands(form, signature), list(signature.outputs)
        loop = plan_row_loop(form.formula, form.reads, *tensors, _row_axis(signature))
        if loop and not self.is_gradient:  # only a gradient may be summed
            short = [loop.body.operands[n].result for n in loop.body.row_sums]
            loop = (
                loop if all(form.usage.shared[i] for i in short) and not loop.temporaries else None
            )
        if loop is None:
            raise self._misfit(signature, "RowInferMeta")
        return loop

    def _operands(self, form: Form, signature: Signature) -> Tensors:
        """A row formula's shape may come from an input that it does not read."""
        inputs = signature.inputs.items()
        return [
            *form.numbers,
            *[m if self.along_rows or n in self.names else None for n, m in inputs],
        ]

    def _misfit(self, signature: Signature, rule: str) -> ValueError:
        given = ", ".join(f"{n} {m.shape}" for n, m in signature.inputs.items() if m)
        return ValueError(
            f"{self.name}: a formula cannot give results of shapes "
            f"{[meta.shape for meta in signature.outputs if meta]} from {given}; "
            f"give the op a shape rule that broadcasts, such as {rule}"
        )

    def form(self, signature: Signature) -> Form:
        inputs, attributes = signature.inputs, signature.attributes
        key: tuple[object, ...] = (
            signature.dtype,
            signature.integers,
            self._shared_inputs(signature),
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

    def _shared_inputs(self, signature: Signature) -> tuple[str, ...]:
        """Those that have one value a row."""
        if not self.along_rows:
            return ()
        axis, inputs = _row_axis(signature), signature.inputs.items()
        return tuple([n for n, m in inputs if m and (len(m.shape) < -axis or m.shape[axis] == 1)])

    def _arguments(self, signature: Signature) -> Arguments:
        arguments, computed = dict[str, Argument](), compute_dtype(signature.dtype)
        shared = self._shared_inputs(signature)
        for name, meta in signature.inputs.items():
            dtype = BOOL if name in self.conditions else computed
            if meta and name in signature.integers - self.conditions and meta.dtype not in FLOATS:
                is_unsigned = computed == UINT64
                dtype = UINT64 if is_unsigned else arithmetic_dtype(meta.dtype, computed)
            arguments[name] = meta and parameter(
                name, dtype, Level.ROW if name in shared else Level.ELEMENT
            )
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
            Usage(
                needed,
                tuple([node is not None for node in found]),
                tuple([node.level is not Level.ELEMENT for node in results]),
                any(node.op in EXTREMES for node in graph.nodes),
            ),
            lambda: as_text(self.name, list(arguments), shown),
            tuple([number_meta(node.dtype) for node in numbers]),
            host_function(list(numbers), list(signature.attributes)),
        )


def _row_axis(signature: Signature) -> int:
    """Counted from the end."""
    axis = signature.attributes.get("axis", -1)
    rank = max([len(meta.shape) for meta in signature.inputs.values() if meta])
    return int(axis if axis < 0 else axis - (rank or 1))


def result_dtypes(signature: Signature) -> tuple[DType, ...]:
    """The engine rounds a float result, since it may first have to sum it."""
    computed = compute_dtype(signature.dtype)
    return tuple([m.dtype if m and m.dtype not in FLOATS else computed for m in signature.outputs])
