"""Puts neighbouring elementwise steps into groups, each of which runs as one kernel."""

import sys
from collections import Counter, deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache

from minphi.core.kernel import Kernel
from minphi.core.op import Op
from minphi.core.regions import Region
from minphi.core.text import printable
from minphi.kernels.fused import FusedKernel, Part, as_part
from minphi.static.steps import Role, Step, Value

# Beyond these, compiling takes long, or a loop has more streams and values than hardware can hold.
MOST_STEPS, MOST_ARRAYS = 64, 12
_MOST_NODES, _MOST_CALLS, _MOST_NUMBERS = 1024, 32, 32
_MOST_MOVED = 8  # other steps that a group may reach across
_NAMED_OPS = 8


def fused(steps: Sequence[Step], results: Collection[Value]) -> list[Step]:
    """The steps in an order in which they can run, with a step in the place of each group."""
    fuser, waiting, done = _Fuser(steps, results), deque(steps), list[Step]()
    while waiting:
        before, members, after = fuser.take_group(waiting)
        done += *before, members[0] if len(members) == 1 else fuser.as_one(members)
        waiting.extendleft(reversed(after))
    return done


class _Fuser:
    def __init__(self, steps: Sequence[Step], results: Collection[Value]) -> None:
        self._readers = Counter([*results, *[value for step in steps for value in step.reads]])
        self._positions = {step: i for i, step in enumerate(steps)}
        self._last_reads = {value: i for i, step in enumerate(steps) for value in step.reads}
        self._last_reads |= dict.fromkeys(results, sys.maxsize)
        self._numbers: dict[Hashable, Value] = {}
        self._part = cache(self._as_part)

    def _place(self, value: Value | None) -> Value | None:
        """Equal constants are one operand. By its text, 0.0 is not -0.0."""
        if value and value.role is Role.CONSTANT and value.meta.is_number:
            return self._numbers.setdefault((value.meta, repr(value.data)), value)
        return value

    def _as_part(self, step: Step) -> Part | None:
        if not ((plan := step.plan) and plan.kernel.is_elementwise) or step.fallback:
            return None
        if plan.kernel.is_users_formula and not plan.op.is_formula:  # by `register_formula`
            return None
        outputs = tuple([value.meta if value else None for value in step.outputs])
        signature = replace(plan, kernel_outputs=outputs).signature()
        inputs = list(map(self._place, step.inputs))
        return as_part(plan.kernel.load(), signature, plan.attributes, inputs, step.outputs)

    def take_group(self, waiting: deque[Step]) -> tuple[list[Step], list[Step], list[Step]]:
        """The next group, and the steps among its members that must run before and after it.

        A forward pass leaves many values that its backward then uses up, so a group that has too
        many arrays goes on, in case it comes to have fewer. If it does not, it is cut where it
        had the most steps for each array.
        """
        taken, group = [first := waiting.popleft()], _Group(self._readers)
        if not (part := self._part(first)):
            return [], taken, []
        group.add(first, part)
        layout, horizon = _layout(part), self._positions[first] + MOST_STEPS + _MOST_MOVED
        earlier, later, moved, scores = list[Step](), _Footprint(), 0, [0.0]
        while waiting and len(group.members) < MOST_STEPS:
            step = waiting[0]
            is_free = not later.conflicts(step)
            if is_free and (part := self._part(step)) and _layout(part) == layout:
                if group.has_view_of(step):
                    break
                group.add(step, part)
                stored = group.outputs()
                sure = [v for v in stored if _is_given(v) or self._last_reads[v] > horizon]
                arrays = len(group.arrays.union(stored))
                scores.append(len(group.members) / arrays if arrays <= MOST_ARRAYS else -1)
                if group.is_too_long or len(group.arrays.union(sure)) > MOST_ARRAYS:
                    scores[-1] = -1
                    break
            elif (moved := moved + 1) > _MOST_MOVED or not _can_move(step, first.device):
                break
            elif is_free and not group.conflicts(step):
                earlier.append(step)
            else:
                later.note(step)
            taken.append(waiting.popleft())
        best = max(reversed(range(len(scores))), key=scores.__getitem__)
        members = group.members if scores[-1] >= 0 else group.members[: best + 1]
        before = [step for step in taken[: taken.index(members[-1])] if step in earlier]
        return before, members, [s for s in taken if s not in before and s not in members]

    def as_one(self, members: Sequence[Step]) -> Step:
        group, parts = _Group(self._readers), list(filter(None, map(self._part, members)))
        for step, part in zip(members, parts, strict=True):
            group.add(step, part)
        inputs, outputs, name = tuple(group.inputs), group.outputs(), _name(members)
        seen = dict(view for part in parts for view in part.outputs if view)  # a sum's lacks axes
        views = [(value, seen[value]) for value in outputs]
        code = FusedKernel(name, parts, inputs, views)
        names = tuple([f"x{i}" for i in range(len(inputs))])
        op = Op(
            name=name,
            inputs=names,
            outputs=tuple([f"y{i}" for i in range(len(outputs))]),
            infer_meta="ElementwiseInferMeta",
            infer_meta_params=names,
            dtype_from=names[:1],
        )
        model = members[0].plan
        assert model
        given, written = (tuple([value.meta for value in side]) for side in (inputs, outputs))
        plan = replace(
            model, op=op, attributes=(), kernel=Kernel(name, model.kernel.key, "build", code),
            unread=(), inputs=given, kernel_inputs=given, kernel_outputs=written, outputs=written,
        )  # fmt: skip
        return Step(inputs, outputs, plan, members=tuple(members))


