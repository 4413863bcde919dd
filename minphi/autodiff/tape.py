"""Records the ops that a function calls, and runs their backward ops in reverse."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from minphi.core.dtypes import FLOATS
from minphi.core.meta import HOST, TensorMeta, dense_meta
from minphi.eager.apply import apply
from minphi.eager.backward import Backward
from minphi.eager.tensor import Tensor
from minphi.eager.tracing import Arguments, Trace, Traced, convert, meta_of
from minphi.eager.writes import Region, Watch, region_of


@dataclass(frozen=True, eq=False)
class Node:
    """One differentiable value. It holds no data, so the value itself may be freed."""

    meta: TensorMeta  # of its gradient

    def fit(self, gradient: Any) -> Any:
        """`gradient` in this value's dtype and on its device. A number fills it."""
        given = meta_of(gradient)
        if (given.dtype, given.device) == (self.meta.dtype, self.meta.device):
            return gradient
        return convert(gradient, self.meta)


class Record(NamedTuple):
    inputs: Sequence[Node | None]
    outputs: Sequence[Node | None]
    # From a gradient or None for each output, to one for each input.
    backward: Callable[[list[Any]], Sequence[Any]]


class Variable(Traced):
    __slots__ = ("_node", "_value", "_watch")
    _why_hidden = "which would lose its gradient; use minphi ops, or compute it outside"

    def __init__(self, tape: "Tape", value: Any, is_argument: bool = False) -> None:
        self._trace, self._value, self._meta = tape, value, meta_of(value)
        self._node = Node(_dense(self._meta))
        # Only an argument can be reached, and overwritten, under another name.
        self._watch = Watch(value) if is_argument else None

    def _region(self) -> Region:
        return region_of(self._value)

    def _item(self, kind: str) -> Any:
        if kind == "float":
            self._refuse("float()")
        return (bool if kind == "bool" else int)(self._value)

    def _compare(self, test: Callable[[Any, Any], Any], other: Any) -> Any:
        return test(self._value, other._value if isinstance(other, Variable) else other)

    def __repr__(self) -> str:
        return f"Traced({self._value!r})"


class Tape(Trace):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._records: list[Record] = []

    def node_of(self, operand: Any) -> Node | None:
        if not (isinstance(operand, Variable) and operand._trace is self):
            return None
        if operand._watch and (writer := operand._watch.overwritten_by):
            raise RuntimeError(
                f"{self.name}: {writer} overwrote a {operand._meta} argument through another "
                "array that shares its memory; pass a copy"
            )
        return operand._node

    def value_of(self, operand: Any) -> Any:
        return operand._value if self.node_of(operand) else operand

    def apply(self, call: Arguments) -> Any:
        (op, operands, attributes, wanted, inplace), target = call, call.target
        nodes, values = list(map(self.node_of, operands)), tuple(map(self.value_of, operands))
        backward = Backward(op, [name for name, node in zip(op.inputs, nodes, strict=True) if node])
        known = dict(zip(op.arguments, values + attributes, strict=True))
        if inplace:
            if not self.node_of(target):
                raise TypeError(
                    f"{op.name}_: writing a traced value into {op.inplace}, which is not traced, "
                    f"would lose its gradient; use {op.name}"
                )
            # The op's own backward may need what it is about to overwrite.
            for name in backward.reads & {*op.inputs}:
                if known[name] is not None and region_of(known[name]).overlaps(region_of(target)):
                    known[name] = convert(known[name], _dense(meta_of(known[name])))

        result = apply(op.name, values, attributes, wanted, inplace)
        results = result if len(op.outputs) > 1 else (result,)
        run = _saving(backward, known | dict(zip(op.outputs, results, strict=True)))
        outputs = list(map(self._traced, results))
        self._records.append(Record(nodes, list(map(self.node_of, outputs)), run))
        if isinstance(target, Variable):
            target._node, target._watch = outputs[0]._node, target._watch and Watch(target)
            return target
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def convert(self, operand: Any, target: TensorMeta) -> Any:
        node, result = self.node_of(operand), self._traced(convert(self.value_of(operand), target))
        is_fill = operand._meta.shape != target.shape
        backward = partial(_gradient_of_conversion, is_fill)
        self._records.append(Record([node], [self.node_of(result)], backward))
        return result

    def gradients(self, seeds: Sequence[tuple[Node, Any]]) -> dict[Node, Any]:
        """The arguments' gradients. An argument that no seed depends on has none."""
        totals: dict[Node, Any] = {}

        def accumulate(node: Node, gradient: Any) -> None:
            gradient = node.fit(gradient)
            totals[node] = (
                apply("add", (totals[node], gradient), ()) if node in totals else gradient
            )

        for seed in seeds:
            accumulate(*seed)
        for record in reversed(self._records):
            given = [node and totals.pop(node, None) for node in record.outputs]
            if any(gradient is not None for gradient in given):
                for node, gradient in zip(record.inputs, record.backward(given), strict=True):
                    if node and gradient is not None:
                        accumulate(node, gradient)
        return totals

    def _traced(self, value: Any) -> Any:
        """Integers have no gradient, so they leave the trace."""
        return (
            Variable(self, value) if value is not None and meta_of(value).dtype in FLOATS else value
        )


def _saving(backward: Backward, known: dict[str, Any]) -> Callable[[list[Any]], list[Any]]:
    """A record's function, which keeps only those of the call's tensors that it reads."""
    watches = {}
    for name in backward.op.inputs + backward.op.outputs:
        if known[name] is None or (meta := meta_of(known[name])).is_number:
            continue
        if name in backward.reads:
            watches[name] = Watch(known[name])
        else:
            known[name] = Tensor(_dense(meta), None)

    def zeros_like(name: str) -> Any:
        return convert(0, _dense(meta_of(known[name])))

    return partial(backward.run, apply, known.__getitem__, zeros_like, watches)


def _dense(meta: TensorMeta) -> TensorMeta:
    return dense_meta(meta.shape, meta.dtype, meta.device or HOST, meta.layout)


def _gradient_of_conversion(is_fill: bool, given: list[Any]) -> list[Any]:
    return [apply("sum", (given[0],), (None, False))] if is_fill else given
