"""A call on lists of sharded arrays, as one on the shards that this process holds."""

from collections.abc import Callable, Hashable
from typing import cast

from minphi.core.cache import Cache
from minphi.core.op import Array
from minphi.dispatch.arguments import Call
from minphi.dispatch.libraries import Joiner, deciding_library, library_of
from minphi.lists.arguments import Each, ListCall, blaming, values_of
from minphi.lists.batch import Results
from minphi.lists.items import item_key


def run_on_shards(call: ListCall, run: Callable[[ListCall], Results]) -> Results | None:
    """None, with nothing done, if no array is sharded, or an item needs more than its shards."""
    examples = {type(one): one for operand in call.operands for one in values_of(operand)}
    if not any(library_of(one).is_sharded for one in examples.values()):
        return None
    items, joiners = list(map(call.item, range(call.length))), []
    for i, item in enumerate(items):
        with blaming(i):
            joiners.append(_joiner(item))
    if None in joiners:
        return None
    results = run(call._replace(operands=tuple(map(_local, call.operands))))
    rows = zip(joiners, items, zip(*results, strict=True), strict=True)
    joined = [join(item, shards) for join, item, shards in rows if join]
    return list(map(list, zip(*joined, strict=True)))


def _joiner(item: Call) -> Joiner | None:
    """It is kept among the op's bound calls."""
    calls, key = cast("Cache[Hashable, Joiner]", item.op.calls), item_key(item)
    joiner = calls.get((key, item.options))
    if not joiner and (joiner := deciding_library(item).joiner(item)) and key:
        calls.add((key, item.options), joiner)
    return joiner


def _local(operand: Array) -> Array:
    if type(operand) is Each:
        return Each(map(_local, operand))
    return library_of(operand).local(operand)
