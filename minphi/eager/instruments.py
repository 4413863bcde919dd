"""What stands around a bound call: the checks that depend on more than its metas, and observers."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minphi.core.devices import get_backend
from minphi.core.dtypes import FLOATS
from minphi.core.keys import KernelKey
from minphi.dispatch.bind import Run
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.inplace import writes_directly
from minphi.dispatch.prepare import Plan
from minphi.eager.tracing import NUMBERS

Check = Callable[[Sequence[Any]], None]


class Activity(NamedTuple):
    """What an observer is told of a call."""

    op: str
    key: KernelKey | None  # of the kernel; None for a program's conversion
    device: str  # of the results
    fallback: bool
    bytes_copied: int


# Each may wrap a call as it is bound. Whoever changes the list must then discard the bound calls.
OBSERVERS: list[Callable[[Callable[..., Any], Activity], Callable[..., Any]]] = []


def instrumented(run: Run, plan: Plan, inplace: bool = False) -> Run:
    if plan.selection.is_fallback:
        home = get_backend(plan.device)
        run = _after(lambda _: permit_fallback(plan.selection, home), run)
    if NUMBERS[int] in plan.inputs:
        run = _after(range_checker(plan), run)
    for observe in OBSERVERS:
        run = observe(run, _activity(plan, inplace))
    return run


def range_checker(plan: Plan) -> Check:
    """A Python int that the call's dtype cannot hold is refused, not wrapped."""
    positions = [i for i, meta in enumerate(plan.inputs) if meta == NUMBERS[int]]
    if plan.dtype in FLOATS:
        low, high = -sys.float_info.max, sys.float_info.max
    elif plan.dtype.kind == "b":
        low, high = 0, 1
    else:
        low, high = np.iinfo(plan.dtype).min, np.iinfo(plan.dtype).max

    def check(operands: Sequence[Any]) -> None:
        for position in positions:
            if not low <= operands[position] <= high:
                raise ValueError(
                    f"{plan.op.name}: {plan.op.inputs[position]}={operands[position]} does not fit "
                    f"{plan.dtype}; use {low}..{high}, or cast the tensor to a wider dtype"
                )

    return check


def _after(check: Check, run: Run) -> Run:
    def checked(buffers: Sequence[Any]) -> Any:
        check(buffers)
        return run(buffers)

    return checked


def _activity(plan: Plan, inplace: bool) -> Activity:
    copied = sum(step.nbytes for step in plan.conversions())
    if inplace and not writes_directly(plan):
        copied += sum(meta.nbytes for meta in plan.outputs if meta)
    name = plan.op.name + "_" * inplace
    return Activity(name, plan.kernel.key, plan.device, plan.selection.is_fallback, copied)
