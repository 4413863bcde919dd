"""Finding the fastest kernel that is right for one signature."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import numpy as np

from minphi.core import modes, tuned
from minphi.core.devices import device_model, get_backend
from minphi.core.dtypes import FLOATS
from minphi.core.kernel import Kernel, live
from minphi.core.meta import TensorMeta
from minphi.core.op import Array
from minphi.core.text import printable, table
from minphi.dispatch.arguments import Options, checked_call
from minphi.dispatch.bind import BoundCall
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.instruments import range_checker
from minphi.dispatch.libraries import metas_of
from minphi.dispatch.prepare import CheckedCall, Plan, check_call, deciding_arguments, plan_call
from minphi.eager.by_name import bind_arguments, op_named
from minphi.eager.spec import TensorSpec, with_stand_ins
from minphi.eager.tensor import to_tensor
from minphi.testing.harness import Fault, HostArray, Values, Watched, run_plan
from minphi.testing.reference import compare

_ROUNDS, _BATCH_SECONDS, _MOST_CALLS = 7, 0.005, 200


@dataclass(frozen=True)
class TuningReport:
    op: str
    signature: str
    device: str  # the model's name
    winner: str
    seconds: dict[str, float]  # of one call, for each kernel that agreed
    rejected: dict[str, str]  # why each other kernel was not timed

    def __repr__(self) -> str:
        best = self.seconds[self.winner]
        rows = [
            (name, f"{took * 1e6:,.1f}", "winner" if name == self.winner else f"{took / best:.2f}x")
            for name, took in sorted(self.seconds.items(), key=lambda pair: pair[1])
        ]
        rows += [(name, "", why) for name, why in self.rejected.items()]
        title = printable(f"{self.op} {self.signature} on {self.device}")
        return f"{title}\n{table([('kernel', 'µs', 'verdict'), *rows], [1])}"


def tune(name: str, /, *args: Array, **attrs: Array) -> TuningReport:
    """Takes the arguments of `call`, and makes the fastest right kernel serve that signature.

    The kernels run on copies. A TensorSpec stands for random values.
    """
    given = checked_call(*bind_arguments(*op_named(name), args, attrs))
    op, options = given.op, given.options._replace(inplace=False)
    given = given._replace(operands=given.inputs, options=options)
    with modes.using(None):
        call = check_call(op, metas_of(with_stand_ins(given)), given.attributes)
        range_checker(plan_call(call, options))(given.operands)
        if call.selection.is_fallback:
            permit_fallback(call.selection)
        if get_backend(call.device).is_capturing():
            raise RuntimeError(f"{op.name}: cannot tune during graph capture; tune before it")
        operands = zip(op.inputs, given.operands, call.inputs, strict=True)
        values = {n: _host_value(one, meta, n in call.promoted) for n, one, meta in operands}
        plans, rejected = _agreeing(call, options, values)
        seconds = _time(plans, values)

    arguments = dict(zip(op.arguments, call.inputs + call.attributes, strict=True))
    signature = tuned.signature_text(op, arguments, deciding_arguments(op))
    device, winner = device_model(call.device).name, min(seconds, key=seconds.__getitem__)
    tuned.add([tuned.Entry(op.name, device, signature, winner)])
    op.invalidate()
    return TuningReport(op.name, signature, device, winner, seconds, rejected)


def _host_value(operand: Array, meta: TensorMeta | None, is_data: bool) -> Array:
    if meta is None or meta.is_number:
        return operand
    if not isinstance(operand, TensorSpec):
        return to_tensor(operand.detach() if hasattr(operand, "detach") else operand).numpy()
    # Integers that are not the data may be indices, for which only zero is sure to do.
    scale = 1 if meta.dtype in FLOATS else 30 * is_data
    values = np.random.default_rng(0).standard_normal(meta.shape, np.float32) * scale
    return np.asarray(values if meta.dtype.kind != "u" else abs(values)).astype(meta.dtype)


def _agreeing(
    call: CheckedCall, options: Options, values: Values
) -> tuple[dict[str, Plan], dict[str, str]]:
    """The plans of the kernels that agree with the built-in or oldest, and the others' faults."""
    selection = call.selection

    def plan_for(kernel: Kernel) -> Plan:
        return plan_call(replace(call, selection=selection.forced(kernel)), options)

    oldest_first = [kernel for kernel in selection.request.kernels if kernel in selection.eligible]
    reference = next((kernel for kernel in oldest_first if kernel.is_ours), oldest_first[0])
    try:
        wanted = run_plan(plan_for(reference), values)
    except Fault as fault:
        raise ValueError(
            f"{call.op.name}: cannot tune, since {reference.label} at {reference.source}, which "
            f"the others must agree with, {fault}; mend it, or tune with other values"
        ) from fault
    plans, rejected = {}, {kernel.label: "its `when` is false" for kernel in selection.refused}
    current = list(filter({*live(call.op.kernels)}.__contains__, selection.eligible))
    for label, kernel in {kernel.label: kernel for kernel in current[::-1]}.items():
        rejected.pop(label, None)
        try:
            plan = plan_for(kernel)
            for name, got in ({} if kernel is reference else run_plan(plan, values)).items():
                compare(
                    name, got, wanted[name], call.dtype, _typical(wanted[name]), reference.label
                )
            plans[label] = plan
        except Fault as fault:
            rejected[label] = f"rejected: it {fault}"
    if not plans:  # the reference is overridden
        faults = "; ".join(f"{label}: {why}" for label, why in rejected.items())
        raise ValueError(f"{call.op.name}: no kernel to choose ({faults}); mend or unregister them")
    return plans, rejected


def _typical(result: HostArray) -> float:
    """The size below which errors do not shrink. One huge element must not excuse the others'."""
    sizes = np.abs(result.astype(np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def _time(plans: dict[str, Plan], values: Values) -> dict[str, float]:
    """The kernels take turns. A GPU's marks are events."""
    first = next(iter(plans.values()))
    backend, pairs = get_backend(first.device), zip(first.op.inputs, first.inputs, strict=True)
    inputs = [
        Watched(m, 0, values[n]).buffer if m and not m.is_number else values[n] for n, m in pairs
    ]

    def batch(run: Callable[[], object], calls: int) -> float:
        start = backend.mark()
        for _ in range(calls):
            run()
        return backend.seconds_between(start, backend.mark()) / calls

    runs = {}
    for label, plan in plans.items():
        outputs = [meta and BUFFERS.allocator(meta)() for meta in plan.outputs]
        run = partial(BoundCall(plan).on_buffers(), [*inputs, *outputs], plan.attributes)
        calls = _BATCH_SECONDS / max(min(batch(run, 1), batch(run, 1)), 1e-9)
        runs[label] = partial(batch, run, min(max(int(calls), 1), _MOST_CALLS))
    rounds = [{label: run() for label, run in runs.items()} for _ in range(_ROUNDS)]
    return {label: median(taken[label] for taken in rounds) for label in runs}
