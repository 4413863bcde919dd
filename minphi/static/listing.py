"""A program as text."""

from collections.abc import Sequence

from minphi.core.text import printable, table
from minphi.static.arguments import Parameter
from minphi.static.passes import segments
from minphi.static.schedule import Schedule
from minphi.static.steps import Role, Step, Value


def listing(parameters: Sequence[Parameter], schedule: Schedule, results: Sequence[Value]) -> str:
    """The signature, a row for each step, and the buffers."""
    kernels, slabs = schedule
    names = {parameter.value: parameter.name for parameter in parameters if parameter.value}
    numbers = {slab: number for number, slab in enumerate(dict.fromkeys(slabs.values()))}
    first, kept = len(names), set(results)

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
        if value.role is not Role.COMPUTED:
            return f"{name(value)} {value.meta} in place"
        return f"{name(value)} {value.meta}" + " as a result" * (value in kept)

    notes, runs = [], segments(kernels)
    graphs, count = sum(device is not None for device, _ in runs), 0
    for device, run in runs:
        count += device is not None
        for step in run:
            note = f"CUDA graph {count}" if device else ""
            if graphs and not device:
                note = f"outside the graph: {step.outside_graph}"
            if step.plan and step.fallback:
                note = f"fallback from {step.plan.device}" + ", splits the graph" * bool(graphs)
            notes.append(note)

    rows = [("step", "group", "op", "kernel", "inputs", "outputs", "note")]
    for number, step in enumerate(schedule.records()):
        inputs, stored = ", ".join(map(name, step.inputs)), kernels[step.group].writes
        outputs = ", ".join(output(v) if v in stored else f"{name(v)} fused" for v in step.writes)
        place = str(number), str(step.group)
        rows.append((*place, step.op, _kernel(step), inputs, outputs, notes[step.group]))

    given, returned = ", ".join(map(str, parameters)), ", ".join(map(name, results))
    lines = [printable(f"({given}) -> {returned or 'nothing'}"), table(rows, numbers=[0, 1])]
    lines += [f"buffer {n}: {slab.nbytes:,} bytes on {slab.device}" for slab, n in numbers.items()]
    return "\n".join(lines)


def _kernel(step: Step) -> str:
    if step.plan:
        return str(step.plan.kernel.key)
    source, target = step.reads[0].meta, step.writes[0].meta
    if step.op == "transfer":
        return f"{source.device} -> {target.device}"
    changes_layout = step.op == "copy" and source.layout != target.layout
    return f"{source.layout} -> {target.layout}" if changes_layout else f"on {step.device}"
