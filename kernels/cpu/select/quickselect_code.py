"""Quickselect for several ranks at once, over contiguous memory.

A round counts the keys below and equal to a pivot, then copies out each side that holds a rank.
Only keys move: an index is found afterwards, as the right occurrence of the selected key.
"""

from collections.abc import Iterator
from typing import NamedTuple

from llvmlite import ir

from minphi.kernels.compile.builder_code import I64, VOID, Expr, Function, larger, smaller, where
from minphi.kernels.cpu.select.scan_code import Scans
from minphi.kernels.cpu.select.schedule import SLOT_WORDS
from minphi.kernels.select.jobs import QUANTILE, Variant

RANK, KEY, SKIP = range(SLOT_WORDS)
_SAMPLES = 16


class Search(NamedTuple):
    """Some keys or elements, and the slots whose ranks lie among them, in ascending order."""

    source: Expr  # this and the next are addresses
    free: Expr  # room for keys
    total: Expr
    passed: Expr  # the rank of the least of them
    first: Expr  # this and the next are the addresses of slots
    end: Expr


def solve(f: Function, variant: Variant, search: Search, flip: Expr | None) -> None:
    """Fills in the slots. Without a `flip`, the source holds keys, which it spoils."""
    name = "solve_keys" if flip is None else "solve_elements"
    if name not in f.module.globals:
        _Solver(f.module, name, variant, flip is None).write()
    f.call(name, VOID, *search, f.constant(0) if flip is None else flip)


def sample_position(sample: Expr, stretch: Expr, seed: Expr) -> Expr:
    """A scrambled place in the sample's own stretch, so that no pattern in the data defeats it."""
    noise = (seed + sample) * (0x9E3779B97F4A7C15 - (1 << 64)) >> 40
    return sample * stretch + (noise * stretch >> 24)


def slots(f: Function, first: Expr, end: Expr) -> Iterator[Expr]:
    """A `for` over this writes a loop."""
    with f.range(first, end, 8 * SLOT_WORDS, f.scalar_hints()) as address:
        yield address.pointer_to(I64)


