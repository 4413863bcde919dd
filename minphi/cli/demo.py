"""`minphi demo`: a per-sample lerp from a text-to-image model, its gradient, and a kthvalue."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from minphi.bench.workloads import load_workloads
from minphi.cli.output import console, print_table
from minphi.core.devices import as_device, get_backend
from minphi.eager.apply import apply
from minphi.eager.tensor import to_tensor
from minphi.inspection.explain import explain

_CALLS = 20


def run(options: Namespace) -> int:
    backend = get_backend(as_device(options.device, "--device"))
    workloads = {workload.id: workload for workload in load_workloads()}
    lerp, kth = workloads["lerp-per-sample"], workloads["kth-k5"]
    console().print(f"Running on {backend.device}: {backend.describe()}\n")
    rows: list[list[str]] = []

    def seconds(function: Callable[[], Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        backend.synchronize()
        return (time.perf_counter() - start) / calls

    def show(op: str, shapes: str, operands: tuple[Any, ...], *attributes: Any) -> Any:
        def call() -> Any:
            return apply(op, operands, attributes)

        first, steady = seconds(call, 1), statistics.median(seconds(call, _CALLS) for _ in range(5))
        kernel = explain(op, *operands, *attributes).kernel
        assert kernel
        rows.append(
            [
                f"{op}\n{shapes}",
                f"({kernel.backend}, {kernel.layout}, {kernel.dtype})\n{kernel.source}",
            ]
        )
        rows[-1] += [f"{first:.2f} s", f"{steady * 1e6:.0f} µs"]
        return call()

    lerp_inputs, kth_inputs = lerp.inputs(), kth.inputs()
    x, y, out_grad, scores = (to_tensor(a, backend.device) for a in lerp_inputs + kth_inputs)
    shapes = f"{list(lerp.x)}, {list(lerp.y)}"
    out = show("lerp", shapes, (x, y, lerp.weight))
    gradients = show("lerp_grad", shapes, (x, y, lerp.weight, out, out_grad))
    selected = show("kthvalue", f"{list(kth.x)}, k={kth.k}", (scores,), kth.k, kth.axis, False)
    print_table(("op", "kernel", "first call", "later calls"), rows)

    is_right = lerp.checker(lerp_inputs)([t.numpy() for t in (out, *gradients)], True)
    is_right &= kth.checker(kth_inputs)([t.numpy() for t in selected], True)
    console().print("\nA first call compiles its kernel, or loads it from the cache.")
    console().print(
        "All results match NumPy's." if is_right else "WRONG: results differ from NumPy's."
    )
    return 0 if is_right else 1
