"""Several elementwise calls as one formula, which rounds wherever they would have stored."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from minphi.core.attributes import Attributes
from minphi.core.backend import Backend
from minphi.core.dtypes import DType
from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.core.meta import TensorMeta, number_meta
from minphi.kernels.compile.captures import FormulaError
from minphi.kernels.engines import bind_loops, engine
from minphi.kernels.expr.folding import LIBRARY
from minphi.kernels.expr.graph import Graph
from minphi.kernels.expr.nodes import Node, cast, parameter, substitute, walk
from minphi.kernels.formula_kernel import Form, FormulaKernel
from minphi.kernels.plan.body import Formula
from minphi.kernels.plan.loops import Tensors, broadcast, plan_loops

Place = Hashable  # where a tensor or a number is kept. None is an absent or unread one
View = tuple[Place, TensorMeta]


class Part(NamedTuple):
    """One of the calls."""

    kernel: FormulaKernel
    signature: Signature  # as its formula sees it
    attributes: Attributes
    inputs: Sequence[View | None]
    outputs: Sequence[View | None]
    nodes: int  # this and the next two are what it adds to a kernel
    calls: int
    numbers: int


def as_part(
    code: object,
    signature: Signature,
    attributes: Attributes,
    inputs: Sequence[Place],
    outputs: Sequence[Place],
) -> Part | None:
    """None unless it is a traced formula with no sum, whose order a larger loop would change."""
    if not isinstance(code, FormulaKernel) or code.along_rows:
        return None
    aligned = code.aligned(signature)
    given, seen = ([*one.inputs.values(), *one.outputs] for one in (signature, aligned))
    if any(a and b and a.dtype != b.dtype for a, b in zip(given, seen, strict=True)):
        return None
    try:
        form = code.form(aligned)
    except (FormulaError, NotImplementedError):  # which its own step will report
        return None
    named = [meta for name, meta in aligned.inputs.items() if name in code.names]
    found = broadcast([*named, *aligned.outputs])
    shapes = {meta.shape for meta in aligned.outputs if meta}
    if not (isinstance(graph := form.formula.source, Graph) and found):
        return None
    if shapes != {tuple(found[0][::-1])} or 0 in found[0]:
        return None
    pairs = zip((*inputs, *outputs), seen, strict=True)
    views = [(place, meta) if place is not None and meta else None for place, meta in pairs]
    calls, count = len([node for node in graph.nodes if node.op in LIBRARY]), len(inputs)
    cost = len(graph.nodes), calls, len(form.numbers)
    return Part(code, aligned, attributes, views[:count], views[count:], *cost)


class FusedKernel(PlannedKernel):
    """Its formula is put together when it first runs, which is when its parts fix their values."""

    elementwise = True

    def __init__(
        self, name: str, parts: Sequence[Part], inputs: Sequence[Place], outputs: Sequence[View]
    ) -> None:
        self.name, self._parts, self._outputs = name, parts, outputs
        self._slots = {place: at for at, place in enumerate(inputs)}

    def plan(self, signature: Signature) -> Launch:
        whole, backend = _Composition(), signature.backend
        for part in self._parts:
            whole.add(part, self._form(part, backend))
        results = [whole.written[place][0] for place, _ in self._outputs]
        used, numbers = set(walk(results)), tuple(whole.numbers.values())
        # A loop needs an operand, even if no result depends on it.
        read = {view: node for view, node in whole.read.items() if node in used} or whole.read
        parameters, metas = [*whole.numbers], [number_meta(node.dtype) for node in whole.numbers]
        positions = list(range(len(numbers)))
        for (place, meta, _), node in read.items():
            parameters.append(node)
            metas.append(meta)
            positions.append(len(numbers) + self._slots[place])
        first = len(numbers) + len(self._slots)
        positions += range(first, first + len(results))

        dtypes = [tuple([node.dtype for node in nodes]) for nodes in (parameters, results)]
        formula = Formula(Graph(self.name, parameters, results), dtypes[1][0], *dtypes)
        outputs: Tensors = [meta for _, meta in self._outputs]
        piece_length = engine(backend.name, "map").piece_length
        loops = plan_loops(formula, tuple(range(len(metas))), [*metas], outputs, piece_length)
        assert loops and len(loops) == 1 and not loops[0].body.sums
        loop = loops[0]._replace(positions=tuple([positions[at] for at in loops[0].positions]))
        return Launch(bind_loops([loop], backend).run, (lambda _: numbers) if numbers else None)

    def _form(self, part: Part, backend: Backend) -> Form:
        with part.kernel.planning(signature := replace(part.signature, backend=backend)):
            form = part.kernel.form(signature)
        if not isinstance(form.formula.source, Graph):
            raise TypeError(
                f"{part.kernel.name}: what its formula captures has changed since build, and it "
                "can no longer be fused; build the program again"
            )
        return form


class _Composition:
    def __init__(self) -> None:
        self.numbers: dict[Node, object] = {}  # the parameters whose values are known
        self.read: dict[tuple[Place, TensorMeta, DType], Node] = {}
        self.written: dict[Place, tuple[Node, DType]] = {}  # with the dtype it would be stored in

    def add(self, part: Part, form: Form) -> None:
        graph = form.formula.source
        assert isinstance(graph, Graph) and form.compute_numbers
        values, given = form.compute_numbers(part.attributes), dict[Node, Node]()
        for node, at in zip(graph.parameters, form.reads, strict=True):
            if at < len(values):
                given[node] = self._number(values[at], node.dtype)
            else:
                view = part.inputs[at - len(values)]
                assert view
                given[node] = self._input(*view, node.dtype)
        self._store(part.outputs, graph.results, given)

    def _store(
        self, outputs: Sequence[View | None], results: Sequence[Node], given: Mapping[Node, Node]
    ) -> None:
        for view, node in zip(outputs, substitute(results, given), strict=True):
            if view:
                # The host would fold a constant's functions, and not always to the kernel's bits.
                node = self._number(node.detail, node.dtype) if node.op == "constant" else node
                self.written[view[0]] = node, view[1].dtype

    def _input(self, place: Place, meta: TensorMeta, dtype: DType) -> Node:
        if place in self.written:
            return cast(cast(*self.written[place]), dtype)
        fresh = parameter(f"input {len(self.read)}", dtype)
        return self.read.setdefault((place, meta, dtype), fresh)

    def _number(self, value: object, dtype: DType) -> Node:
        self.numbers[node := parameter(f"number {len(self.numbers)}", dtype)] = value
        return node
