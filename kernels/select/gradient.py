"""The gradients of selection, to any order. Each carries values to or from the chosen elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from minphi.core.backend import Backend
from minphi.core.dtypes import FLOAT32, HALVES, INT64
from minphi.core.kernel import Launch, PlannedKernel, Signature, Usage, Wiring
from minphi.core.meta import TensorMeta, dense_meta, number_meta
from minphi.kernels.plan.rows import plan_rows
from minphi.kernels.select.jobs import KTH, PLACE_WORDS, PLACES, Job, Route, Variant
from minphi.kernels.select.kernel import (
    SelectionKernel,
    copier,
    has_several,
    quantile_job,
    staged,
)

Find = Callable[[int], tuple[int, object]]  # from the first input read, the indices and their owner


@dataclass(eq=False)
class SelectionGradKernel(PlannedKernel):
    """Its last input goes to its last output, and all else is zero.

    It scatters, or else gathers, and each is the other's derivative. Where the op has no indices,
    it selects again from x, by the last of its `methods` that suits the rows.
    """

    bind_route: Callable[[Route, Job, Backend], Launch]
    methods: Sequence[SelectionKernel] = ()
    skips_nan: bool = False
    order: int = 1

    def __post_init__(self) -> None:
        self.is_derived, self._chooser = self.order > 1, "x" if self.methods else "indices"

    def derivative(self, wiring: Wiring) -> PlannedKernel | None:
        is_generated = wiring.gradients[:1] == (self._chooser,)  # a spec's entry has its own order
        return replace(self, order=self.order + 1) if is_generated else None

    def usage(self, signature: Signature) -> Usage:
        others = len(signature.outputs) - 1
        reads = frozenset([self._chooser, list(signature.inputs)[-1]])
        return Usage(reads, (False,) * others + (True,))

    def plan(self, signature: Signature) -> Launch:
        outputs, backend, gathers = signature.outputs, signature.backend, self.order % 2 == 0
        *_, source = signature.inputs.values()
        whole, values = (source, outputs[-1]) if gathers else (outputs[-1], source)
        carry = (
            whole
            and values
            and whole.size
            and values.size
            and self._carry(signature, whole, values)
        )
        fills = [
            (at, copier(number_meta(INT64), meta, backend))
            for at, meta in enumerate(outputs, -len(outputs))
            if meta and meta.size and not (carry and at == -1)
        ]
        chooser, last = list(signature.inputs).index(self._chooser), -1 - len(outputs)

        def launch(*addresses: int) -> None:
            for at, fill in fills:
                fill(0, addresses[at])
            if carry:
                carry(addresses[chooser], addresses[last], addresses[-1])

        return Launch(launch)

    def _carry(
        self, signature: Signature, whole: TensorMeta, values: TensorMeta
    ) -> Callable[[int, int, int], None]:
        backend, given, gathers = signature.backend, signature.attributes, self.order % 2 == 0
        leading = bool(self.methods) and has_several(given)
        # Several quantiles may add to one element, which a half type would round each time.
        wider = FLOAT32 if leading and not gathers and whole.dtype in HALVES else None
        rows, stage = staged(whole, given["axis"], backend, gathers, wider)
        indices, find = signature.inputs.get("indices"), None
        if self.methods:
            indices, find = self._places(signature, values)
        planned = plan_rows(given["axis"], rows, values, indices, leading=leading)
        job = Job(Variant(KTH, whole.dtype), planned, values.size // planned.total - 1)
        variant = Route(whole.dtype, gathers, bool(find), wider is not None)
        route = self.bind_route(variant, job, backend).run
        clear = None if gathers else copier(number_meta(INT64), rows, backend)
        unstage = copier(rows, whole, backend) if clear and rows is not whole else None

        def carry(chooser: int, source: int, target: int) -> None:
            indices, _held = find(chooser) if find else (chooser, None)
            rows, _copy = stage(source if gathers else target)
            if clear:
                clear(0, rows)
            route(rows, target if gathers else source, indices)
            if unstage:
                unstage(rows, target)

        return carry

    def _places(self, signature: Signature, values: TensorMeta) -> tuple[TensorMeta, Find]:
        x, given, backend = signature.inputs["x"], signature.attributes, signature.backend
        assert x
        axis = given["axis"]
        method = next(
            one
            for one in reversed(self.methods)
            if not one.when or one.when(x, axis)
            if not one.default_when or one.default_when(x, axis, backend.device_model())
        )
        rows, stage = method.staged(x, axis, backend)
        places = dense_meta((*values.shape, PLACE_WORDS), INT64, x.device)
        nbytes, places = (
            places.nbytes,
            places._replace(shape=values.shape, strides=places.strides[:-1]),
        )
        planned = plan_rows(axis, rows, None, places, leading=has_several(given))
        job = quantile_job(Job(Variant(PLACES, x.dtype), planned), given, self.skips_nan)
        select = method.bind(job, backend).run

        def find(x: int) -> tuple[int, object]:
            (x, _copy), memory = stage(x), backend.allocate(nbytes)
            select(x, 0, memory.pointer)
            return memory.pointer, memory

        return places, find
