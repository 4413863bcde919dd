"""A finished formula: nodes that a kernel computes, and the numbers that the host gives it."""

import hashlib
import struct
from collections import Counter
from collections.abc import Callable, Sequence

from minphi.core.attributes import Attributes
from minphi.core.cache import Cache
from minphi.kernels.expr.folding import LIBRARY, Number, evaluate
from minphi.kernels.expr.nodes import Level, Node, make, parameter, substitute, walk

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "lt": "<", "le": "<=", "eq": "=="},
    **{"ne": "!=", "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>"},
}
_FORMS = {"select": "({1} if {0} else {2})", "neg": "(-{})", "not_": "(not {})", "invert": "(~{})"}
_WIDEST_TERM = 50  # characters, beyond which a term gets a line of its own


def values_only(roots: Sequence[Node]) -> list[Node]:
    """Without the marks of custom gradients, and the operands that only those need."""
    new: dict[Node, Node] = {}
    for node in walk(roots, lambda node: node.args[:1] if node.op == "custom" else node.args):
        if node.op == "custom" or not node.args:
            new[node] = new[node.args[0]] if node.args else node
        else:
            new[node] = make(
                node.op, node.dtype, *map(new.__getitem__, node.args), detail=node.detail
            )
    return [new[root] for root in roots]


class Graph:
    """Equal to any other that computes the same in the same way, whatever their names."""

    def __init__(self, name: str, parameters: Sequence[Node], results: Sequence[Node]) -> None:
        self.name, self.parameters, self.results = name, tuple(parameters), tuple(results)
        self.nodes = walk([*parameters, *results])
        self.calls = tuple(sorted({node.op for node in self.nodes}.intersection(LIBRARY)))
        at = {node: i for i, node in enumerate(self.nodes)}
        rows = [
            (
                node.op,
                node.dtype.name,
                int(node.level),
                [at[arg] for arg in node.args],
                _detail(node),
            )
            for node in self.nodes
        ]
        text = repr((len(parameters), rows, [at[result] for result in results]))
        self._digest = hashlib.sha256(text.encode()).hexdigest()

    def __repr__(self) -> str:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and other._digest == self._digest


def _detail(node: Node) -> object:
    if type(node.detail) is float:
        return struct.pack("d", node.detail)
    return None if node.op == "parameter" else node.detail


def hoisted(results: Sequence[Node]) -> tuple[dict[Node, Node], list[Node]]:
    """A parameter for each value that the host is to compute, and the results in terms of those."""
    order = walk(results, lambda node: () if node.level is Level.CALL else node.args)
    on_host = [node for node in order if node.level is Level.CALL]
    parameters = {
        node: parameter(f"number {i}", node.dtype, Level.ROW) for i, node in enumerate(on_host)
    }
    return parameters, substitute(results, parameters)


def host_function(
    roots: Sequence[Node], names: Sequence[str]
) -> Callable[[Attributes], Attributes]:
    """From the attributes, which have these names, to the values of the roots."""
    order, known = walk(roots), Cache[str, Attributes](16)

    def compute(attributes: Attributes) -> Attributes:
        if found := known.get(key := repr(attributes)):  # by its text, 0.0 is not -0.0
            return found
        given, values = dict(zip(names, attributes, strict=True)), dict[Node, Number]()
        for node in order:
            if node.op == "parameter":
                values[node] = evaluate("cast", node.dtype, [given[node.detail]])
            else:
                operands = [values[arg] for arg in node.args]
                values[node] = (
                    evaluate(node.op, node.dtype, operands, node.detail)
                    if operands
                    else node.detail
                )
        return known.add(key, tuple([values[root] for root in roots]))

    return compute


def as_text(name: str, parameters: Sequence[str], results: Sequence[Node]) -> str:
    """As a Python function, for people to read."""
    order = walk(results)
    uses = Counter([*results, *[arg for node in order for arg in node.args]])
    terms: dict[Node, str] = {}
    read = {node.detail for node in order if node.op == "parameter"}
    lines = [f"def {name}({', '.join(one for one in parameters if one in read)}):"]
    prefix = "t"
    while any(one.startswith(prefix) and one[len(prefix) :].isdigit() for one in parameters):
        prefix += "_"
    for node in order:
        term = terms[node] = _term(node, [terms[arg] for arg in node.args])
        if node.args and (uses[node] > 1 or len(term) > _WIDEST_TERM):
            terms[node] = f"{prefix}{len(lines)}"
            lines.append(f"    {terms[node]} = {_bare(term)}")
    return "\n".join([*lines, f"    return {', '.join(_bare(terms[one]) for one in results)}\n"])


def _term(node: Node, args: list[str]) -> str:
    if node.op == "parameter":
        return str(node.detail)
    if node.op == "constant":
        return str(node.dtype.type(node.detail))
    if node.op in _INFIX:
        return f"({args[0]} {_INFIX[node.op]} {args[1]})"
    if node.op in _FORMS:
        return _FORMS[node.op].format(*args)
    if node.op == "lookup":
        return f"{node.detail}[{_bare(args[0])}]"
    name = node.dtype if node.op == "cast" else node.op.replace("row_", "row.")
    return f"{name}({', '.join(map(_bare, args))})"


def _bare(term: str) -> str:
    return term[1:-1] if term.startswith("(") else term
