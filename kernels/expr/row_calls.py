"""The reductions that a formula calls while it is traced.

A reduction needs every element, whichever path each takes. So on one path it is only a stand-in.
Its operand is joined across paths as a result is, and the stand-ins are replaced at the end.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from types import FrameType
from typing import NamedTuple, TypeAlias

from minphi.core.dtypes import FLOATS, DType
from minphi.kernels.compile.captures import FormulaError
from minphi.kernels.expr.nodes import Level, Node, cast, make, parameter, substitute, walk

Place: TypeAlias = tuple[str, int]  # a file and line


class RowCall(NamedTuple):
    """Two paths make the same call if they reach it by the same route, equally often."""

    op: str
    place: Place
    route: Hashable
    earlier: int


Operands: TypeAlias = dict[RowCall, Node]  # of the calls on one path


class RowCalls:
    def __init__(self) -> None:
        self._stand_ins: dict[RowCall, Node] = {}

    def add(self, op: str, operand: Node, made: Operands) -> Node:
        frames = formula_frames()
        route = tuple(map(_position, frames))
        earlier = len([call for call in made if (call.op, call.route) == (op, route)])
        made[call := RowCall(op, place_of(frames), route, earlier)] = operand
        stand_in = parameter(f"{op} {len(self._stand_ins)}", operand.dtype, Level.ROW)
        return self._stand_ins.setdefault(call, stand_in)

    def widen(self, made: Operands, dtype: DType) -> bool:
        """Whether a call was taken for an integer on one path, and so must be traced again."""
        narrow = [c for c in made if made[c].is_float and self._stand_ins[c].dtype not in FLOATS]
        for call in narrow:
            self._stand_ins[call] = parameter(self._stand_ins[call].detail, dtype, Level.ROW)
        return bool(narrow)

    def resolved(self, roots: Sequence[Node], made: Operands) -> list[Node]:
        calls = {self._stand_ins[call]: call for call in made}
        needs = {one: calls.keys() & walk([made[call]]) for one, call in calls.items()}
        real: dict[Node, Node] = {}
        try:
            for one in TopologicalSorter(needs).static_order():
                (operand,) = substitute([made[calls[one]]], real)
                real[one] = make(calls[one].op, one.dtype, cast(operand, one.dtype))
        except CycleError as error:
            raise _in_a_branch(calls[error.args[1][0]]) from None
        return substitute(roots, real)


def joined(
    condition: Node, chosen: Operands, otherwise: Operands, join: Callable[[Node, Node], Node]
) -> Operands:
    """A branch that the whole row takes together may have calls of its own."""
    either = chosen | otherwise
    for call in either:
        if call in chosen and call in otherwise:
            a, b = chosen[call], otherwise[call]
            either[call] = a if a is b else join(a, b)
        elif condition.level is Level.ELEMENT:
            raise _in_a_branch(call)
    return either


def formula_frames() -> list[FrameType]:
    """Those of the formula and its helpers, innermost first."""
    frame: FrameType | None = sys._getframe()
    frames = []
    while frame:
        frames += [frame] * (frame.f_globals.get("__name__") == "formula")
        frame = frame.f_back
    return frames


def place_of(frames: Sequence[FrameType]) -> Place:
    return frames[0].f_code.co_filename, frames[0].f_lineno


def _position(frame: FrameType) -> Hashable:
    """In the source, since Python's compiler may copy a call into both sides of a branch."""
    code = frame.f_code
    span = next(islice(code.co_positions(), frame.f_lasti // 2, None))
    return code.co_filename, code.co_name, span, None in span and frame.f_lasti


def _in_a_branch(call: RowCall) -> FormulaError:
    return FormulaError(
        f"{call.op.replace('_', '.')} is reached by only some elements of a row; "
        "call it before the branch, or put the branch inside its argument",
        call.place,
    )
