"""`minphi demo`: a per-sample lerp from a text-to-image model, its gradient, and a kthvalue."""

import statistics
from argparse import Namespace

from minphi import api
from minphi.bench.expressions import PeerArray
from minphi.bench.peers import Minphi
from minphi.bench.timing import Rotation
from minphi.bench.workloads import load_workloads
from minphi.cli.output import console, print_table
from minphi.core.devices import as_device, get_backend
from minphi.inspection.explain import explain

_CALLS = 20


def run(options: Namespace) -> int:
    backend = get_backend(as_device(options.device, "--device"))
    workloads = {workload.id: workload for workload in load_workloads()}
    lerp, kth = workloads["lerp-per-sample"], workloads["kth-k5"]
    console().print(f"Running on {backend.device}: {backend.describe()}\n")
    ours, rows = Minphi(backend.device), []

    def show(op: str, shapes: str, *arguments: object) -> PeerArray:
        wall = Rotation(ours, getattr(api, op), [arguments]).wall
        first, steady = wall(1).device, statistics.median(wall(_CALLS).device for _ in range(5))
        kernel = explain(op, *arguments).kernel
        assert kernel
        key = f"({kernel.backend}, {kernel.layout}, {kernel.dtype})\n{kernel.source}"
        rows.append([f"{op}\n{shapes}", key, f"{first:.2f} s", f"{steady * 1e6:.0f} µs"])
        return getattr(api, op)(*arguments)

    lerp_inputs, kth_inputs = lerp.inputs(), kth.inputs()
    x, y, out_grad, scores = map(ours.upload, lerp_inputs + kth_inputs)
    shapes = f"{list(lerp.x)}, {list(lerp.y)}"
    out = show("lerp", shapes, x, y, lerp.weight)
    gradients = show("lerp_grad", shapes, x, y, lerp.weight, out, out_grad)
    selected = show("kthvalue", f"{list(kth.x)}, k={kth.k}", scores, kth.k, kth.axis, False)
    print_table(("op", "kernel", "first call", "later calls"), rows)

    is_right = lerp.checker(lerp_inputs)([t.numpy() for t in (out, *gradients)], True)
    is_right &= kth.checker(kth_inputs)([t.numpy() for t in selected], True)
    verdict = "All results match NumPy's." if is_right else "WRONG: results differ from NumPy's."
    console().print(f"\nA first call compiles its kernel, or loads it from the cache.\n{verdict}")
    return 0 if is_right else 1
