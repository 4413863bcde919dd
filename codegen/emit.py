"""Writes Python for a parsed spec: the typed functions, and the table that fills the factory.

Spec text enters the output only as a checked identifier or as an escaped literal.
"""

import json
import textwrap
from collections.abc import Sequence

from .signature import ARGUMENT_TYPES, Argument
from .spec import OpSpec

_NOTICE = "# Generated from ops.yaml by `python -m codegen`. Do not edit.\n"

_API_HEADER = '''"""The ops, as typed functions."""

from collections.abc import Sequence

from numpy.typing import DTypeLike

from minphi.eager.apply import apply as _apply
from minphi.eager.tensor import Array, Operand
'''

_TABLE_HEADER = '''"""Op definitions, and each built-in kernel's key and import path."""

from minphi.core.opdef import Attribute, OpDef
'''


def emit_api(ops: Sequence[OpSpec]) -> str:
    names = sorted([op.name for op in ops] + [f"{op.name}_" for op in ops if op.inplace])
    exported = "".join(f"    {name!r},\n" for name in names)
    functions = [_function(op) for op in ops] + [_inplace_function(op) for op in ops if op.inplace]
    return f"{_NOTICE}{_API_HEADER}\n__all__ = [\n{exported}]\n\n\n" + "\n\n".join(functions)


def emit_table(ops: Sequence[OpSpec]) -> str:
    definitions = "".join(map(_definition, ops))
    kernels = "".join(
        f"    {(op.name, row.backend, row.layout, row.dtypes, row.impl)!r},\n"
        for op in ops
        for row in op.registrations
    )
    return f"{_NOTICE}{_TABLE_HEADER}\nOPS = (\n{definitions})\n\nKERNELS = (\n{kernels})\n"


def _definition(op: OpSpec) -> str:
    fields = {
        "name": op.name,
        "inputs": op.inputs,
        "outputs": op.outputs,
        "infer_meta": op.infer_meta,
        "infer_meta_params": op.infer_meta_params,
        "dtype_from": op.dtype_from,
        "forward": op.forward,
        "backward": op.backward,
        "inplace": op.inplace,
        "optional": op.optional,
        "no_need_buffer": op.no_need_buffer,
    }
    lines = [f"{field}={value!r}," for field, value in fields.items() if value]
    if op.attributes:
        items = [
            f"    Attribute({a.name!r}, {a.type!r}"
            + (f", {a.default!r})," if a.has_default else "),")
            for a in op.attributes
        ]
        lines += ["attributes=(", *items, "),"]
    return "    OpDef(\n" + "".join(f"        {line}\n" for line in lines) + "    ),\n"


def _function(op: OpSpec) -> str:
    parameters = [_parameter(op, argument) for argument in op.arguments]
    count, doc, extra = len(op.outputs), op.doc or f"The {op.name} op.", ""
    returns = "Array" if count == 1 else f"tuple[{', '.join(['Array'] * count)}]"
    if count > 1:
        doc += f"\n\nReturns ({', '.join(op.outputs)})."
    if count > 1 and op.forward:
        parameters += ["*", "wanted: Sequence[bool] | None = None"]
        doc += " `wanted` holds one bool an output; an unwanted output is not computed and is None."
        extra = ", wanted"
    return _render(op, op.name, parameters, returns, doc, extra)


def _inplace_function(op: OpSpec) -> str:
    parameters = [_parameter(op, argument) for argument in op.arguments]
    doc = f"Like `{op.name}`, but writes the result into {op.inplace} and returns {op.inplace}."
    return _render(op, f"{op.name}_", parameters, "Array", doc, ", inplace=True")


def _render(
    op: OpSpec, name: str, parameters: list[str], returns: str, doc: str, extra: str
) -> str:
    inputs, attributes = _tuple(op.inputs), _tuple([a.name for a in op.attributes])
    call = f"_apply({op.name!r}, {inputs}, {attributes}{extra})"
    body = (
        f"return {call}"
        if returns == "Array"
        else f"results: {returns} = {call}\n    return results"
    )
    return f"def {name}({', '.join(parameters)}) -> {returns}:\n{_docstring(doc)}\n    {body}\n"


def _parameter(op: OpSpec, argument: Argument) -> str:
    annotation = ARGUMENT_TYPES[argument.type]
    if argument.name in op.optional or (argument.has_default and argument.default is None):
        annotation += " | None"
    default = f" = {argument.default!r}" if argument.has_default else ""
    return f"{argument.name}: {annotation}{default}"


def _tuple(names: Sequence[str]) -> str:
    return f"({names[0]},)" if len(names) == 1 else f"({', '.join(names)})"


def _docstring(text: str) -> str:
    lines = [row for line in text.splitlines() for row in textwrap.wrap(line, 92) or [""]]
    # JSON's string escapes are a subset of Python's.
    escaped = "\n".join(json.dumps(line, ensure_ascii=False)[1:-1] for line in lines)
    closing = '"""' if len(lines) == 1 else '\n"""'
    return textwrap.indent(f'"""{escaped}{closing}', "    ")
