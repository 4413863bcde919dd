"""kthvalue and its gradient as kernels. A backend supplies the launch for a tensor's rows."""

from collections.abc import Callable

from minphi.core.conditions import TensorInfo
from minphi.core.dtypes import INT64
from minphi.core.kernel import Launch, PlannedKernel, Signature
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


class KthvalueGradKernel(KthvalueKernel):
    """Fills x_grad with zero, then runs the backend's scatter of (x_grad, indices, out_grad)."""

    def plan(self, signature: Signature) -> Launch:
        (whole,), inputs = signature.outputs, signature.inputs
        rows = plan_rows(signature.attributes["axis"], whole, inputs["indices"], inputs["out_grad"])
        if not rows.total:
            return Launch(lambda *_: None)
        zero: dict[str, TensorMeta | None] = {"x": number_meta(INT64)}
        fill = cast.plan(Signature(signature.backend, signature.dtype, zero, {}, (whole,))).run
        scatter = self._bind_rows(rows, signature).run

        def launch(x: None, indices: int, out_grad: int, x_grad: int) -> None:
            fill(0, x_grad)
            scatter(x_grad, indices, out_grad)

        return Launch(launch)
