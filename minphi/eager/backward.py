"""What the spec says of one call's gradient. Our tape and PyTorch's autograd both follow it."""

from collections.abc import Callable, Collection
from typing import Any

from minphi.core.factory import KernelFactory
from minphi.core.opdef import OpDef
from minphi.eager.writes import Watch


class Backward:
    """The backward ops that give the `needed` inputs' gradients, and what they read of the call."""

    def __init__(self, op: OpDef, needed: Collection[str]) -> None:
        self.op, self._needed = op, {*needed}
        gradient_ops = list(map(KernelFactory.op, op.backward))
        self._gives = {
            one.name: [one.source_of(n, op)[0] for n in one.outputs] for one in gradient_ops
        }
        self._ops = [one for one in gradient_ops if self._needed & {*self._gives[one.name]}]
        self._origins = {one.name: KernelFactory.origin(one.name) for one in self._ops}
        self._sources = {
            one.name: {n: one.source_of(n, op) for n in one.arguments} for one in self._ops
        }
        self._taken = {source for sources in self._sources.values() for source in sources.values()}
        self._uncovered = self._needed - {n for one in self._ops for n in self._gives[one.name]}
        self.reads = {
            source
            for one in self._ops
            for name, (source, is_gradient) in self._sources[one.name].items()
            if not is_gradient and name in one.kernel_arguments and name not in one.no_need_buffer
        }

    def run(
        self,
        apply: Callable[..., Any],
        saved: Callable[[str], Any],
        zeros_like: Callable[[str], Any],
        watches: dict[str, Watch],
        given: Collection[Any],
    ) -> list[Any]:
        """From a gradient or None for each output, to one for each input.

        `saved` gives an argument or output of the call by name. Unless that is in `reads`, any
        tensor of its shape, dtype and device will do.
        """
        op = self.op
        gradients = {n: g for n, g in zip(op.outputs, given, strict=True) if g is not None}
        self._check(gradients, watches)

        def argument(gradient_op: OpDef, name: str) -> Any:
            source, is_gradient = self._sources[gradient_op.name][name]
            if not source:
                return next(a.default for a in gradient_op.attributes if a.name == name)
            if not is_gradient:
                return saved(source)
            if source in gradients or name in gradient_op.optional:
                return gradients.get(source)
            return zeros_like(source)

        found: dict[str, Any] = {}
        for one in self._ops:
            values = tuple([argument(one, name) for name in one.arguments])
            sources, count = self._gives[one.name], len(one.inputs)
            wanted = tuple([name in self._needed for name in sources]) if len(sources) > 1 else None
            results = apply(one.name, values[:count], values[count:], wanted)
            found |= zip(sources, results if wanted else [results], strict=True)
        return [found.get(name) for name in op.inputs]

    def _check(self, gradients: Collection[str], watches: dict[str, Watch]) -> None:
        if missing := self._uncovered or {n for n in gradients if (n, True) not in self._taken}:
            remedy = "add a `backward` entry that covers it, or a `.gradient` formula"
            if self.op.forward:
                remedy = "second-order gradients need a `backward` entry on this backward op"
            raise NotImplementedError(f"{self.op.name}: no gradient for {min(missing)}; {remedy}")
        for name, origin in self._origins.items():
            KernelFactory.check_still_defined(name, origin, "the forward call")
        for name, watch in watches.items():
            if watch.overwritten_by:
                raise RuntimeError(
                    f"{self.op.name}: its gradient needs {name}, which {watch.overwritten_by} has "
                    "overwritten in place; use the out-of-place op, or take the gradient first"
                )
