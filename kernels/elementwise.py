"""A scalar formula as a kernel, on whichever backend the call is for."""

import pkgutil
from collections.abc import Callable
from types import FunctionType
from typing import Any

from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.kernels.funcs.loops import plan_loops

_ENGINES = {
    "CPU": "minphi.kernels.cpu.elementwise:bind_loop",
    "GPU": "minphi.kernels.cuda.elementwise:bind_loop",
}


class ElementwiseKernel(PlannedKernel):
    elementwise = True

    def __init__(
        self, formula: Callable[..., Any], align: Callable[[Signature], Signature] | None = None
    ) -> None:
        """`align` restates a call whose tensors do not line up by broadcasting alone."""
        assert isinstance(formula, FunctionType)
        self.formula, self._align = formula, align

    def plan(self, signature: Signature) -> Launch:
        bind_loop = pkgutil.resolve_name(_ENGINES[signature.backend.name])
        loops = plan_loops(self.formula, self._align(signature) if self._align else signature)
        launches: list[Launch] = [bind_loop(loop, signature.backend) for loop in loops]
        if len(launches) == 1:
            return launches[0]

        def launch_all(*buffers: Any) -> None:
            for launch in launches:
                launch(*buffers)

        return launch_all
