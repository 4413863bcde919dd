"""A sum of exponentials that is taken in the same pass as the maximum that keeps them in range."""

import math

from minphi.core.dtypes import DType
from minphi.kernels.compile.builder_code import Expr, Function, pairwise, where
from minphi.kernels.compile.scalar_code import Total, storage_type
from minphi.kernels.cuda.map.loop_code import DIALECT


class ExponentialSum:
    """A thread's sum of exp(v - shift), where the shift follows the largest v so far.

    It lags by up to 1. So each move shrinks the old sum by e or more, and their roundings fade.
    """

    def __init__(self, f: Function, dtype: DType) -> None:
        self._f, self._name, kind = f, DIALECT.function_name("exp", dtype), storage_type(dtype)
        self._total, self._shift = Total.on_stack(f, kind), f.variable(f.constant(-math.inf, kind))

    def add(self, packs: list[tuple[Expr, list[Expr]]], largest: Expr) -> None:
        """Each pack comes with whether it is inside the row. `largest` includes those that are."""
        old = self._shift.get()
        self._shift.set(new := where(largest > old + 1, largest, old))
        shift = where(new == -math.inf, 0, new)  # so that a masked start adds zeros, not NaNs
        terms = [
            where(is_inside, pairwise(Expr.__add__, [self._exp(v - shift) for v in values]), 0)
            for is_inside, values in packs
        ]
        self._total.scale(self._exp(old - shift))
        self._total.add(pairwise(Expr.__add__, terms))

    def under(self, maximum: Expr) -> Expr:
        return self._total.settled() * self._exp(self._shift - maximum)

    def _exp(self, x: Expr) -> Expr:
        return self._f.call(self._name, x.type, x)