class _Footprint:
    """The memory that some steps use."""

    def __init__(self) -> None:
        self._read, self._written = set[Value](), dict[Value, None]()
        self._captured: dict[Value, Region] = {}

    def note(self, step: Step) -> None:
        self._read.update(step.reads)
        self._written |= dict.fromkeys(step.writes)
        for value in filter(_is_captured, step.operands):
            self._captured[value] = value.region

    def conflicts(self, step: Step) -> bool:
        """Whether it must keep its order with them."""
        if self._written.keys() & step.operands or self._read.intersection(step.writes):
            return True
        return self.has_view_of(step)

    def has_view_of(self, step: Step) -> bool:
        """Where either is written. Arguments that overlap are refused, but captured arrays may."""
        for value in filter(_is_captured, step.operands if self._captured else ()):
            region, is_written = value.region, value in step.writes
            for other, its_region in self._captured.items():
                is_changed = other is not value and (is_written or other in self._written)
                if is_changed and region.overlaps(its_region):
                    return True
        return False


class _Group(_Footprint):
    def __init__(self, readers: Counter[Value]) -> None:
        super().__init__()
        self.members: list[Step] = []
        self.inputs: dict[Value, None] = {}
        self.arrays: set[Value] = set()  # among the inputs
        self._readers, self._own_reads = readers, Counter[Value]()
        self._nodes = self._calls = self._numbers = 0

    def add(self, step: Step, part: Part) -> None:
        for place, meta in filter(None, part.inputs):
            if isinstance(place, Value) and place not in self._written:
                self.inputs[place] = None
                self.arrays.update(() if meta.is_number else (place,))
        self.note(step)
        self.members.append(step)
        self._own_reads.update(step.reads)
        self._nodes += part.nodes
        self._calls += part.calls
        self._numbers += part.numbers

    @property
    def is_too_long(self) -> bool:
        numbers = self._numbers + len(self.inputs) - len(self.arrays)
        return self._nodes > _MOST_NODES or self._calls > _MOST_CALLS or numbers > _MOST_NUMBERS

    def outputs(self) -> tuple[Value, ...]:
        """The values that it must store."""
        own, every = self._own_reads, self._readers
        return tuple([v for v in self._written if _is_given(v) or own[v] < every[v]])


def _is_given(value: Value) -> bool:
    return value.role is not Role.COMPUTED


def _is_captured(value: Value) -> bool:
    return value.role is Role.CONSTANT and not value.meta.is_number


def _layout(part: Part) -> Hashable:
    """Equal for steps that can share a loop, and lose nothing by it."""
    metas = [meta for _, meta in filter(None, part.outputs)]
    steps = {tuple([s for n, s in zip(m.shape, m.strides, strict=True) if n > 1]) for m in metas}
    return metas[0].device, metas[0].shape, frozenset(steps)


def _can_move(step: Step, device: str) -> bool:
    """A user's kernel may do more than write its outputs."""
    is_ours = step.plan.kernel.is_ours if step.plan else step.op not in ("transfer", "read")
    return is_ours and step.device == device and not step.fallback


def _name(members: Sequence[Step]) -> str:
    ops = list(dict.fromkeys(step.op for step in members))
    shown = ", ".join(ops[:_NAMED_OPS]) + ", ..." * (len(ops) > _NAMED_OPS)
    return printable(f"fused({shown})")
