"""Traces a function into steps. Each call is planned by the dispatcher, and nothing runs."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from minphi.core.dtypes import DType
from minphi.core.meta import HOST, TensorMeta
from minphi.dispatch.inplace import check_inplace, writes_directly
from minphi.dispatch.prepare import Plan, prepare
from minphi.eager.foreign import Lender, lender_of
from minphi.eager.instruments import range_checker
from minphi.eager.operands import metas_of
from minphi.eager.tensor import Tensor
from minphi.eager.tracing import Arguments, Trace, Traced, buffer_of, meta_of
from minphi.eager.writes import Region, note_write, region_at
from minphi.static.constants import Constants
from minphi.static.steps import Role, Step, Value


class Kind(NamedTuple):
    """A result is a Tensor, not a NumPy array, if it is sure to be or one of `arguments` is."""

    is_tensor: bool = False
    arguments: frozenset[int] = frozenset()


class Symbol(Traced):
    __slots__ = ("_kind", "_value")
    _trace: "Recorder"
    _why_hidden = (
        "which has none until the program runs; use minphi ops, or decide outside the function"
    )

    def __init__(self, recorder: "Recorder", value: Value, kind: Kind) -> None:
        self._trace, self._value, self._meta, self._kind = recorder, value, value.meta, kind

    def _region(self) -> Region:
        return region_of_value(self._value)

    def _as(self, device: str, dtype: DType, copy: bool = False) -> Tensor:
        result = super()._as(device, dtype, copy)
        return Symbol(self._trace, self._value, Kind(True)) if result is self else result

    def _with_kind_of(self, model: Any) -> "Symbol":
        return Symbol(self._trace, self._value, kind_of([model]))


def kind_of(operands: Iterable[Any]) -> Kind:
    kinds = [o._kind if isinstance(o, Symbol) else Kind(isinstance(o, Tensor)) for o in operands]
    return Kind(any(k.is_tensor for k in kinds), frozenset().union(*(k.arguments for k in kinds)))


def region_of_value(value: Value) -> Region:
    if value.role is Role.CONSTANT:
        return region_at(value.meta, value.data)
    return Region(value, 0, value.meta.size)


class Recorder(Trace):
    def __init__(self) -> None:
        super().__init__("build")
        self.steps: list[Step] = []
        self.constants = Constants()
        self.lenders: dict[Value, Lender] = {}  # of the constants that are other libraries' arrays
        # Other forms of a value, each with the number of steps there were when it was made.
        self._forms: dict[Value, dict[TensorMeta, tuple[Value, int]]] = {}
        self._last_write: dict[Value, int] = {}
        self._read_by_python: list[Region] = []

    def note_read(self, tensor: Tensor) -> None:
        self._read_by_python.append(region_at(tensor._meta, tensor._buffer)._replace(buffer=None))

    def finish(self, results: Collection[Value]) -> tuple[list[Step], dict[Value, Value]]:
        """The steps, and for some results a fresh copy to return instead."""
        for value in self._last_write:
            if any(read.overlaps(region_of_value(value)) for read in self._read_by_python):
                raise TypeError(
                    f"build: the function reads the values of a {value.meta} tensor that it "
                    f"updates in place, {Symbol._why_hidden}"
                )
        self.constants.check_unchanged()
        return self.constants.renew_private(self.steps, results)

    def value_of(self, operand: Any) -> Value | None:
        if isinstance(operand, Traced):
            if not isinstance(operand, Symbol) or operand._trace is not self:
                raise TypeError(
                    f"build: the function uses a {operand._meta} tensor that an enclosing "
                    f"{operand._trace.name} is tracing; pass it as an argument"
                )
            return operand._value
        buffer = buffer_of(operand)
        value = None if buffer is None else self.constants.value(meta_of(operand), buffer)
        if value and (lender := lender_of(operand)):
            self.lenders[value] = lender
        return value

    def apply(self, call: Arguments) -> Any:
        (op, operands, attributes, wanted, inplace), target = call, call.target
        plan = prepare(op, metas_of(op, operands), attributes, wanted)
        range_checker(plan)(operands)
        inputs = self._handed(plan, map(self.value_of, operands))
        if inplace:
            value = self.value_of(target)
            assert value
            self._overwrite(plan, inputs, value)
            if isinstance(target, np.ndarray):
                self.constants.written_as_arrays.add(value)
            return target if isinstance(target, Symbol) else Symbol(self, value, kind_of([target]))
        kind = kind_of(operands)
        results = [value and Symbol(self, value, kind) for value in self._compute(plan, inputs)]
        return tuple(results) if len(results) > 1 else results[0]

    def convert(self, operand: Any, target: TensorMeta) -> Symbol:
        source = self.value_of(operand)
        assert source
        return Symbol(self, self._converted(source, target), Kind(not target.is_number))

    def _handed(self, plan: Plan, values: Iterable[Value | None]) -> tuple[Value | None, ...]:
        rows = zip(plan.op.inputs, values, plan.kernel_inputs, strict=True)
        return tuple(
            self._form(value, meta) if value and meta and name not in plan.unread else None
            for name, value, meta in rows
        )

    def _compute(self, plan: Plan, inputs: tuple[Value | None, ...]) -> list[Value | None]:
        written = tuple(meta and Value(meta) for meta in plan.kernel_outputs)
        self.steps.append(Step(inputs, written, plan))
        return [
            self._converted(value, meta) if value and meta and value.meta != meta else value
            for value, meta in zip(written, plan.outputs, strict=True)
        ]

    def _overwrite(self, plan: Plan, inputs: tuple[Value | None, ...], target: Value) -> None:
        check_inplace(plan)
        region = region_of_value(target)
        others = (region_of_value(value) for value in inputs if value and value is not target)
        if writes_directly(plan) and not any(map(region.overlaps, others)):
            self.steps.append(Step(inputs, (target,), plan))
        else:
            (result,) = self._compute(plan, inputs)
            assert result
            self._copy(self._nearest(result, HOST), target)
        aliases = self.constants.values if target.role is Role.CONSTANT else []
        for value in (target, *(v for v in aliases if region_of_value(v).overlaps(region))):
            self._last_write[value] = len(self.steps)
        note_write(region, f"{plan.op.name}_", since=self.level)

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
        return next(
            (v for v in self._valid_forms(value) if (v.meta.dtype, v.meta.device) == place), value
        )

    def _remember(self, value: Value, form: Value) -> None:
        self._forms.setdefault(value, {})[form.meta] = form, len(self.steps)

    def _valid_forms(self, value: Value) -> Iterator[Value]:
        """`value`, then each form of it, unless one of the two has since been overwritten."""
        yield value
        for form, made in self._forms.get(value, {}).values():
            if all(self._last_write.get(one, 0) <= made for one in (value, form)):
                yield form
