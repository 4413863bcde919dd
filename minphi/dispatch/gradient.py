"""The recipe for one call's gradient: what to save, and which backward ops to run on it.

Our tape and PyTorch's autograd both follow it. A call's values are its inputs, then its outputs.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import itemgetter
from typing import cast

from minphi.core.attributes import Attributes
from minphi.core.derived import gradient_ops
from minphi.core.kernel import PlannedKernel
from minphi.core.meta import NUMBERS
from minphi.core.op import Array, Arrays, Op
from minphi.core.regions import Watch
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.libraries import describe, metas_of, plain_operand, watch
from minphi.dispatch.prepare import usage_of

Picker = Callable[[Sequence[Array]], Arrays]
Watches = dict[str, Watch] | None
# From the kept values, the attributes, the watches and each output's gradient, to each input's.
Pullback = Callable[[Arrays, Attributes, Watches, Arrays], Arrays]
Apply = Callable[[Op, Arrays, Attributes, Options], Array]


def picker(places: Sequence[int]) -> Picker:
    """`itemgetter` for any number of places. A run of them is one slice, which copies quicker."""
    start = places[0] if places else 0
    stop = start + len(places)
    keys = [slice(start, stop)] if [*places] == [*range(start, stop)] else places
    return cast(Picker, itemgetter(*keys))


class GradientRecipe:
    def __init__(self, call: Call, needed: Sequence[bool], like: type | None = None) -> None:
        """`needed` has a flag for each input, and `like` is the gradients' kind of array."""
        self.op = op = call.op
        self._names = op.inputs + op.outputs
        self._options = Options(like=like, dtype=call.options.dtype)
        self._wanted = {name for name, flag in zip(op.inputs, needed, strict=True) if flag}
        backward = gradient_ops(op) if self._wanted else ()
        gives = {one: [one.source_of(name)[0] for name in one.outputs] for one in backward}
        self._gives = {one: names for one, names in gives.items() if self._wanted & {*names}}
        taken = {one.source_of(name) for one in self._gives for name in one.inputs}
        read = {one.source_of(name) for one in self._gives for name in self._read_by(one, call)}
        self.reads = [at for at, name in enumerate(self._names) if (name, False) in read]
        # For these, any tensor of the same shape, dtype and device will do.
        self.described = [at for at, n in enumerate(self._names) if (n, False) in taken - read]
        given = [name for names in self._gives.values() for name in names]
        self._arrange = picker([given.index(n) + 1 if n in given else 0 for n in op.inputs])
        self._is_arranged = tuple(given) == op.inputs
        is_derived = any(one.is_derived for one in backward)
        self._uncovered = self._wanted - {*given} - {*(op.no_need_buffer if is_derived else ())}
        outputs = op.float_outputs if self._gives else ()
        self._untaken = [op.outputs.index(name) for name in outputs if (name, True) not in taken]

    def _read_by(self, one: Op, call: Call) -> Collection[str]:
        """A derived op takes every input, but needs the values of only some."""
        if not one.saves_only_reads:
            return one.inputs_read
        op, metas = self.op, metas_of(call)[: len(self.op.inputs)]
        computed = dict(zip(op.outputs, call.options.wanted or (), strict=False))
        out_grads = [NUMBERS[float] if computed.get(n, True) else None for n in op.float_outputs]
        wanted = tuple([name in self._wanted for name in self._gives[one]])
        read: set[str] = set()
        for code, kernel in {kernel.function: kernel for kernel in one.kernels}.items():
            try:
                usage = usage_of(one, (*metas, *out_grads), call.attributes, wanted, kernel)
            except NotImplementedError:  # which the backward call raises, if it is ever made
                return one.inputs_read
            cast(PlannedKernel, code).keep_values()  # since other values could read other inputs
            read |= usage.reads if usage else one.inputs_read
        return read

    def bind(self, order: Sequence[int], apply: Apply, zeros: Callable[[int], Array]) -> Pullback:
        """`order` is that in which the read and described values will be given."""
        kept = [self._names[at] for at in order]
        calls = [self._call(one, kept, apply, zeros) for one in self._gives]
        may_fail, arrange = self._uncovered or self._untaken, self._arrange
        if len(calls) == 1 and self._is_arranged and not may_fail:
            return calls[0]  # as for most ops, whose small calls would show the loop below

        def pullback(kept: Arrays, values: Attributes, watches: Watches, given: Arrays) -> Arrays:
            if watches or may_fail:
                self._check(given, watches or {})
            results: Arrays = (None,)
            for call in calls:
                results += call(kept, values, None, given)
            return arrange(results)

        return pullback

    def _call(
        self, one: Op, kept: list[str], apply: Apply, zeros: Callable[[int], Array]
    ) -> Pullback:
        """The pullback of one backward op, which gives that op's outputs."""
        op, sources = self.op, {name: one.source_of(name) for name in one.arguments}
        known = [(name, False) for name in kept] + [(name, True) for name in op.outputs]
        known += [(attribute.name, False) for attribute in op.attributes]
        places = {name: known.index(source) for name, source in sources.items() if source[0]}
        # These pick from the kept values, the outputs' gradients, the attributes and `defaults`.
        operands = picker([places[name] for name in one.inputs])
        taken = picker([places.get(a.name, i) for i, a in enumerate(one.attributes, len(known))])
        defaults = tuple([attribute.default for attribute in one.attributes])
        wanted = tuple([name in self._wanted for name in self._gives[one]])
        revision, is_several = one.revision, bool(one.result_type)
        options = self._options._replace(wanted=wanted if is_several else None)
        needs = {sources[name] for name in one.inputs if name not in one.optional}
        required = [i for i, name in enumerate(op.outputs) if (name, True) in needs]

        def call(kept: Arrays, values: Attributes, watches: Watches, given: Arrays) -> Arrays:
            if watches:
                self._check(given, watches)
            if one.revision != revision:
                raise one.redefined("the forward call")
            for i in required:
                if given[i] is None:
                    given = (*given[:i], zeros(i), *given[i + 1 :])
            known = kept + given + values + defaults
            checked = one.check_attributes(taken(known)) if defaults else ()
            result = apply(one, operands(known), checked, options)
            return result if is_several else (result,)

        return call

    def apart_from_targets(
        self, call: Call, overlap: Callable[[Array, Array], bool], copy: Callable[[Array], Array]
    ) -> Arrays:
        """The inputs, with a copy of each that must be saved and that the call would overwrite."""
        inputs = list(call.inputs)
        for at, value in enumerate(inputs):
            is_saved = at in self.reads and value is not None
            if is_saved and any(overlap(value, call.operands[t.position]) for t in call.targets):
                inputs[at] = copy(value)
        return tuple(inputs)

    def watches(self, values: list[Array], places: Iterable[int]) -> Watches:
        """Makes the values at `places` safe to keep, and watches them."""
        watches = {}
        for at in places:
            values[at] = plain_operand(values[at], self.op.name)
            if values[at] is not None and not describe(values[at]).is_number:
                watches[self._names[at]] = watch(values[at])
        return watches

    def _check(self, given: Arrays, watches: dict[str, Watch]) -> None:
        op = self.op
        untaken = {op.outputs[i] for i in self._untaken if given[i] is not None}
        if missing := self._uncovered or untaken:
            remedy = "add a `backward` entry that covers it, or write the op as a formula"
            if op.forward:
                remedy = (
                    "second-order gradients and forward mode need this backward op to be a "
                    "formula, or to have a `backward` entry"
                )
            raise NotImplementedError(f"{op.name}: no gradient for {min(missing)}; {remedy}")
        for name, one in watches.items():
            if one.overwritten_by:
                raise RuntimeError(
                    f"{op.name}: its gradient needs {name}, which {one.overwritten_by} has "
                    "overwritten in place; use the out-of-place op, or take the gradient first"
                )
