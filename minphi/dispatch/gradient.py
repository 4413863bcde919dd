"""The recipe for one call's gradient: what to save, and which backward ops to run on it.

Our tape and PyTorch's autograd both follow it. A call's values are its inputs, then its outputs.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from minphi.core.attributes import Attributes
from minphi.core.op import Array, Op
from minphi.core.regions import Watch
from minphi.dispatch.arguments import Call, Options
from minphi.dispatch.libraries import describe, plain_operand, watch


class _GradientCall(NamedTuple):
    op: Op
    revision: str
    # Places among the values, the outputs' gradients, the attributes, then the defaults.
    operands: list[int]
    attributes: list[int]
    required: list[int]  # gradients that it takes as zeros, not None, when they are absent
    options: Options
    gives: list[tuple[int, int]]  # each wanted output, and the input whose gradient it is


class GradientRecipe:
    def __init__(self, op: Op, needed: Sequence[bool], like: type | None = None) -> None:
        """`needed` has a flag for each input, and `like` is the gradients' kind of array."""
        self.op, self._names = op, op.inputs + op.outputs
        sources = [(name, False) for name in self._names] + [(name, True) for name in op.outputs]
        sources += [(attribute.name, False) for attribute in op.attributes]
        self._calls: list[_GradientCall] = []
        self._defaults: list[object] = []
        reads, taken, count = set[int](), set[int](), len(self._names)
        for one in op.gradient_ops:
            inputs = [op.inputs.index(one.source_of(name)[0]) for name in one.outputs]
            if not (gives := [(output, i) for output, i in enumerate(inputs) if needed[i]]):
                continue
            operands = [sources.index(one.source_of(name)) for name in one.inputs]
            attributes = []
            for attribute in one.attributes:
                if (source := one.source_of(attribute.name)) in sources:
                    attributes.append(sources.index(source))
                else:
                    attributes.append(len(sources) + len(self._defaults))
                    self._defaults.append(attribute.default)
            required = []
            for name, at in zip(one.inputs, operands, strict=True):
                if at >= count and name not in one.optional:
                    required.append(at)
                if at < count and name in one.kernel_arguments and name not in one.no_need_buffer:
                    reads.add(at)
            taken.update(operands)
            wanted = tuple([needed[i] for i in inputs]) if len(inputs) > 1 else None
            options = Options(wanted, like=like)
            self._calls.append(
                _GradientCall(one, one.revision, operands, attributes, required, options, gives)
            )
        self.reads = sorted(reads)  # the values that must be saved
        # Those for which any tensor of the same shape, dtype and device will do.
        self.described = sorted(at for at in taken - reads if at < count)
        self._untaken = [at for at in range(count, count + len(op.outputs)) if at not in taken]
        covered = {i for call in self._calls for _, i in call.gives}
        self._uncovered = [n for i, n in enumerate(op.inputs) if needed[i] and i not in covered]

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
        """Makes the values at `places` safe to keep, and watches those that will be read."""
        watches = {}
        for at in places:
            if at in self.reads and values[at] is not None:
                values[at] = plain_operand(values[at], self.op.name)
                if not describe(values[at]).is_number:
                    watches[at] = watch(values[at])
        return watches

    def run(
        self,
        apply: Callable[[Op, tuple[Array, ...], Attributes, Options], Array],
        values: Sequence[Array],
        attributes: Attributes,
        watches: dict[int, Watch],
        zeros_like: Callable[[int], Array],
        given: Sequence[Array],
    ) -> list[Array]:
        """From a gradient or None for each output, to one for each input."""
        known = [*values, *given, *attributes, *self._defaults]
        if self._uncovered or self._untaken or watches:
            self._check(known, watches)
        gradients: list[Array] = [None] * len(self.op.inputs)
        for op, revision, operands, taken, required, options, gives in self._calls:
            op.check_revision(revision, "the forward call")
            arguments = known
            for at in required:
                if known[at] is None:
                    arguments = [*arguments[:at], zeros_like(at - len(given)), *arguments[at + 1 :]]
            checked = op.check_attributes(tuple([known[at] for at in taken])) if taken else ()
            result = apply(op, tuple([arguments[at] for at in operands]), checked, options)
            for output, position in gives:
                gradients[position] = result[output] if op.result_type else result
        return gradients

    def _check(self, known: list[Array], watches: dict[int, Watch]) -> None:
        op, offset = self.op, len(self._names)
        untaken = [op.outputs[at - offset] for at in self._untaken if known[at] is not None]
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
