"""A dictionary with a bound."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(OrderedDict[K, V]):
    """When it is full, the oldest entry goes. A hit reorders nothing, so it costs a dict's time."""

    def __init__(self, bound: int) -> None:
        self.bound = bound

    def add(self, key: K, value: V) -> V:
        self[key] = value
        if len(self) > self.bound:
            self.popitem(last=False)
        return value
