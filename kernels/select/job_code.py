"""The part of a selection kernel that is the same for every method: ranks in, results out."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from minphi.core.dtypes import FLOAT32, FLOAT64, FLOATS
from minphi.core.quantiles import METHODS, quantile_dtype
from minphi.kernels.compile.builder_code import F64, I64, Expr, Function, larger, where
from minphi.kernels.compile.keys_code import key_dtype, key_range, value_of_key
from minphi.kernels.compile.scalar_code import Converter, storage_type
from minphi.kernels.select.jobs import KTH, PLACES, Route, Sizes, Variant

# From a rank and its number among those asked for, to the key there and, if needed, its index.
Lookup = Callable[[Expr, Expr], tuple[Expr, Expr | None]]


class Row(NamedTuple):
    """Addresses."""

    x: Expr
    out: Expr
    indices: Expr


class Selector(Function):
    """A kernel's function. A backend's subclass sets these, and `quantile`."""

    variant: Variant
    sizes: Sizes[Expr]
    convert: Converter
    memory_space = 0

    def quantile(self, j: Expr) -> Expr:
        raise NotImplementedError

    def writing(self) -> AbstractContextManager[None]:
        """Where several threads know a row's results, it leaves one to write them."""
        return nullcontext()

    def elements(self, address: Expr) -> Expr:
        """As integers, so that a NaN keeps its bits."""
        bits = storage_type(key_dtype(self.variant.dtype))
        return address.pointer_to(bits, self.memory_space)

    def is_nan(self, key: Expr) -> Expr | None:
        """None for a job that need not know."""
        dtype = self.variant.dtype
        is_counted = self.variant.has_quantiles and dtype in FLOATS
        return key == key_range(dtype)[1] if is_counted else None

    def neighbours(self, q: Expr, nans: Expr) -> tuple[Expr, Expr, Expr]:
        """A quantile's two ranks, and the upper one's weight. A NaN that counts is the result."""
        length, method = self.sizes.length, self.sizes.method
        is_skipped = self.sizes.skips_nan != 0
        last = larger(length - 1 - where(is_skipped, nans, 0), 0)
        place = where(is_skipped | (nans == 0), q, 1.0) * last.cast("sitofp", F64)
        low = place.cast("fptosi", I64)
        weight = place - low.cast("sitofp", F64)
        is_nearer = (weight > 0.5) | ((weight == 0.5) & (low & 1 != 0))
        rounded = {"lower": weight.like(0.0), "higher": weight.like(1.0)}
        rounded |= {
            "nearest": where(is_nearer, weight.like(1.0), 0.0),
            "midpoint": weight.like(0.5),
        }
        is_between = weight > 0
        for name, instead in rounded.items():
            weight = where(is_between & (method == METHODS.index(name)), instead, weight)
        low, weight = where(weight == 1, low + 1, low), where(weight == 1, 0.0, weight)
        return low, where(weight > 0, low + 1, low), weight

    def write_element(self, row: Row, j: Expr, index: Expr, bits: Expr | None = None) -> None:
        """`bits` are the element's, if it is already loaded."""
        sizes = self.sizes
        bits = self.elements(row.x)[index * sizes.step] if bits is None else bits
        self.elements(row.out)[j * sizes.out_step] = bits
        row.indices.pointer_to(I64, self.memory_space)[j * sizes.index_step] = index

    def write_results(
        self, row: Row, nans: Expr, lookup: Lookup, upper: Lookup | None = None
    ) -> None:
        """For every job but TOP. `upper` finds an upper neighbour, just after the lower one."""
        sizes, zero = self.sizes, self.constant(0)
        if self.variant.kind is KTH:
            index = lookup(sizes.rank, zero)[1]
            assert index is not None
            with self.writing():
                self.write_element(row, zero, index)
            return
        with self.range(0, sizes.quantiles, hints=self.scalar_hints()) as j:
            *ranks, weight = self.neighbours(self.quantile(j), nans)
            low, first = lookup(ranks[0], 2 * j)
            high, second = (upper or lookup)(ranks[1], 2 * j + 1)
            with self.writing():
                if self.variant.kind is PLACES:
                    assert first is not None and second is not None
                    words = row.indices.pointer_to(I64, self.memory_space).at(j * sizes.index_step)
                    words[0], words[1], words[2] = first, second, weight.cast("bitcast", I64)
                else:
                    dtype = quantile_dtype(self.variant.dtype)
                    exact = _between(self._value(low), self._value(high), weight)
                    value = self.convert(exact, FLOAT64, dtype)
                    row.out.pointer_to(value.type, self.memory_space)[j * sizes.out_step] = value

    def _value(self, key: Expr) -> Expr:
        return self.convert(value_of_key(key, self.variant.dtype), self.variant.dtype, FLOAT64)

    def carry(self, route: Route, row: Row, j: Expr) -> None:
        """One of a row's values. An index outside the row carries nothing."""
        sizes, space = self.sizes, self.memory_space
        indices = row.indices.pointer_to(I64, space).at(j * sizes.index_step)
        if not route.has_weights:
            index, value = indices[0], self.elements(row.out).at(j * sizes.out_step)
            if route.gathers:
                value[0] = 0
            with self.when((index >= 0) & (index < sizes.length)):
                element = self.elements(row.x).at(index * sizes.step)
                (value if route.gathers else element)[0] = (element if route.gathers else value)[0]
            return

        dtype = FLOAT32 if route.is_widened else route.dtype
        elements = row.x.pointer_to(storage_type(dtype), space)
        value = row.out.pointer_to(storage_type(route.dtype), space).at(j * sizes.out_step)
        weight = indices[2].cast("bitcast", F64)
        low, high = (elements.at(indices[i] * sizes.step) for i in range(2))
        if route.gathers:
            a, b = (self.convert(element[0], dtype, FLOAT64) for element in (low, high))
            total = where(weight > 0, (1 - weight) * a + weight * b, a)
            value[0] = self.convert(total, FLOAT64, dtype)
            return
        given = self.convert(value[0], route.dtype, FLOAT64)
        for element, share in (low, 1 - weight), (high, weight):
            with self.when(share > 0):
                total = self.convert(element[0], dtype, FLOAT64) + share * given
                element[0] = self.convert(total, FLOAT64, dtype)


def _between(low: Expr, high: Expr, weight: Expr) -> Expr:
    """As NumPy steps from the nearer end, but with no overflow, and with infinite ends kept."""

    def is_infinite(x: Expr) -> Expr:
        return (x == math.inf) | (x == -math.inf)

    def stepped(a: Expr, b: Expr) -> Expr:
        near = where(weight < 0.5, a + (b - a) * weight, b - (b - a) * (1 - weight))
        return where(weight == 0.5, (a + b) * 0.5, near)

    overflows = is_infinite(high - low) | is_infinite(high + low)
    finite = where(overflows, 2 * stepped(0.5 * low, 0.5 * high), stepped(low, high))
    value = where(is_infinite(low) | is_infinite(high), low + high, finite)
    return where(weight > 0, value, low)
