"""What stands around a bound call: the checks that depend on more than its metas, and a profile."""

import sys
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from minphi.core.attributes import Attributes
from minphi.core.devices import get_backend
from minphi.core.dtypes import FLOATS, INT64, DType
from minphi.core.meta import NUMBERS
from minphi.core.op import Array, Function, Run
from minphi.dispatch.arguments import Call
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.inplace import writes_directly
from minphi.dispatch.libraries import library_of
from minphi.dispatch.observers import activity_of, profiler
from minphi.dispatch.prepare import Metas, Plan

Check = Callable[[Sequence[Array]], None]


def checks_of(call: Call, plan: Plan) -> list[Check]:
    """Those that every call of its signature must pass."""
    checks: list[Check] = []
    for at, operand in enumerate(call.operands):
        if guard := library_of(operand).guard(operand):
            checks.append(partial(_guarded, guard, at, call.labels[at]))
    if NUMBERS[int] in plan.inputs:
        checks.append(range_checker(plan))
    if plan.selection.is_fallback:
        home = get_backend(plan.device)
        checks.append(lambda _: permit_fallback(plan.selection, home))
    return checks


def instrumented(run: Run, call: Call, plan: Plan, metas: Metas) -> Run:
    for check in reversed(checks_of(call, plan)):
        run = _after(check, run)
    if not (observer := profiler.observer):
        return run
    copied = sum(step.nbytes for step in plan.conversions())
    if not writes_directly(plan, call.targets, metas):
        copied += sum(meta.nbytes for t in call.targets if (meta := plan.outputs[t.output]))
    return observer(run, activity_of(plan, plan.op.name + "_" * call.options.inplace, copied))


def range_checker(plan: Plan) -> Check:
    """A Python int that the call's dtype cannot hold is refused, not wrapped."""
    wide = {*plan.op.uncast_inputs, *(plan.call.integers if plan.dtype in FLOATS else ())}
    dtypes = {
        i: INT64 if name in wide and name in plan.call.integers else plan.dtype
        for i, name in enumerate(plan.op.inputs)
        if plan.inputs[i] == NUMBERS[int]
    }
    limits = [(i, dtype, *_range(dtype)) for i, dtype in dtypes.items()]

    def check(operands: Sequence[Array]) -> None:
        for position, dtype, low, high in limits:
            if not low <= operands[position] <= high:
                raise ValueError(
                    f"{plan.op.name}: {plan.op.inputs[position]}={operands[position]} does not fit "
                    f"{dtype}; use {low}..{high}, or cast the tensor to a wider dtype"
                )

    return check


def _range(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        return -sys.float_info.max, sys.float_info.max
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _guarded(guard: Function, at: int, where: str, operands: Sequence[Array]) -> None:
    guard(operands[at], where)


def _after(check: Check, run: Run) -> Run:
    def checked(operands: Sequence[Array], attributes: Attributes) -> Array:
        check(operands)
        return run(operands, attributes)

    return checked
