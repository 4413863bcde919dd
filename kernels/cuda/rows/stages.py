"""The passes that the GPU makes over a row, and the arithmetic in them. It needs no GPU."""

from functools import lru_cache
from typing import NamedTuple

from minphi.core.dtypes import FLOAT32, FLOATS, HALVES
from minphi.kernels.expr.graph import Graph
from minphi.kernels.expr.loosening import loosened
from minphi.kernels.expr.nodes import Level, Node, walk
from minphi.kernels.plan.body import Body, body_of
from minphi.kernels.plan.row_loops import Pass, graph_of, passes_of


class Rider(NamedTuple):
    """A sum of multiples of `exp(v - top)`, which is taken in the pass that finds `top`."""

    total: Node
    top: Node  # `row.max(v)`
    factors: tuple[Node, ...]


class Stage(NamedTuple):
    work: Pass
    riders: tuple[Rider, ...] = ()


@lru_cache(maxsize=1024)
def is_coarse(body: Body) -> bool:
    """Whether every float along its rows is of a half type. Memory then outruns exact division."""
    inputs = zip(body.inputs, graph_of(body).parameters, strict=True)
    along = [*[n for n, node in inputs if node.level is Level.ELEMENT], *body.outputs]
    floats = {body.operands[n].dtype for n in along} & {*FLOATS}
    return body.dtype == FLOAT32 and bool(floats) and floats <= {*HALVES}


@lru_cache(maxsize=1024)
def as_computed(body: Body) -> Body:
    if not is_coarse(body):
        return body
    graph = graph_of(body)
    source = Graph(graph.name, graph.parameters, loosened(graph.results))
    return body_of(body.formula._replace(source=source), body.operands)


@lru_cache(maxsize=1024)
def stages_of(body: Body, is_held: bool) -> tuple[Stage, ...]:
    """A row that is read again for each pass is spared one that can ride on the pass before."""
    stages: list[Stage] = []
    for work in passes_of(body):
        before = stages[-1] if stages and not is_held else None
        if before and not before.riders and isinstance(work, list):
            assert isinstance(before.work, list)
            riders = list(filter(None, [_rider(total, before.work) for total in work]))
            if len(riders) == len(work):
                stages[-1] = Stage(before.work, tuple(riders))
                continue
        stages.append(Stage(work))
    return tuple(stages)


def _rider(total: Node, pending: list[Node]) -> Rider | None:
    term, factors = total.args[0], []
    while term.op == "mul":
        known = [arg for arg in term.args if {*pending}.isdisjoint(walk([arg]))]
        if len(known) != 1:
            return None
        factors += known
        term = term.args[term.args[0] is known[0]]
    if total.op != "row_sum" or term.op != "exp" or term.args[0].op != "sub":
        return None
    value, top = term.args[0].args
    is_shift = top in pending and top.op == "row_max" and top.args[0] is value
    return Rider(total, top, tuple(factors)) if is_shift else None
