"""Traces a function into steps. Each call is planned by the dispatcher, and nothing runs."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from minphi.core.dtypes import DType
from minphi.core.meta import HOST, TensorMeta
from minphi.core.op import Array, Function
from minphi.core.regions import Region, RegionIndex
from minphi.core.trees import Tree, leaves, nesting_of, rebuilt
from minphi.dispatch.arguments import Call
from minphi.dispatch.inplace import check_apart, check_fit, maps_elements, writes_directly
from minphi.dispatch.instruments import range_checker
from minphi.dispatch.libraries import describe, is_foreign, metas_of, plain_operand
from minphi.dispatch.prepare import Plan, prepare
from minphi.eager.tensor import Tensor, buffer_of, external_of
from minphi.eager.traced import Traced
from minphi.eager.tracing import Trace
from minphi.static.arguments import Parameter
from minphi.static.constants import Constants
from minphi.static.steps import Role, Step, Value


class Kind(NamedTuple):
    """A result is a Tensor, not a NumPy array, if it is sure to be or one of `arguments` is."""

    is_tensor: bool = False
    arguments: int = 0  # a bit for each


class Returned(NamedTuple):
    value: Value
    kind: Kind

    def is_tensor(self, tensors: int) -> bool:
        """`tensors` has a bit for each argument that is one."""
        is_on_device = self.value.meta.device != HOST
        return is_on_device or self.kind.is_tensor or bool(self.kind.arguments & tensors)


class Symbol(Traced):
    __slots__ = ("_kind", "_origin", "_value")
    _trace: "Recorder"
    _origin: Array  # set only on an in-place op's result: the captured array that it is
    _why_hidden = (
        "which has none until the program runs; use minphi ops, or decide outside the function"
    )

    def __init__(self, recorder: "Recorder", value: Value, kind: Kind) -> None:
        self._trace, self._value, self._meta, self._kind = recorder, value, value.meta, kind

    def _region(self) -> Region:
        return self._value.region

    def _as(self, device: str, dtype: DType, copy: bool = False) -> Tensor:
        result = super()._as(device, dtype, copy)
        return Symbol(self._trace, self._value, Kind(True)) if result is self else result

    def _with_kind_of(self, model: Array) -> "Symbol":
        return Symbol(self._trace, self._value, kind_of([model]))


def kind_of(operands: Iterable[Array]) -> Kind:
    kinds = [o._kind if isinstance(o, Symbol) else Kind(isinstance(o, Tensor)) for o in operands]
    arguments = reduce(operator.or_, (kind.arguments for kind in kinds), 0)
    return Kind(any(kind.is_tensor for kind in kinds), arguments)


def values_of(results: Iterable[object]) -> list[Value]:
    return list(dict.fromkeys(result.value for result in results if isinstance(result, Returned)))


class Recorder(Trace):
    def __init__(self) -> None:
        super().__init__("build")
        self.steps: list[Step] = []
        self.constants = Constants()
        # Other forms of a value, each with the number of steps there were when it was made.
        self._forms: dict[Value, dict[TensorMeta, tuple[Value, int]]] = {}
        self._last_write: dict[Value, int] = {}
        self._read_by_python: set[Region] = set()

    def note_read(self, region: Region) -> None:
        self._read_by_python.add(region._replace(buffer=None))

    def trace(self, f: Function, nesting: Tree, parameters: list[Parameter]) -> tuple[Tree, Tree]:
        """How the results are nested, and a `Returned` or a constant for each."""
        symbols = [
            Symbol(self, p.value, Kind(arguments=1 << i)) if p.value else p.fixed
            for i, p in enumerate(parameters)
        ]
        try:
            with self.catching_every_op():
                returned = f(*rebuilt(nesting, symbols))
            self.check_results(returned)
        finally:
            self.is_open = False
        return nesting_of(returned), list(map(self._result, leaves(returned)))

    def _result(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor | np.ndarray) and not is_foreign(leaf):
            return leaf
        value = self.value_of(operand := plain_operand(leaf, "build"))
        return Returned(value, kind_of([operand])) if value else leaf

    def finish(self, results: list[object]) -> tuple[list[Step], list[object]]:
        """The steps and results. Apart from `trace`, so that the function's own arrays are gone."""
        reads = RegionIndex[Region]()
        for read in self._read_by_python:
            reads.add(read, read)
        for value in self._last_write:
            if any(map(value.region.overlaps, reads.near(value.region))):
                raise TypeError(
                    f"build: the function reads the values of a {value.meta} tensor that it "
                    f"updates in place, {Symbol._why_hidden}"
                )
        steps, copies = self.constants.renew_private(self.steps, values_of(results))
        return steps, [
            Returned(copies.get(r.value, r.value), r.kind) if isinstance(r, Returned) else r
            for r in results
        ]

    def value_of(self, operand: Array) -> Value | None:
        if isinstance(operand, Traced):
            if not isinstance(operand, Symbol) or operand._trace is not self:
                raise TypeError(
                    f"build: the function uses a {operand._meta} tensor that an enclosing "
                    f"{operand._trace.name} is tracing; pass it as an argument"
                )
            return operand._value
        if (buffer := buffer_of(operand)) is None:
            return None
        return self.constants.value(describe(operand), buffer, external_of(operand))

    def apply(self, call: Call) -> Array:
        metas = metas_of(call)
        plan = prepare(call.op, metas, call.attributes, call.options)
        check_fit(call, metas, plan.outputs)
        range_checker(plan)(call.operands)
        values = list(map(self.value_of, call.operands))
        inputs = tuple(
            self._form(value, meta) if value and meta and name not in plan.unread else None
            for name, value, meta in zip(call.op.inputs, values, plan.kernel_inputs, strict=False)
        )
        targets = {target: value for target in call.targets if (value := values[target.position])}
        check_apart(call.targets, [call.operands[target.position] for target in call.targets])

        places = {target.output: value for target, value in targets.items()}
        is_direct = writes_directly(plan, call.targets, metas) and not any(
            value.region.overlaps(other.region)
            for value, other in itertools.product(targets.values(), filter(None, inputs))
            if other is not value or not maps_elements(plan)
        )
        results = self._compute(plan, inputs, places if is_direct else {})
        kind = kind_of(call.inputs)
        outputs: list[Array] = [value and Symbol(self, value, kind) for value in results]
        for target, value in targets.items():
            if not is_direct and (result := results[target.output]):
                self._copy(self._nearest(result, HOST), value)
            self._note_write(value, target.caller)
            array = call.operands[target.position]
            if isinstance(array, np.ndarray):
                self.constants.written_as_arrays.add(value)
            symbol = array
            if not isinstance(array, Symbol):
                symbol = Symbol(self, value, kind_of([array]))
                symbol._origin = external.array if (external := external_of(array)) else array
            outputs[target.output] = symbol
        return call.op.result(outputs)

    def convert(self, operand: Array, target: TensorMeta) -> Symbol:
        source = self.value_of(operand)
        assert source
        return Symbol(self, self._converted(source, target), Kind(not target.is_number))

    def _compute(
        self, plan: Plan, inputs: tuple[Value | None, ...], places: dict[int, Value]
    ) -> list[Value | None]:
        written = [places.get(i) or (m and Value(m)) for i, m in enumerate(plan.kernel_outputs)]
        self.steps.append(Step(inputs, tuple(written), plan))
        for i, (value, meta) in enumerate(zip(written, plan.outputs, strict=True)):
            if value and meta and i not in places and value.meta != meta:
                written[i] = self._converted(value, meta)
        return written

    def _note_write(self, target: Value, writer: str) -> None:
        region = target.region
        aliases = self.constants.overlapping(region) if target.role is Role.CONSTANT else ()
        for value in (target, *aliases):
            self._last_write[value] = len(self.steps)
        region.note_write(writer, since=self.level)

    def _form(self, value: Value, meta: TensorMeta) -> Value:
        """`value` as `meta` describes, for reading only."""
        found = next((form for form in self._valid_forms(value) if form.meta == meta), None)
        if found is None:
            found = self._converted(value, meta)
            self._remember(value, found)
        return found

    def _converted(self, value: Value, meta: TensorMeta) -> Value:
        source = self._nearest(value, meta.device or HOST)
        if meta.dtype == value.meta.dtype and not meta.is_number:  # fill anew, not transfer
            source = next((v for v in self._valid_forms(value) if v.meta.is_number), source)
        result = Value(meta)
        self._copy(source, result)
        return result

    def _copy(self, source: Value, target: Value) -> None:
        """The target remembers an exact source: so a fallback's result is found on the host."""
        self.steps.append(Step((source,), (target,)))
        if source.meta.is_number or source.meta.dtype == target.meta.dtype:
            self._remember(target, source)

    def _nearest(self, value: Value, device: str) -> Value:
        """An exact copy of `value` on `device` if there is one, or else `value`."""
        place = value.meta.dtype, device
        forms = self._valid_forms(value)
        return next((v for v in forms if (v.meta.dtype, v.meta.device) == place), value)

    def _remember(self, value: Value, form: Value) -> None:
        self._forms.setdefault(value, {})[form.meta] = form, len(self.steps)

    def _valid_forms(self, value: Value) -> Iterator[Value]:
        """`value`, then each form of it, unless one of the two has since been overwritten."""
        yield value
        for form, made in self._forms.get(value, {}).values():
            if all(self._last_write.get(one, 0) <= made for one in (value, form)):
                yield form
