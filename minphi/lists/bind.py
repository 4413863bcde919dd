"""The bound list: all that is decided about a call on lists from its arrays' keys."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from minphi.core.cache import Cache
from minphi.core.modes import current_mode
from minphi.core.op import MOST_BOUND_CALLS
from minphi.dispatch.call import attribute_key, dispatch, out_of_memory
from minphi.dispatch.inplace import check_apart
from minphi.dispatch.libraries import KEYS, library_of
from minphi.dispatch.observers import profiler
from minphi.lists.arguments import Each, ListCall, blaming, values_of
from minphi.lists.batch import Addresses, Batch, Results, batch_key
from minphi.lists.columns import Column
from minphi.lists.items import ItemPlan, item_key, plan_item
from minphi.lists.overlap import FREE, Order, Overlaps

_MOST_LISTS = 32  # for each op
Action = Callable[[ListCall, Addresses, Results], None]


class _Known:
    """What an op keeps, until its kernels change."""

    def __init__(self) -> None:
        self.plans = Cache[Hashable, ItemPlan](MOST_BOUND_CALLS)
        self.lists: tuple[tuple[object, BoundList], ...] = ()  # the newest first


def run_bound(call: ListCall) -> Results | None:
    """None, with nothing done, if an item cannot go straight to a kernel."""
    op = call.op
    if not isinstance(known := op.lists, _Known):
        known = op.lists = _Known()
    context = call.options, current_mode(), *[type(value) is Each for value in call.attributes]
    context += tuple([type(operand) is Each for operand in call.operands])
    varies = Each in map(type, call.attributes)
    attributes = map(call.attributes_of, range(call.length)) if varies else (call.attributes,)
    head = context, call.length, profiler.observer, [attribute_key(op, one) for one in attributes]
    for other, bound in known.lists:
        if other == head and (addresses := bound.addresses(call)):
            return bound.run(call, addresses)
    if not (plans := _plans(call, context, known.plans)):
        return None
    bound = BoundList(call, plans)
    known.lists = (head, bound), *known.lists[: _MOST_LISTS - 1]
    addresses = bound.addresses(call)
    return bound.run(call, addresses) if addresses else None


def _plans(
    call: ListCall, context: Hashable, cache: Cache[Hashable, ItemPlan]
) -> list[ItemPlan] | None:
    for operand in call.operands:
        for kind, example in {type(value): value for value in values_of(operand)}.items():
            library_of(example)  # which loads its keys
            if kind not in KEYS:
                return None
    plans, own, varying = [], dict[Hashable, ItemPlan](), call.varying
    for i in range(call.length):
        if (key := item_key(item := call.item(i))) is None:
            return None
        if (plan := own.get(key) or cache.get((context, key))) is None:
            with blaming(i):
                if (plan := plan_item(item, varying)) is None:
                    return None
            cache.add((context, key), plan)
        plans.append(own.setdefault(key, plan))
    return plans


class BoundList:
    """It keeps no array."""

    def __init__(self, call: ListCall, plans: Sequence[ItemPlan]) -> None:
        self._plans, arrays = plans, list(map(values_of, call.operands))
        self._columns = [Column(at, column, plans) for at, column in enumerate(arrays)]
        self._places = {t.output: t.position for plan in set(plans) for t in plan.targets}
        self._overlaps = Overlaps(plans, list(map(len, arrays))) if self._places else None
        self._checked = _checked_items(call, plans)
        self._schedule: tuple[Order, list[Action]] | None = None

    def addresses(self, call: ListCall) -> Addresses | None:
        """None if the call is not like the one that was bound."""
        found = []
        for column, operand in zip(self._columns, call.operands, strict=True):
            if (addresses := column.addresses(values_of(operand))) is None:
                return None
            found.append(addresses)
        return found

    def run(self, call: ListCall, addresses: Addresses) -> Results:
        order = self._overlaps.order(addresses) if self._overlaps else FREE
        self._check(call, order)
        if (schedule := self._schedule) is None or schedule[0] != order:
            schedule = self._schedule = order, self._actions(order)
        results: Results = [[None] * call.length for _ in call.op.outputs]
        for output, at in self._places.items():
            arrays = values_of(call.operands[at])
            results[output] = [*arrays] * (call.length // len(arrays))
        try:
            for action in schedule[1]:
                action(call, addresses, results)
        except MemoryError as error:
            raise out_of_memory(call.op, error) from None
        return results

    def _check(self, call: ListCall, order: Order) -> None:
        try:
            for i in self._checked:
                operands = call.item(i).operands
                for check in self._plans[i].checks:
                    check(operands)
            for i in sorted(order.tangled):
                targets, operands = self._plans[i].targets, call.item(i).operands
                check_apart(targets, [operands[target.position] for target in targets])
        except Exception:
            with blaming(i):
                raise

    def _actions(self, order: Order) -> list[Action]:
        stages = defaultdict[int, dict[int | None, list[int]]](dict)
        numbers: dict[Hashable, int] = {}  # which are quicker to hash than the keys
        keys = {
            plan: numbers.setdefault(batch_key(plan), len(numbers))
            for plan in set(self._plans)
            if plan.item
        }
        for i, plan in enumerate(self._plans):
            key = None if i in order.tangled else keys.get(plan)
            stages[order.stages.get(i, 0)].setdefault(key, []).append(i)
        actions: list[Action] = []
        for stage in sorted(stages):
            for key, items in stages[stage].items():
                if key is None or (order.stages and len(items) == 1):
                    actions.append(partial(_run_singly, items))
                else:
                    actions.append(Batch(items, [self._plans[i] for i in items]))
        return actions


def _checked_items(call: ListCall, plans: Sequence[ItemPlan]) -> list[int]:
    """Checks are of ints and of views. If all of those are shared, one item stands for its plan."""
    firsts: dict[ItemPlan, int] = {}
    for i, plan in enumerate(plans):
        firsts.setdefault(plan, i)
    own = [at for at, operand in enumerate(call.operands) if type(operand) is Each]
    differing = set()
    for plan, i in firsts.items():
        values = [call.operands[at][i] for at in own]
        if any(type(value) is int or library_of(value).guard(value) for value in values):
            differing.add(plan)
    return [i for i, p in enumerate(plans) if p.checks and (p in differing or firsts[p] == i)]


def _run_singly(items: Sequence[int], call: ListCall, _: Addresses, results: Results) -> None:
    for i in items:
        with blaming(i):
            outputs = call.op.outputs_of(dispatch(*call.item(i)))
        for column, output in zip(results, outputs, strict=True):
            column[i] = output
