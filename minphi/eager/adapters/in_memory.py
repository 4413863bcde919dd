"""A call on a library's arrays in memory, whose results that library allocates."""

from abc import abstractmethod
from typing import Any

from minphi.core.backend import Buffer
from minphi.core.factory import KernelFactory, remember
from minphi.core.meta import TensorMeta
from minphi.dispatch.bind import bind_into
from minphi.dispatch.prepare import prepare
from minphi.eager.apply import naming_the_op
from minphi.eager.foreign import Adapter
from minphi.eager.instruments import instrumented
from minphi.eager.operands import metas_of, plain_operand
from minphi.eager.tracing import Arguments, buffer_of
from minphi.eager.visit import Visit


class InMemoryAdapter(Adapter):
    @abstractmethod
    def empty(self, meta: TensorMeta) -> Any: ...

    @abstractmethod
    def buffer(self, array: Any, meta: TensorMeta) -> Buffer: ...

    def compute(self, call: Arguments) -> Any:
        """Runs an out-of-place call."""
        op, visit = call.op, Visit(call.operands, call.op.labels)
        operands = tuple(map(plain_operand, visit.operands, op.labels))
        inputs = metas_of(op, operands)
        cache, key = KernelFactory.cache, (Adapter, op.name, inputs, call.attributes, call.wanted)
        if (bound := cache.get(key)) is None:
            plan = prepare(op, inputs, call.attributes, call.wanted)
            launch = bind_into(plan)
            bound = remember(
                cache, key, (plan, instrumented(lambda buffers: launch(*buffers), plan))
            )
        plan, run = bound
        visit.adapters[plan.device] = self
        try:
            with visit:
                results = [self.empty(meta) if meta else None for meta in plan.outputs]
                outputs = [
                    m and self.buffer(r, m) for r, m in zip(results, plan.outputs, strict=True)
                ]
                run([*map(buffer_of, operands), *outputs])
        except MemoryError as error:
            raise naming_the_op(op.name, error) from None
        return results[0] if len(results) == 1 else tuple(results)
