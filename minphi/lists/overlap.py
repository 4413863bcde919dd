"""Puts a list's items in stages, so that those which share memory run in a loop's order."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from minphi.core.op import Array
from minphi.dispatch.gradient import picker
from minphi.dispatch.inplace import maps_elements
from minphi.lists.items import ItemPlan


class Order(NamedTuple):
    stages: dict[int, int]  # of the items that are not in the first
    tangled: frozenset[int]  # items in which a target overlaps another of their own operands


FREE = Order({}, frozenset())


class Overlaps:
    """An access is one item's use of one array. Addresses on different devices never coincide,
    or else are only ordered needlessly."""

    def __init__(self, plans: Sequence[ItemPlan], lengths: Sequence[int]) -> None:
        """`lengths` are those of the columns of addresses."""
        self._plans, starts = plans, np.cumsum([0, *lengths]).tolist()
        known = {plan: _accesses(plan) for plan in set(plans)}
        rows = [(i, *access) for i, plan in enumerate(plans) for access in known[plan]]
        self._pick = picker([starts[at] + i % lengths[at] for i, at, *_ in rows])
        table = np.array(rows, np.int64).reshape(-1, 5).T
        self._items, self._operands, self._is_written, self._lows, self._highs = table
        self._columns = picker(sorted({at for _, at, *_ in rows}))
        self._last: tuple[object, Order] = None, FREE

    def order(self, addresses: Sequence[Sequence[Array]]) -> Order:
        found, (last, order) = self._columns(addresses), self._last
        if found != last:
            self._last = found, (order := self._order(self._pick(tuple(chain(*addresses)))))
        return order

    def _order(self, addresses: tuple[int, ...]) -> Order:
        """A cluster is a run of accesses whose spans overlap, directly or through others."""
        starts = np.array(addresses, np.uint64).view(np.int64)
        rank = np.argsort(lows := starts + self._lows)
        is_first = lows[rank[1:]] >= np.maximum.accumulate((starts + self._highs)[rank[:-1]])
        if is_first.all():
            return FREE
        clusters = np.zeros(len(rank), np.int64)
        clusters[rank[1:]] = np.cumsum(is_first)
        is_contended = (np.bincount(clusters) > 1) & (np.bincount(clusters, self._is_written) > 0)
        chosen = np.flatnonzero(is_contended[clusters])
        by_item = defaultdict[int, list[list[int]]](list)
        columns = self._items, clusters, self._is_written, self._operands, starts
        for item, *access in np.stack([column[chosen] for column in columns], 1).tolist():
            by_item[item].append(access)

        stages, last_read, last_written = {}, dict[int, int](), dict[int, int]()
        for item, accesses in by_item.items():
            stage = 1 + max(
                max(last_written.get(cluster, -1), last_read.get(cluster, -1) if writes else -1)
                for cluster, writes, *_ in accesses
            )
            for cluster, writes, *_ in accesses:
                last = last_written if writes else last_read
                last[cluster] = max(stage, last.get(cluster, 0))
            if stage:
                stages[item] = stage
        tangled = [i for i, accesses in by_item.items() if _is_tangled(self._plans[i], accesses)]
        return Order(stages, frozenset(tangled))


def _accesses(plan: ItemPlan) -> list[tuple[int, bool, int, int]]:
    written = {target.position for target in plan.targets}
    return [
        (at, at in written, *meta.byte_span())
        for at, meta in enumerate(plan.metas)
        if meta and meta.size and not meta.is_number
    ]


def _is_tangled(plan: ItemPlan, accesses: list[list[int]]) -> bool:
    """A target may be the very tensor that an input is."""
    for cluster, writes, at, address in accesses:
        for other_cluster, other_writes, other, other_address in accesses if writes else ():
            if other_cluster == cluster and other != at:
                is_same = (address, plan.metas[at]) == (other_address, plan.metas[other])
                if other_writes or not (is_same and maps_elements(plan.plan)):
                    return True
    return False
