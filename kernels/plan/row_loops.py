"""Turns a call of a row formula into a loop over its rows, and the sums that finish its outputs.

A loop makes one pass over a row for each depth of reductions, and then writes the row's results. An
output that several rows share is written to a temporary, which the elementwise engine adds up.
"""

from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import NamedTuple, TypeAlias, cast

from minphi.core.dtypes import DType
from minphi.core.meta import TensorMeta
from minphi.kernels.expr.graph import Graph
from minphi.kernels.expr.nodes import REDUCTIONS, Level, Node, make
from minphi.kernels.plan.body import OUTPUT, ROW_SUM, SUM, Body, Formula, Operand, body_of
from minphi.kernels.plan.loops import Positions, Tensors, broadcast, input_operands
from minphi.kernels.plan.spaces import Dim, Space, count, merge

_ROW_OUTPUT = ROW_SUM  # here, an output with one value for each row


class Writing(Enum):
    """The passes that come after the reductions."""

    ELEMENTS = "the outputs and sums that have the row's length"
    ROWS = "the outputs that have one value a row"


Pass: TypeAlias = list[Node] | Writing  # the former are its reductions


class RowLoop(NamedTuple):
    body: Body  # whose `row_sums` have one value a row, and whose `sums` are partial
    positions: Positions  # among the launch's arguments, where a temporary takes its output's
    along: Dim  # the row
    swept: Space  # the rows that add into one partial sum; all of them if there is none
    kept: Space
    temporaries: dict[int, TensorMeta]  # by position. A sum's lacks its axis of splits

    @property
    def rows(self) -> int:
        return count(self.swept + self.kept)

    @property
    def by_columns(self) -> bool:
        """Whether memory runs across neighbouring rows, and not along each."""
        size, steps = self.swept[0]
        moving = [n for n in range(self.body.outputs.stop) if self.along.strides[n] and steps[n]]
        across, along = ([abs(one[n]) for n in moving] for one in (steps, self.along.strides))
        return size > 1 and sum(across) < sum(along)


@lru_cache(maxsize=1024)
def passes_of(body: Body) -> tuple[Pass, ...]:
    """Reductions that do not need each other share a pass."""
    depths: dict[Node, int] = {}
    found: dict[int, list[Node]] = {}
    for node in graph_of(body).nodes:
        depths[node] = max([depths[arg] for arg in node.args], default=0) + (node.op in REDUCTIONS)
        if node.op in REDUCTIONS:
            found.setdefault(depths[node], []).append(node)
    elements = [Writing.ELEMENTS] * bool(body.outputs or body.sums)
    return *map(found.__getitem__, sorted(found)), *elements, *[Writing.ROWS] * bool(body.row_sums)


def reductions_of(body: Body) -> list[Node]:
    return [node for work in passes_of(body) if isinstance(work, list) for node in work]


def roots_of(body: Body, work: Pass) -> list[Node]:
    """What a pass computes: its reductions' terms, or the results for its operands."""
    if isinstance(work, list):
        return [node.args[0] for node in work]
    written = [*body.outputs, *body.sums] if work is Writing.ELEMENTS else body.row_sums
    return [result_of(body, n) for n in written]


def graph_of(body: Body) -> Graph:
    return cast(Graph, body.formula.source)


def result_of(body: Body, n: int) -> Node:
    return graph_of(body).results[body.operands[n].result]


def plan_row_loop(
    formula: Formula, reads: Positions, inputs: Tensors, outputs: Tensors, axis: int
) -> RowLoop | None:
    """`axis` is negative. None means that the shapes do not broadcast."""
    tensors = inputs + [meta if meta and 0 not in meta.shape else None for meta in outputs]
    if not (found := broadcast(tensors, -axis)):
        return None
    (shape, strides), row = found, ~axis
    others = [a for a, size in enumerate(shape) if size != 1 and a != row]
    lacking = {p: {a for a in others if not strides[p][a]} for p, m in enumerate(tensors) if m}
    roles, temporaries = {}, {}
    for p in range(len(inputs), len(tensors)):
        if p in lacking:
            is_long = shape[row] == 1 or strides[p][row]
            roles[p] = (SUM if lacking[p] else OUTPUT) if is_long else _ROW_OUTPUT
    kept = {a for p in roles if roles[p] is SUM for a in {*others} - lacking[p]}

    _, lead = max((meta.size, p) for p, meta in enumerate(tensors) if meta)
    order = sorted(others, key=lambda a: abs(strides[lead][a]))
    for p, role in roles.items():
        if lacking[p]:
            own = [row, *[a for a in order if a in kept]] if role is SUM else order
            temporaries[p] = _dense(shape, own, formula.dtype)
            strides[p] = list(temporaries[p].strides[::-1])
    stored = [temporaries.get(p, meta) for p, meta in enumerate(tensors)]
    kinds = tuple([meta and (meta.dtype, meta.is_number, False) for meta in stored])
    body, at = _body(formula, reads, kinds, tuple(roles.items()))

    def space(axes: Sequence[int]) -> Space:
        return merge([Dim(shape[a], tuple([strides[p][a] for p in at])) for a in axes])

    swept = space([a for a in order if a not in kept]) or (Dim(1, (0,) * len(at)),)
    (along,) = space([row])
    return RowLoop(body, at, along, swept, space([a for a in order if a in kept]), temporaries)


@lru_cache(maxsize=1024)
def _body(
    formula: Formula,
    reads: Positions,
    kinds: tuple[tuple[DType, bool, bool] | None, ...],
    roles: tuple[tuple[int, int], ...],
) -> tuple[Body, Positions]:
    graph = cast(Graph, formula.source)
    first, results = len(kinds) - len(graph.results), list(graph.results)
    operands = input_operands(formula, reads, kinds)
    for role in (OUTPUT, _ROW_OUTPUT, SUM):
        for p, kind in enumerate(kinds):
            if kind and (p, role) in roles:
                operands[p], result = Operand(kind[0], role, p - first), results[p - first]
                if role is _ROW_OUTPUT and result.level is Level.ELEMENT:  # a written gradient
                    results[p - first] = make("row_sum", result.dtype, result)
    # An output that is empty needs none of its reductions.
    results = [one if p in operands else one.like(0) for p, one in enumerate(results, first)]
    formula = formula._replace(source=Graph(graph.name, graph.parameters, results))
    return body_of(formula, tuple(operands.values())), tuple(operands)


def _dense(shape: Sequence[int], axes: Sequence[int], dtype: DType) -> TensorMeta:
    """With only these axes, innermost first, as `shape` is."""
    sizes, strides, step = [1] * len(shape), [0] * len(shape), 1
    for axis in axes:
        sizes[axis], strides[axis], step = shape[axis], step, step * shape[axis]
    return TensorMeta(tuple(sizes[::-1]), tuple(strides[::-1]), dtype, "scratch")
