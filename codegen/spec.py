"""Reads a YAML spec into frozen records, checking it as a whole."""

import difflib
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import yaml

from .signature import Argument, identifier, parse_arguments, parse_inplace, parse_outputs

_ENTRY_KEYS = (
    *("op", "backward_op", "doc", "forward", "args", "output", "infer_meta", "kernel"),
    *("register", "backward", "inplace", "optional", "no_need_buffer"),
)


class SpecError(ValueError):
    """A fault in a spec. The message gives the file, the line and the op."""


@dataclass(frozen=True)
class Registration:
    backend: str
    layout: str
    dtypes: tuple[str, ...]
    impl: str


@dataclass(frozen=True)
class OpSpec:
    name: str
    line: int
    doc: str
    arguments: tuple[Argument, ...]
    outputs: tuple[str, ...]
    infer_meta: str
    infer_meta_params: tuple[str, ...]
    dtype_from: tuple[str, ...]
    registrations: tuple[Registration, ...]
    forward: str | None
    backward: tuple[str, ...]
    inplace: str | None
    optional: tuple[str, ...]
    no_need_buffer: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(a.name for a in self.arguments if a.type == "Tensor")

    @property
    def attributes(self) -> tuple[Argument, ...]:
        return tuple(a for a in self.arguments if a.type != "Tensor")


def parse_spec(text: str, filename: str) -> tuple[OpSpec, ...]:
    try:
        root, entries = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise SpecError(f"{filename}: not valid YAML: {error}") from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SpecError(f"{filename}: expected a list of entries that start with `- op : name`")

    assert root
    ops: dict[str, OpSpec] = {}
    for node, entry in zip(root.value, entries, strict=True):
        line, name = node.start_mark.line + 1, entry.get("op", entry.get("backward_op"))
        try:
            op = _parse_entry(entry, identifier(name), line)
            if op.name in ops:
                raise ValueError(f"already defined on line {ops[op.name].line}; rename one")
        except ValueError as error:
            raise SpecError(f"{filename}:{line}: {name}: {error}") from None
        ops[op.name] = op
    for op in ops.values():
        try:
            _check_gradient_links(op, ops)
        except ValueError as error:
            raise SpecError(f"{filename}:{op.line}: {op.name}: {error}") from None
    return tuple(ops.values())


def _parse_entry(entry: dict[str, Any], name: str, line: int) -> OpSpec:
    _check_keys(entry, "the entry", _ENTRY_KEYS, required=("args", "output", "infer_meta"))
    arguments = parse_arguments(str(entry["args"]))
    outputs = parse_outputs(str(entry["output"]))
    names = [a.name for a in arguments]
    tensors = [a.name for a in arguments if a.type == "Tensor"]
    for repeated in (n for n in names + list(outputs) if (names + list(outputs)).count(n) > 1):
        raise ValueError(f"{repeated!r} names two arguments or outputs; rename one")

    infer_meta, kernel = entry["infer_meta"], entry.get("kernel", {})
    _check_keys(infer_meta, "infer_meta", ("func", "param"), required=("func",))
    _check_keys(kernel, "kernel", ("func", "data_type"))

    inplace = None
    if "inplace" in entry:
        inplace, result = parse_inplace(str(entry["inplace"]))
        _names_among(inplace, tensors, "inplace")
        if outputs != (result,):
            raise ValueError(f"inplace needs {result!r} to be the only output; fix or drop it")
    forward = None
    if "backward_op" in entry:
        if "forward" not in entry:
            raise ValueError("a backward_op needs `forward`; restate its forward op's signature")
        forward = identifier(str(entry["forward"]).partition("(")[0].strip())

    return OpSpec(
        name=name,
        line=line,
        doc=str(entry.get("doc", "")).strip(),
        arguments=arguments,
        outputs=outputs,
        infer_meta=identifier(infer_meta["func"]),
        infer_meta_params=_names_among(infer_meta.get("param", names), names, "param"),
        dtype_from=_names_among(kernel.get("data_type", tensors[0]), tensors, "data_type"),
        registrations=tuple(
            one for item in entry.get("register", []) for one in _parse_registration(item)
        ),
        forward=forward,
        backward=tuple(map(identifier, _as_list(entry.get("backward", [])))),
        inplace=inplace,
        optional=_names_among(entry.get("optional", []), tensors, "optional"),
        no_need_buffer=_names_among(entry.get("no_need_buffer", []), tensors, "no_need_buffer"),
    )


def _parse_registration(item: Any) -> list[Registration]:
    required = ("backend", "dtypes", "impl")
    _check_keys(item, "register", (*required, "layout"), required)
    impl = str(item["impl"])
    if not re.fullmatch(r"[\w.]+:\w+", impl):
        raise ValueError(f"impl {impl!r} is not an import path of the form package.module:name")
    layout = identifier(item.get("layout", "ALL_LAYOUT")).upper()
    dtypes = tuple(identifier(dtype).lower() for dtype in _as_list(item["dtypes"]))
    return [
        Registration(identifier(backend).upper(), layout, dtypes, impl)
        for backend in _as_list(item["backend"])
    ]


def _check_gradient_links(op: OpSpec, ops: dict[str, OpSpec]) -> None:
    _names_among(list(op.backward), [n for n in ops if ops[n].forward == op.name], "backward")
    if op.forward is None:
        return
    forward = ops[_names_among(op.forward, ops, "forward")[0]]
    available = [a.name for a in forward.arguments] + list(forward.outputs)
    available += [f"{output}_grad" for output in forward.outputs]
    _names_among([a.name for a in op.arguments], available, "args")
    _names_among(list(op.outputs), [f"{name}_grad" for name in forward.inputs], "output")


def _check_keys(
    mapping: Any, where: str, allowed: Collection[str], required: Collection[str] = ()
) -> None:
    if not isinstance(mapping, dict):
        raise ValueError(f"{where} is {mapping!r}; give a mapping of {', '.join(allowed)}")
    _names_among(list(mapping), allowed, where)
    for key in required:
        if key not in mapping:
            raise ValueError(f"{where} lacks `{key}`; add it")


def _names_among(value: Any, known: Collection[str], where: str) -> tuple[str, ...]:
    names = tuple(str(name) for name in _as_list(value))
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"use one of {sorted(known)}"
            raise ValueError(f"unknown name {name!r} in {where}; {hint}")
    return names


def _as_list(value: Any) -> list[Any]:
    """phi writes a list either as YAML or as one comma-separated string."""
    return value if isinstance(value, list) else [item.strip() for item in str(value).split(",")]
