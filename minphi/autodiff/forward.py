"""Forward mode, which needs no rules of its own.

An op's backward is linear in the gradients of its outputs, so its own backward, for those, carries
tangents forward. That is done op by op, and nothing is kept for later.
"""

from weakref import WeakKeyDictionary

from minphi.autodiff.tape import Node, Record, Tape, Variable
from minphi.core.op import Array
from minphi.eager.tensor import convert


class ForwardTape(Tape):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.tangents = WeakKeyDictionary[Node, Array]()  # a node that has none has zeros

    def needs(self, node: Node | None) -> bool:
        return node is not None and node in self.tangents

    def record(self, record: Record) -> None:
        if not any(map(self.needs, record.inputs)):
            return
        inner = Tape(self.name)
        zeros = [node and Variable(inner, convert(0, node.meta)) for node in record.outputs]
        ends = map(inner.node_of, record.backward(tuple(zeros)))
        seeds = [
            (end, self.tangents[node])
            for node, end in zip(record.inputs, ends, strict=True)
            if end and node and node in self.tangents
        ]
        totals = inner.gradients(seeds)
        for node, start in zip(record.outputs, map(inner.node_of, zeros), strict=True):
            if node and start in totals:
                self.tangents[node] = totals[start]
