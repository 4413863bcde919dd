"""The recipe for one call's gradient: what to save, and which backward ops to run on it.

Our tape and PyTorch's autograd both follow it. A call's values are its inputs, then its outputs.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Op
from minphi.core.regions import Watch
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.libraries import describe, plain_operand, watch

Arrays: TypeAlias = tuple[Array, ...]
Picker: TypeAlias = Callable[[Arrays], Arrays]


def picker(places: Sequence[int]) -> Picker:
    """`itemgetter`, but one that gives a tuple for any number of places."""
    start = places[0] if places else 0
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(start, start + len(places)))


class _GradientCall(NamedTuple):
    op: Op
    revision: str
    # These pick from the kept values, the outputs' gradients, the attributes and the defaults.
    operands: Picker
    attributes: Picker
    options: Options
    required: list[int]  # of several outputs, those whose absent gradient it takes as zeros


class GradientRecipe:
    def __init__(
        self,
        op: Op,
        needed: Sequence[bool],
        like: type | None = None,
        rank: Callable[[int, bool], int] | None = None,
    ) -> None:
        """`needed` has a flag for each input, and `like` is the gradients' kind of array.

        `rank` orders `kept`, for a caller that stores those values in groups.
        """
        self.op, self._names = op, op.inputs + op.outputs
        wanted = {name for name, is_needed in zip(op.inputs, needed, strict=True) if is_needed}
        gives = {one: [one.source_of(name)[0] for name in one.outputs] for one in op.gradient_ops}
        gives = {one: names for one, names in gives.items() if wanted & {*names}}
        taken: dict[tuple[str, bool], bool] = {}  # each source, and whether its data is read
        for one in gives:
            for name in one.inputs:
                is_read = name in one.kernel_arguments and name not in one.no_need_buffer
                taken[one.source_of(name)] = taken.get(one.source_of(name), False) or is_read
        # Those that must be saved. For the other kept values, any tensor of their meta will do.
        self.reads = [at for at, name in enumerate(self._names) if taken.get((name, False))]
        kept = [at for at, name in enumerate(self._names) if (name, False) in taken]
        self.kept = sorted(kept, key=lambda at: rank(at, at in self.reads)) if rank else kept

        known = [(self._names[at], False) for at in self.kept]
        known += [(name, True) for name in op.outputs] + [(a.name, False) for a in op.attributes]
        self._defaults: Attributes = ()
        self._calls = []
        for one, names in gives.items():
            attributes = []
            for attribute in one.attributes:
                source = one.source_of(attribute.name)
                attributes.append(
                    known.index(source) if source[0] else len(known) + len(self._defaults)
                )
                self._defaults += (attribute.default,) * (not source[0])
            operands = picker([known.index(one.source_of(name)) for name in one.inputs])
            needs = {one.source_of(name) for name in one.inputs if name not in one.optional}
            required = [
                i for i, name in enumerate(op.outputs) if op.result_type and (name, True) in needs
            ]
            options = Options(
                tuple([n in wanted for n in names]) if one.result_type else None, like=like
            )
            self._calls.append(
                _GradientCall(one, one.revision, operands, picker(attributes), options, required)
            )
        given = [name for names in gives.values() for name in names]
        self._arrange = picker([given.index(n) + 1 if n in given else 0 for n in op.inputs])
        self._uncovered = sorted(wanted - {*given})
        self._untaken = [i for i, name in enumerate(op.outputs) if (name, True) not in taken]

    def apart_from_targets(
        self,
        call: Call,
        shares_memory: Callable[[Array, Array], bool],
        copy: Callable[[Array], Array],
    ) -> list[Array]:
        """The inputs, with a copy of each that must be saved and that the call would overwrite."""
        inputs, targets = list(call.inputs), [call.operands[t.position] for t in call.targets]
        for at in self.reads:
            value = inputs[at] if at < len(inputs) else None
            if value is not None and any(shares_memory(value, target) for target in targets):
                inputs[at] = copy(value)
        return inputs

    def watches(self, values: list[Array], places: Iterable[int]) -> dict[int, Watch]:
        """Makes the values at `places` safe to keep, and watches them."""
        watches = {}
        for at in places:
            values[at] = plain_operand(values[at], self.op.name)
            if values[at] is not None and not describe(values[at]).is_number:
                watches[at] = watch(values[at])
        return watches

    def run(
        self,
        apply: Callable[[Op, Arrays, Attributes, Options], Array],
        kept: Arrays,
        attributes: Attributes,
        watches: dict[int, Watch] | None,
        zeros_like: Callable[[int], Array],
        given: Arrays,
    ) -> Arrays:
        """From a gradient or None for each output, to one for each input."""
        if watches or self._uncovered or self._untaken:
            self._check(given, watches or {})
        results: Arrays = (None,)
        for op, revision, operands, taken, options, required in self._calls:
            if op.revision != revision:
                raise op.redefined("the forward call")
            gradients = self._filled(given, required, zeros_like) if required else given
            known = kept + gradients + attributes + self._defaults
            checked = op.check_attributes(taken(known)) if op.attributes else ()
            result = apply(op, operands(known), checked, options)
            results += result if op.result_type else (result,)
        return self._arrange(results)

    def _filled(
        self, given: Arrays, required: list[int], zeros_like: Callable[[int], Array]
    ) -> Arrays:
        first = len(self.op.inputs)
        return tuple(
            [
                zeros_like(first + i) if g is None and i in required else g
                for i, g in enumerate(given)
            ]
        )

    def _check(self, given: Arrays, watches: dict[int, Watch]) -> None:
        op = self.op
        untaken = [op.outputs[i] for i in self._untaken if given[i] is not None]
        if missing := self._uncovered or untaken:
            remedy = "add a `backward` entry that covers it, or a `.gradient` formula"
            if op.forward:
                remedy = "second-order gradients need a `backward` entry on this backward op"
            raise NotImplementedError(f"{op.name}: no gradient for {min(missing)}; {remedy}")
        for at, one in watches.items():
            if one.overwritten_by:
                raise RuntimeError(
                    f"{op.name}: its gradient needs {self._names[at]}, which {one.overwritten_by} "
                    "has overwritten in place; use the out-of-place op, or take the gradient first"
                )
