"""Writes the op reference, a Markdown page, from a parsed spec."""

from collections.abc import Sequence

from .spec import OpSpec

_HEADER = """<!-- Generated from ops.yaml by `python -m codegen`. Do not edit. -->
# Op reference

[Ops and tensors](ops.md) has the rules that all ops share.
"""


def emit_reference(ops: Sequence[OpSpec]) -> str:
    return _HEADER + "".join(map(_section, ops))


def _section(op: OpSpec) -> str:
    parameters = [
        f"{a.name}={a.default!r}" if a.has_default or a.name in op.optional else a.name
        for a in op.arguments
    ]
    parameters += ["*"] * bool(op.keywords) + [f"{keyword}=None" for keyword in op.keywords]
    backends: dict[tuple[str, ...], dict[str, None]] = {}
    for row in op.registrations:
        backends.setdefault(row.dtypes, {})[row.backend] = None
    facts = [f"{' and '.join(names)}: {', '.join(dtypes)}" for dtypes, names in backends.items()]
    if named := [f"`{row.name}` ({row.backend})" for row in op.registrations if row.name]:
        facts.append(f"Kernels: {', '.join(named)}")
    if op.written:
        facts.append(f"In place: `{op.name}_`, which writes into {', '.join(op.written)}")
    if op.backward:
        facts.append("Gradient: " + ", ".join(f"[{name}](#{name})" for name in op.backward))
    elif not op.forward:
        facts.append("Gradient: derived")
    heading = "###" if op.forward else "##"
    results = ", ".join(op.visible_fields)
    signature = f"`{op.name}({', '.join(parameters)}) -> {results}`"
    doc = op.doc.replace("*", r"\*")
    return f"\n{heading} {op.name}\n\n{signature}\n\n{doc}\n\n" + "".join(f"- {f}\n" for f in facts)
