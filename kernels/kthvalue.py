"""kthvalue and its gradients as kernels. A backend supplies the launch for a tensor's rows."""

from collections.abc import Callable
from operator import itemgetter

from minphi.core.conditions import TensorInfo
from minphi.core.dtypes import INT64
from minphi.core.kernel import Launch, PlannedKernel, Signature, Usage, Wiring
from minphi.core.meta import TensorMeta, number_meta
from minphi.kernels.formulas import cast
from minphi.kernels.plan.rows import Rows, plan_rows


def row_length(x: TensorInfo, axis: int) -> int:
    return x.shape[axis] if x.ndim else 1


def row_count(x: TensorInfo, axis: int) -> int:
    return x.size // (row_length(x, axis) or 1)


class KthvalueKernel(PlannedKernel):
    def __init__(
        self,
        bind_rows: Callable[[Rows, Signature], Launch],
        when: Callable[..., bool] | None = None,
        default_when: Callable[..., bool] | None = None,
    ) -> None:
        self._bind_rows, self.when, self.default_when = bind_rows, when, default_when

    def plan(self, signature: Signature) -> Launch:
        rows = plan_rows(signature.attributes["axis"], signature.inputs["x"], *signature.outputs)
        return self._bind_rows(rows, signature) if rows.total else Launch(lambda *_: None)


class KthvalueGradKernel(PlannedKernel):
    """Copies its last input to its last output, between a row's indexed element and one value.

    It scatters, or else gathers, and each is the other's derivative. All else is zero.
    """

    def __init__(
        self, bind_rows: Callable[[Rows, Signature, bool], Launch], order: int = 1
    ) -> None:
        """The launch takes the whole rows, the indices and the values, and gathers if told to."""
        self._bind_rows, self._order, self.is_derived = bind_rows, order, order > 1

    def derivative(self, wiring: Wiring) -> PlannedKernel | None:
        # A spec's entry has an order of its own.
        is_generated = wiring.gradients[:1] == ("indices",)
        return KthvalueGradKernel(self._bind_rows, self._order + 1) if is_generated else None

    def usage(self, signature: Signature) -> Usage:
        others = len(signature.outputs) - 1
        reads = frozenset(["indices", list(signature.inputs)[-1]])
        return Usage(reads, (False,) * others + (True,))

    def plan(self, signature: Signature) -> Launch:
        outputs, gathers = signature.outputs, self._order % 2 == 0
        *_, source = signature.inputs.values()
        whole, values = (source, outputs[-1]) if gathers else (outputs[-1], source)
        zero: dict[str, TensorMeta | None] = {"x": number_meta(INT64)}
        fills = [
            (at, cast.plan(Signature(signature.backend, signature.dtype, zero, {}, (meta,))).run)
            for at, meta in enumerate(
                outputs[:-1] if gathers and source else outputs, -len(outputs)
            )
            if meta and meta.size
        ]
        axis, indices = signature.attributes["axis"], signature.inputs["indices"]
        rows = whole and values and plan_rows(axis, whole, indices, values)
        copy = self._bind_rows(rows, signature, gathers).run if rows and rows.total else None
        ends = -1 - len(outputs), 1, -1
        operands = itemgetter(*(ends if gathers else ends[::-1]))

        def launch(*addresses: int) -> None:
            for at, fill in fills:
                fill(0, addresses[at])
            if copy:
                copy(*operands(addresses))

        return Launch(launch)
