"""Records the ops that a function calls, and runs their backward ops in reverse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from minphi.core.attributes import Attributes
from minphi.core.dtypes import FLOATS
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.core.op import Array, Arrays, Function
from minphi.core.regions import Region
from minphi.dispatch.arguments import Call
from minphi.dispatch.gradient import GradientRecipe
from minphi.dispatch.libraries import describe, metas_of, region_of, watch
from minphi.dispatch.prepare import check_call
from minphi.eager import by_name
from minphi.eager.tensor import Tensor, convert
from minphi.eager.traced import Traced, with_kind_of
from minphi.eager.tracing import Trace, apply_checked


@dataclass(frozen=True, eq=False)
class Node:
    """One differentiable value. It holds no data, so the value itself may be freed."""

    meta: TensorMeta  # of its gradient


class Record(NamedTuple):
    inputs: Sequence[Node | None]
    outputs: Sequence[Node | None]
    # From a gradient or None for each output, to one for each input.
    backward: Callable[[Arrays], Arrays]


class Variable(Traced):
    __slots__ = ("_node", "_value", "_watch")
    _why_hidden = "which would lose its gradient; use minphi ops, or compute it outside"

    def __init__(self, tape: "Tape", value: Array, is_argument: bool = False) -> None:
        self._trace, self._value, self._meta = tape, value, describe(value)
        self._node = Node(dense(self._meta))
        # Only an argument can be reached, and overwritten, under another name.
        self._watch = watch(value) if is_argument else None

    def _region(self) -> Region:
        return region_of(self._value)

    def _item(self, kind: str) -> Array:
        if kind == "float":
            self._refuse("float()")
        return (bool if kind == "bool" else int)(self._value)

    def _compare(self, test: Callable[[Array, Array], Array], other: Array) -> Array:
        return test(self._value, other._value if isinstance(other, Variable) else other)

    def _with_kind_of(self, model: Array) -> Array:
        while isinstance(model, Variable):
            model = model._value
        self._value = with_kind_of(self._value, model)
        return self

    def __repr__(self) -> str:
        return f"Traced({self._value!r})"


class Tape(Trace):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._records: list[Record] = []

    def node_of(self, operand: Array) -> Node | None:
        if not (isinstance(operand, Variable) and operand._trace is self):
            return None
        if operand._watch and (writer := operand._watch.overwritten_by):
            raise RuntimeError(
                f"{self.name}: {writer} overwrote a {operand._meta} argument through another "
                "array that shares its memory; pass a copy"
            )
        return operand._node

    def value_of(self, operand: Array) -> Array:
        return operand._value if self.node_of(operand) else operand

    def apply(self, call: Call) -> Array:
        op = call.op
        nodes = list(map(self.node_of, call.inputs))
        inner = call._replace(operands=tuple(map(self.value_of, call.operands)))
        written: dict[int, Variable] = {}
        for target in call.targets:
            if self.node_of(array := call.operands[target.position]):
                written[target.output] = array
            elif any(nodes) and describe(array).dtype in FLOATS:
                raise TypeError(
                    f"{target.caller}: writing a traced value into {target.name}, which is not "
                    f"traced, would lose its gradient; {target.alternative}"
                )
        inputs, needed, recipe = inner.inputs, list(map(self.needs, nodes)), None
        if call.targets:
            check_call(op, metas_of(inner), call.attributes)  # the recipe takes a valid call
            recipe = GradientRecipe(inner, needed)
            inputs = recipe.apart_from_targets(inner, _shares_memory, _copy)
        results = op.outputs_of(apply_checked(*inner))
        outputs = list(map(self._traced, results))
        if any(needed) and any(ends := list(map(self.node_of, outputs))):
            recipe = recipe or GradientRecipe(inner, needed)
            self.record(Record(nodes, ends, _saving(recipe, [*inputs, *results], call.attributes)))
        for output, array in written.items():
            array._node, array._watch = outputs[output]._node, array._watch and watch(array)
        return call.with_targets(op.result(outputs))

    def convert(self, operand: Array, target: TensorMeta) -> Array:
        node, result = self.node_of(operand), self._traced(convert(self.value_of(operand), target))
        is_fill = operand._meta.shape != target.shape

        def backward(given: Arrays) -> Arrays:
            return (by_name.call("sum", given[0]),) if is_fill else given

        self.record(Record([node], [self.node_of(result)], backward))
        return result

    def needs(self, node: Node | None) -> bool:
        """Whether a gradient is to be found for it."""
        return node is not None

    def record(self, record: Record) -> None:
        self._records.append(record)

    def gradients(self, seeds: Sequence[tuple[Node, Array]]) -> dict[Node, Array]:
        """The arguments' gradients. An argument that no seed depends on has none."""
        totals: dict[Node, Array] = {}

        def accumulate(node: Node, gradient: Array) -> None:
            given = describe(gradient)
            if (given.dtype, given.device) != (node.meta.dtype, node.meta.device):
                gradient = convert(gradient, node.meta)  # a number fills it
            if node in totals:
                gradient = by_name.call("add", totals[node], gradient)
            totals[node] = gradient

        for seed in seeds:
            accumulate(*seed)
        for record in reversed(self._records):
            given = tuple([node and totals.pop(node, None) for node in record.outputs])
            if any(gradient is not None for gradient in given):
                for node, gradient in zip(record.inputs, record.backward(given), strict=True):
                    if node and gradient is not None:
                        accumulate(node, gradient)
        return totals

    def _traced(self, value: Array) -> Array:
        """Integers have no gradient, so they leave the trace."""
        is_float = value is not None and describe(value).dtype in FLOATS
        return Variable(self, value) if is_float else value


def _saving(recipe: GradientRecipe, values: list[Array], attributes: Attributes) -> Function:
    """A record's function, which keeps only those of the call's tensors that it reads."""
    for at, value in enumerate(values):
        if at not in recipe.reads and value is not None and not (meta := describe(value)).is_number:
            values[at] = Tensor(dense(meta), None)

    def zeros(output: int) -> Array:
        return convert(0, dense(describe(values[len(recipe.op.inputs) + output])))

    watches = recipe.watches(values, recipe.reads)
    pullback = recipe.bind(range(len(values)), apply_checked, zeros)
    return partial(pullback, tuple(values), attributes, watches)


def _shares_memory(value: Array, target: Array) -> bool:
    return region_of(value).overlaps(region_of(target))


def _copy(value: Array) -> Array:
    return convert(value, dense(describe(value)))


def dense(meta: TensorMeta) -> TensorMeta:
    return dense_meta(meta.shape, meta.dtype, meta.device or HOST, meta.layout)
