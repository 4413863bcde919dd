"""One argument across a list: whether its arrays are like those that were bound, and where."""

import operator
from collections.abc import Sequence

from minphi.core.op import Array
from minphi.dispatch.libraries import KEYS, ListReader
from minphi.lists.arguments import blaming
from minphi.lists.items import ItemPlan


class Column:
    def __init__(self, at: int, arrays: Sequence[Array], plans: Sequence[ItemPlan]) -> None:
        """`at` is its position among the operands. An array that serves every item comes once."""
        self._types = list(map(type, arrays))
        self._key_readers = [KEYS[kind] for kind in self._types]
        self._keys = list(map(operator.call, self._key_readers, arrays))
        plans = plans[: len(arrays)]
        self._address_readers = [
            plan.address_readers[at] if at < len(plan.metas) else lambda _: None for plan in plans
        ]
        self._targets = [
            (i, plan.libraries[at], target)
            for i, plan in enumerate(plans)
            for target in plan.targets
            if target.position == at
        ]
        libraries = {plan.libraries[at] if at < len(plan.metas) else None for plan in plans}
        self._library = libraries.pop() if len(libraries) == 1 else None
        self._quick: ListReader | None = None

    def addresses(self, arrays: Sequence[Array]) -> list[Array] | None:
        """None if an array is unlike its forerunner. A number is its own address."""
        if list(map(type, arrays)) != self._types:
            return None
        if self._quick and (found := self._quick(arrays)) is not None:
            return found
        if list(map(operator.call, self._key_readers, arrays)) != self._keys:
            return None
        try:
            for i, library, target in self._targets:
                library.check_target(arrays[i], target)
        except Exception:
            with blaming(i):
                raise
        self._quick = self._library.list_reader(arrays) if self._library else None
        return list(map(operator.call, self._address_readers, arrays))
