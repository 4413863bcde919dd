"""Items that share launches: their results are allocated, and their addresses gathered."""

from collections.abc import Sequence
from typing import TypeAlias

from minphi.core.devices import backend_name
from minphi.core.op import Array, Run
from minphi.core.regions import address_space
from minphi.dispatch.gradient import picker
from minphi.dispatch.observers import activity_of, profiler
from minphi.dispatch.streams import on_stream_of
from minphi.lists.arguments import Each, ListCall, values_of
from minphi.lists.items import ItemPlan

Addresses: TypeAlias = Sequence[Sequence[Array]]  # for each operand, as `values_of` has them
Results: TypeAlias = list[list[Array]]  # for each output


def batch_key(plan: ItemPlan) -> tuple[object, ...]:
    """Equal for items that can share a batch."""
    assert plan.item
    outputs = tuple([meta is None for meta in plan.plan.outputs])
    targets = tuple([(one.position, plan.libraries[one.position]) for one in plan.targets])
    key = plan.plan.kernel.key
    return plan.item.bind, plan.item.numbers, plan.home, plan.by_value, key, outputs, targets


class Batch:
    def __init__(self, items: Sequence[int], plans: Sequence[ItemPlan]) -> None:
        """`plans` has one for each of the `items`."""
        self._items, self._plans, self._pick, first = items, plans, picker(items), plans[0]
        assert first.item
        self._numbers, self._first, device = first.item.numbers, first, first.plan.device
        self._space = address_space(device)
        launch = first.item.bind([plan.item for plan in plans if plan.item])
        run: Run = lambda arguments, _: launch(arguments)  # noqa: E731
        if profiler.observer:
            name = first.targets[0].caller if first.targets else first.plan.op.name
            activity = activity_of(first.plan, name, 0)
            run = profiler.observer(run, activity._replace(kernel=f"foreach of {len(items):,}"))
        is_gpu = backend_name(device) == "GPU"
        self._run = on_stream_of(first.home, device, run, True) if is_gpu else run
        self._places = {target.output: target.position for target in first.targets}
        self._allocators = {}
        for output, meta in enumerate(first.plan.outputs):
            if meta and output not in self._places:
                metas = {plan: plan.plan.outputs[output] or meta for plan in set(plans)}
                known = {plan: (first.home.allocator(m), m) for plan, m in metas.items()}
                self._allocators[output] = [known[plan] for plan in plans]

    def __call__(self, call: ListCall, addresses: Addresses, results: Results) -> None:
        first, pick = self._first, self._pick
        columns = [
            pick(column) if type(operand) is Each else column[0]
            for operand, column in zip(call.operands, addresses, strict=True)
        ]
        arguments = [*self._host_numbers(call), *columns[: len(call.op.inputs)]]
        for at in first.by_value:
            arguments[at - len(call.op.inputs)] = self._host_scalars(at, call.operands[at])
        for output, meta in enumerate(first.plan.outputs):
            if output in self._places:
                arguments.append(columns[self._places[output]])
            elif meta:
                arrays = self._allocate(output)
                for i, array in zip(self._items, arrays, strict=True):
                    results[output][i] = array
                arguments.append(list(map(first.home.address_reader(meta), arrays)))
            else:
                arguments.append(None)
        self._run(arguments, ())
        for target in first.targets:
            operand, library = call.operands[target.position], first.libraries[target.position]
            written = pick(operand) if type(operand) is Each else values_of(operand)
            library.note_all_written(written)
            for array in written if self._space.watches else ():
                library.region(array).note_write(target.caller)

    def _host_numbers(self, call: ListCall) -> Sequence[object]:
        if not self._numbers:
            return ()
        if Each not in map(type, call.attributes):
            return self._numbers(call.attributes)
        return list(zip(*map(self._numbers, map(call.attributes_of, self._items)), strict=True))

    def _host_scalars(self, at: int, operand: Array) -> object:
        values = []
        arrays = self._pick(operand) if type(operand) is Each else (operand,)
        for plan, array in zip(self._plans, arrays, strict=False):
            meta = plan.metas[at]
            assert meta
            values.append(plan.libraries[at].buffer_reader(meta)(array).item())
        return values if type(operand) is Each else values[0]

    def _allocate(self, output: int) -> list[Array]:
        try:
            return [allocate() for allocate, _ in self._allocators[output]]
        except RuntimeError:
            return [self._first.home.allocate(meta) for _, meta in self._allocators[output]]
