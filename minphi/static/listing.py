"""A program as text."""

from collections.abc import Sequence

from minphi.core.text import printable, table
from minphi.static.arguments import Parameter, described
from minphi.static.memory import Slab
from minphi.static.passes import segments
from minphi.static.steps import Role, Step, Value


def listing(
    title: str,
    parameters: Sequence[Parameter],
    steps: Sequence[Step],
    results: Sequence[Value],
    slabs: dict[Value, Slab],
    peak_bytes: dict[str, int],
) -> str:
    names = {parameter.value: parameter.name for parameter in parameters if parameter.value}
    numbers = {slab: number for number, slab in enumerate(dict.fromkeys(slabs.values()))}
    first = len(names)

    def name(value: Value | None) -> str:
        if value is None:
            return "-"
        if value.role is Role.CONSTANT and value.meta.is_number:
            return repr(value.data)
        prefix = "captured" if value.role is Role.CONSTANT else "%"
        return names.setdefault(value, f"{prefix}{len(names) - first}")

    def output(value: Value) -> str:
        if value in slabs:
            return f"{name(value)} {value.meta} in buffer {numbers[slabs[value]]}"
        place = (
            " in place" if value.role is not Role.COMPUTED else " as a result" * (value in results)
        )
        return f"{name(value)} {value.meta}{place}"

    rows, runs = [("step", "op", "kernel", "inputs", "outputs", "note")], segments(steps)
    graphs, count = sum(device is not None for device, _ in runs), 0
    for device, run in runs:
        count += device is not None
        for step in run:
            note = f"CUDA graph {count}" if device else ""
            if graphs and not device:
                note = f"outside the graph: {step.outside_graph}"
            if step.plan and step.fallback:
                note = f"fallback from {step.plan.device}" + ", splits the graph" * bool(graphs)
            inputs, outputs = ", ".join(map(name, step.inputs)), ", ".join(map(output, step.writes))
            rows.append((str(len(rows) - 1), step.op, _kernel(step), inputs, outputs, note))

    signature = ", ".join(
        f"{p.name}: {described(p.value.meta)}" if p.value else f"{p.name}={p.example!r:.60}"
        for p in parameters
    )
    lines = [printable(f"{title}({signature}) -> {', '.join(map(name, results)) or 'nothing'}")]
    lines += [table(rows, numbers=[0])]
    lines += [f"buffer {n}: {slab.nbytes:,} bytes on {slab.device}" for slab, n in numbers.items()]
    peaks = ", ".join(f"{nbytes:,} bytes on {device}" for device, nbytes in peak_bytes.items())
    return "\n".join([*lines, f"peak memory: {peaks or '0 bytes'}"])


def _kernel(step: Step) -> str:
    if step.plan:
        return str(step.plan.kernel.key)
    source, target = step.reads[0].meta, step.writes[0].meta
    if step.op == "transfer":
        return f"{source.device} -> {target.device}"
    changes_layout = step.op == "copy" and source.layout != target.layout
    return f"{source.layout} -> {target.layout}" if changes_layout else f"on {step.device}"
