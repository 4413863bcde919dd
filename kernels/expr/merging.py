"""Joins the two sides of a branch into one expression.

Each side was traced to the formula's end, so both hold a copy of what follows the branch. Where
they have the same form, only their operands are selected, and the copy is computed once.
"""

from minphi.kernels.expr.folding import LIBRARY
from minphi.kernels.expr.nodes import Level, Node, make, select, walk

_CALL_COST = 20  # of a library function, in instructions
_DEEPEST = 200  # for Python's stack


def cost(roots: list[Node]) -> int:
    return sum([_CALL_COST if node.op in LIBRARY else bool(node.args) for node in walk(roots)])


def merge(condition: Node, chosen: list[Node], otherwise: list[Node]) -> list[Node]:
    """Each pair has one dtype."""
    known, done = set(walk([condition])), dict[tuple[Node, Node], Node]()

    def joined(a: Node, b: Node, depth: int = 0) -> Node:
        if a is b:
            return a
        if (a, b) not in done:
            if depth < _DEEPEST and a not in known and b not in known and _are_alike(a, b):
                args = [joined(*pair, depth + 1) for pair in zip(a.args, b.args, strict=True)]
                done[a, b] = make(a.op, a.dtype, *args, detail=a.detail)
            else:
                done[a, b] = select(condition, a, b)
        return done[a, b]

    plain = [select(condition, a, b) for a, b in zip(chosen, otherwise, strict=True)]
    shared = list(map(joined, chosen, otherwise))
    return shared if shared != plain and cost(shared) < cost(plain) else plain


def _are_alike(a: Node, b: Node) -> bool:
    if not a.args or (a.op, a.dtype, a.detail, len(a.args)) != (
        b.op,
        b.dtype,
        b.detail,
        len(b.args),
    ):
        return False
    if Level.CALL in (a.level, b.level):  # which must stay on the host
        return False
    return all(x.dtype == y.dtype for x, y in zip(a.args, b.args, strict=True))
