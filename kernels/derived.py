"""The derivative of a formula as a kernel, which is a formula in turn."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from minphi.core.dtypes import DType
from minphi.core.kernel import PlannedKernel, Signature, Wiring
from minphi.kernels.expr.deriving import gradients
from minphi.kernels.expr.graph import values_only
from minphi.kernels.expr.nodes import (
    Node,
    cast,
    constant,
    parameter,
    substitute,
    walk,
)
from minphi.kernels.expr.operations import Untraceable
from minphi.kernels.expr.tracing import Argument
from minphi.kernels.formula_kernel import Arguments, Form, FormulaKernel, Results


class DerivedKernel(FormulaKernel):
    is_gradient = is_derived = True

    def __init__(self, forward: FormulaKernel, wiring: Wiring) -> None:
        taken = [*map(wiring.arguments.get, forward.names), *wiring.outputs, *wiring.out_grads]
        super().__init__(wiring.name, list(filter(None, taken)))
        self._forward, self._wiring, self.align = forward, wiring, forward.align
        self.keeps_kinds, self.is_users = forward.keeps_kinds, forward.is_users
        self.along_rows = forward.along_rows
        self.conditions = frozenset(filter(None, map(wiring.arguments.get, forward.conditions)))

    @property
    def is_fixed(self) -> bool:
        return self._forward.is_fixed

    def derivative(self, wiring: Wiring) -> PlannedKernel | None:
        return DerivedKernel(self, wiring)

    def keep_values(self) -> None:
        self._forward.keep_values()

    def fingerprint(self) -> str:
        return f"{self._forward.fingerprint()}'"

    def planning(self, signature: Signature) -> AbstractContextManager[None]:
        self.usage(signature)  # a call that fails fixes nothing
        self.keep_values()
        return super().planning(signature)

    def results(self, arguments: Arguments, dtype: DType, wanted: Sequence[bool]) -> Results:
        wiring, given, lacking = self._wiring, dict[str, Argument](), dict[Argument, str]()
        for name in self._forward.names:
            own = wiring.arguments.get(name)
            if own is None and name in wiring.optional:
                raise Untraceable(f"{self.name} does not take {name}, which may be None")
            given[name] = arguments[own] if own else parameter(f"{name} of {self.name}", dtype)
            if own is None or own in wiring.unread:
                lacking[given[name]] = name
        seeds = [arguments[name] if name else None for name in wiring.out_grads]
        values = self._forward.results(given, dtype, [seed is not None for seed in seeds])
        pairs = [(v, s) for v, s in zip(values, seeds, strict=True) if v and isinstance(s, Node)]
        varying = {
            name: node
            for name, is_wanted in zip(wiring.gradients, wanted, strict=True)
            if is_wanted and isinstance(node := given.get(name), Node) and node.is_float
        }
        ends, weights = [cast(value, dtype) for value, _ in pairs], [seed for _, seed in pairs]
        found = gradients(ends, weights, [*varying.values()], dtype)
        # A backward entry may take the forward op's results in place of some of its arguments.
        # Where it has a choice it recomputes them, since a half type has rounded them.
        if lacking.keys() & walk(values_only(found)):
            saved = [arguments[n] if n and n not in wiring.unread else None for n in wiring.outputs]
            both = zip(values, saved, strict=True)
            found = substitute(found, {v: s for v, s in both if v and isinstance(s, Node)})
        for name in filter(None, map(lacking.get, walk(values_only(found)))):
            raise Untraceable(f"it needs the values of {name}, which {self.name} lacks")
        by_name = dict(zip(varying, found, strict=True))
        return [by_name.get(name, constant(0, dtype)) for name in wiring.gradients]

    def untraced(self, reason: str, signature: Signature, arguments: Arguments) -> Form:
        pairs = zip(self._wiring.gradients, signature.outputs, strict=True)
        raise NotImplementedError(
            f"{self._wiring.forward}: no gradient for {', '.join(n for n, meta in pairs if meta)} "
            f"can be derived, since {reason}; write one, as a `.gradient` formula or as the kernel "
            "of a `backward` entry"
        )