class _Solver(Function):
    def __init__(self, module: ir.Module, name: str, variant: Variant, holds_keys: bool) -> None:
        super().__init__(module, name, [I64] * (len(Search._fields) + 1))
        self.definition.attributes.add("noinline")
        *given, flip = self.arguments
        self._variant, self._holds_keys, self._given = variant, holds_keys, Search(*given)
        self._scans, self._keys = (Scans(self, variant, flip, k) for k in (holds_keys, True))

    def write(self) -> None:
        scans, given = self._scans, self._given
        few = min(64, 8 * scans.lanes)
        if not self._holds_keys:
            for is_long in self.branches(given.total > few):
                if is_long:
                    self._round(given)
                else:
                    self._descend(
                        given.total, given, *map(self.constant, (scans.least, scans.most))
                    )
            return self.leave()
        variables = list(map(self.variable, given))
        with self.repeat(lambda: Search(*variables).total > few):
            rest = self._round(Search(*[variable.get() for variable in variables]))
            for variable, value in zip(variables, rest, strict=True):
                variable.set(value)
        source, _, total, passed, first, end = variables
        for slot in slots(self, first, end):
            keys, rank = source.pointer_to(scans.key), slot[RANK] - passed
            slot[KEY] = (key := scans.among_few(keys, total, rank)).cast("sext", I64)
            if self._variant.kind is not QUANTILE:
                slot[SKIP] = rank - scans.tally(keys, total, key)[0]
        self.leave()

    def _round(self, search: Search) -> Search:
        """What is left to do. A row's own elements get only one round."""
        scans, total, passed = self._scans, search.total, search.passed
        source, (pivot, lean) = search.source.pointer_to(scans.stored), self._pivot(search)
        least, most = self.constant(scans.least), self.constant(scans.most)
        if not self._holds_keys:
            # Near an end the side is all but certain, so skip the counting. A miss spoils nothing.
            with self.when((lean * lean == 4) & (least < pivot) & (pivot < most)):
                low, high = where(lean > 0, least, pivot + 1), where(lean > 0, pivot - 1, most)
                kept = scans.keep(source, total, low, high, search.free.pointer_to(scans.key))
                start = passed + where(lean > 0, 0, total - kept)
                lowest, highest = search.first.pointer_to(I64), search.end.pointer_to(I64)
                with self.when(
                    (start <= lowest[RANK]) & (highest[RANK - SLOT_WORDS] < start + kept)
                ):
                    self._solve_copy(search._replace(total=kept, passed=start))
                    self.leave()

        less, same = scans.tally(source, total, pivot)
        lower_end, upper_first = self.variable(search.first), self.variable(search.first)
        for slot in slots(self, search.first, search.end):
            skip = slot[RANK] - passed - less
            lower_end += where(skip < 0, skip.like(8 * SLOT_WORDS), 0)
            upper_first += where(skip < same, skip.like(8 * SLOT_WORDS), 0)
            slot[KEY], slot[SKIP] = pivot, skip  # which a later round corrects for any other key
        lower = search._replace(total=less, end=lower_end.get())
        above = less + same
        upper = search._replace(total=total - above, passed=passed + above, first=upper_first.get())

        def side(is_lower: Expr) -> tuple[Search, Expr, Expr]:
            chosen = Search(*[where(is_lower, a, b) for a, b in zip(lower, upper, strict=True)])
            return chosen, where(is_lower, least, pivot + 1), where(is_lower, pivot - 1, most)

        if not self._holds_keys:
            with self.range(0, self.constant(2), hints=self.rolled()) as turn:
                self._descend(total, *side(turn == 0))
            return search
        # One side stays in place: the larger, unless only the other holds a rank.
        has_lower, has_upper = (one.first < one.end for one in (lower, upper))
        stays = where(has_lower & has_upper, less > upper.total, has_lower)
        self._descend(total, *side(stays ^ 1))
        rest, low, high = side(stays)
        with self.when(rest.first == rest.end):
            self.leave()
        return rest._replace(total=scans.keep(source, total, low, high, source))

    def _pivot(self, search: Search) -> tuple[Expr, Expr]:
        scans, total = self._scans, search.total
        samples, source = (
            self.array(scans.key, _SAMPLES + 3),
            search.source.pointer_to(scans.stored),
        )
        with self.range(0, self.constant(_SAMPLES), hints=self.scalar_hints()) as i:
            position = sample_position(i, total // _SAMPLES, search.source + total)
            samples[i] = scans.key_of(source[position])
        middle = (search.end - search.first) // (16 * SLOT_WORDS) * SLOT_WORDS
        place = (search.first.pointer_to(I64)[middle] - search.passed) * _SAMPLES // total
        # Lean towards the middle, so that the answer most likely falls on the smaller side.
        lean = smaller(larger(_SAMPLES // 2 - place, -2), 2)
        place = smaller(larger(place + lean, 0), _SAMPLES - 1)
        pivot = self._keys.among_few(samples, self.constant(_SAMPLES), place)
        return pivot.cast("sext", I64), lean

    def _descend(self, whole: Expr, part: Search, low: Expr, high: Expr) -> None:
        """Solves the keys in low..high, of the `whole` number in the source, in a copy."""
        scans = self._scans
        with self.when(part.first < part.end):
            source, target = part.source.pointer_to(scans.stored), part.free.pointer_to(scans.key)
            kept = scans.keep(source, whole, low, high, target)
            self._solve_copy(part._replace(total=kept))

    def _solve_copy(self, search: Search) -> None:
        after = search.free + (search.total + self._scans.lanes + 3) * (self._scans.key.width // 8)
        solve(self, self._variant, search._replace(source=search.free, free=after), None)
