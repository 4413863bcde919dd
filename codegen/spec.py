"""Turns each entry of a spec into a frozen record, checking what can be checked of it alone."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .document import BadNode, Fields, Items, Node, Text, parse_document
from .errors import SpecError, suggest
from .keywords import keywords
from .signature import Argument, identifier, parse_args, parse_forward, parse_inplace, parse_output

_ENTRY_KEYS = (
    *("op", "backward_op", "doc", "forward", "args", "output", "infer_meta", "kernel"),
    *("register", "backward", "inplace", "optional", "no_need_buffer", "result"),
)
# The generated module's annotations need these names.
_RESERVED = ("Array", "Operand", "Sequence", "DTypeLike", "int", "float", "bool", "str", "tuple")
_IMPORT_PATH = r"\w+(\.\w+)*:\w+(\.\w+)*"

T = TypeVar("T")
Names = Collection[str]
Value = Node | None  # of a key that may be absent


@dataclass(frozen=True)
class Registration:
    backend: str
    layout: str
    dtypes: tuple[str, ...]
    impl: str
    line: int
    name: str = ""


@dataclass(frozen=True)
class Forward:
    """A backward entry's restatement of its forward op, which may rename the arguments."""

    name: str
    arguments: tuple[Argument, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class OpSpec:
    name: str
    file: str
    lines: dict[str, int]  # of each key, and of the entry under ""
    doc: str
    arguments: tuple[Argument, ...]
    outputs: tuple[str, ...]
    infer_meta: str
    infer_meta_params: tuple[str, ...]
    dtype_from: tuple[str, ...]
    kernel_params: tuple[str, ...] | None
    registrations: tuple[Registration, ...]
    forward: Forward | None
    backward: tuple[str, ...]
    inplace: str | None
    optional: tuple[str, ...]
    no_need_buffer: tuple[str, ...]
    result_fields: tuple[str, ...]
    # `link` fills these in for a backward op. The names are left empty if it renames nothing.
    forward_names: tuple[tuple[str, str], ...] = ()
    forward_rule: str | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(a.name for a in self.arguments if a.type == "Tensor")

    @property
    def attributes(self) -> tuple[Argument, ...]:
        return tuple(a for a in self.arguments if a.type != "Tensor")

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.name, f"{self.name}_") if self.inplace else (self.name,)

    @property
    def keywords(self) -> list[str]:
        names = [argument.name for argument in self.arguments]
        return keywords(names, self.outputs, self.infer_meta, self.forward_rule)

    def error(self, where: str | int, message: str) -> SpecError:
        """`where` is a key or a line."""
        line = where if isinstance(where, int) else self.lines[where]
        return SpecError(f"{self.file}:{line}: {self.name}: {message}")


def parse_entries(text: str, filename: str) -> list[OpSpec]:
    entries = parse_document(text, filename)
    ops = []
    for entry in entries if isinstance(entries, Items) and entries else [entries]:
        if not isinstance(entry, Fields) or entry is entries:
            line = getattr(entry, "line", 1)
            raise SpecError(f"{filename}:{line}: not a list of ops; start each with `- op : name`")
        try:
            ops.append(_parse_entry(entry, filename))
        except BadNode as fault:
            name = entry.get("op", entry.get("backward_op", "an entry"))
            shown = name[:200] if isinstance(name, str) and name.isprintable() else "an entry"
            raise SpecError(f"{filename}:{fault.line or entry.line}: {shown}: {fault}") from None
    return ops


def _parse_entry(entry: Fields, filename: str) -> OpSpec:
    kind = "backward_op" if "backward_op" in entry else "op"
    required = [kind, "args", "output", "infer_meta", *["forward"] * (kind != "op")]
    _mapping(entry, "the entry", _ENTRY_KEYS, required)
    if ("op" if kind != "op" else "forward") in entry:
        raise BadNode(entry, "use either `op`, or `backward_op` with `forward`")
    name = _parsed(identifier, entry[kind])
    if name in _RESERVED:
        raise BadNode(entry[kind], f"{name!r} is reserved; choose another name")

    arguments = _parsed(parse_args, entry["args"])
    outputs = _parsed(parse_output, _joined(entry["output"]))
    names = [a.name for a in arguments]
    tensors, every = [a.name for a in arguments if a.type == "Tensor"], [*names, *outputs]
    for repeated in (n for n in every if every.count(n) > 1):
        where = entry["output" if repeated in outputs else "args"]
        raise BadNode(where, f"{repeated!r} names two arguments or outputs; rename one")

    infer_meta = _mapping(entry["infer_meta"], "infer_meta", ("func", "param"), required=("func",))
    kernel = _mapping(entry.get("kernel") or Fields(), "kernel", ("func", "param", "data_type"))
    optional = _names_among(entry.get("optional"), [*tensors, *outputs], "optional")
    register = entry.get("register") or Items()
    rows = register if isinstance(register, Items) else [register]
    return OpSpec(
        name=name,
        file=filename,
        lines={"": entry.line} | {key: getattr(key, "line", entry.line) for key in entry},
        doc=_parsed(str.strip, entry["doc"]) if "doc" in entry else "",
        arguments=arguments,
        outputs=outputs,
        infer_meta=_parsed(_rule_name, infer_meta["func"]),
        infer_meta_params=_names_among(infer_meta.get("param"), names, "param") or tuple(names),
        dtype_from=_dtype_from(kernel.get("data_type"), tensors, optional),
        kernel_params=_names_among(kernel.get("param"), names, "param") or None,
        registrations=tuple(one for row in rows for one in _parse_registration(row)),
        forward=Forward(*_parsed(parse_forward, entry["forward"])) if kind != "op" else None,
        backward=tuple(_parsed(identifier, item) for item in _as_list(entry.get("backward"))),
        inplace=_inplace_target(entry.get("inplace"), tensors, outputs),
        optional=tuple(name for name in optional if name in tensors),
        no_need_buffer=_names_among(entry.get("no_need_buffer"), tensors, "no_need_buffer"),
        result_fields=_result_fields(entry.get("result"), outputs),
    )


def _result_fields(value: Value, outputs: Names) -> tuple[str, ...]:
    fields = tuple(_parsed(identifier, item) for item in _as_list(value))
    if fields and not len(fields) == len({*fields}) == len(outputs):
        raise BadNode(value, f"result has {list(fields)}; give each of the outputs its own name")
    return fields


def _rule_name(text: str) -> str:
    return str(text) if re.fullmatch(_IMPORT_PATH, text) else identifier(text)


def _dtype_from(value: Value, tensors: list[str], optional: Names) -> tuple[str, ...]:
    """`a, b` promotes both. `a > b` prefers a, so it is the first that is sure to be there."""
    is_preference = isinstance(value, Text) and ">" in value
    names = _names_among(value, tensors, "data_type", ">" if is_preference else ",")
    sure = [name for name in names or tensors if name not in optional]
    if not sure:
        raise BadNode(value, "data_type needs a tensor that is not optional; name one")
    return (sure[0],) if is_preference or not names else names


def _inplace_target(value: Value, tensors: list[str], outputs: tuple[str, ...]) -> str | None:
    """Only an op with one output gets an in-place form."""
    if not value:
        return None
    pairs = _parsed(parse_inplace, _joined(value))
    for pair in pairs:
        for name, known in zip(pair, (tensors, outputs), strict=True):
            _names_among(_text(name, value), known, "inplace")
    if len(pairs) > 1:
        second = "({} -> {})".format(*pairs[1])
        raise BadNode(value, f"inplace has a second pair, {second}, which is unsupported; keep one")
    return pairs[0][0] if len(outputs) == 1 else None


def _parse_registration(node: Node) -> list[Registration]:
    required = ("backend", "dtypes", "impl")
    item = _mapping(node, "register", (*required, "layout", "name"), required)
    impl = _parsed(str.strip, node := item["impl"])
    if not re.fullmatch(_IMPORT_PATH, impl):
        raise BadNode(node, f"impl {impl!r:.80} is no import path; write package.module:name")
    layout = _parsed(identifier, item["layout"]).upper() if "layout" in item else "ALL_LAYOUT"
    backends, dtypes = (
        dict.fromkeys(_parsed(identifier, name).lower() for name in _as_list(item[key]))
        for key in ("backend", "dtypes")
    )
    if not (backends and dtypes):
        raise BadNode(item, "register lists no backend or no dtypes; name at least one of each")
    name = _parsed(identifier, item["name"]) if "name" in item else ""
    return [Registration(b.upper(), layout, tuple(dtypes), impl, item.line, name) for b in backends]


def _mapping(fields: Node, where: str, allowed: Names, required: Names = ()) -> Fields:
    if not isinstance(fields, Fields):
        raise BadNode(fields, f"{where} is not a mapping; give it the keys {', '.join(allowed)}")
    if repeated := fields.repeated:
        raise BadNode(repeated, f"duplicate key {repeated!r:.80} in {where}; keep one")
    for key in fields:
        if key not in allowed:
            hint = suggest(key, allowed)
            raise BadNode(key, f"unknown key {key!r:.80} in {where}; remove it, or {hint}")
    for key in required:
        if key not in fields:
            raise BadNode(fields, f"{where} lacks `{key}`; add it")
    return fields


def _parsed(parse: Callable[[str], T], value: Value) -> T:
    if not isinstance(value, Text):
        message = "found a list or a mapping where text belongs; write or quote the text"
        raise BadNode(value, message)
    try:
        return parse(value)
    except ValueError as error:
        raise BadNode(value, str(error)) from None


def _names_among(value: Value, known: Names, where: str, mark: str = ",") -> tuple[str, ...]:
    for item in (items := _as_list(value, mark)):
        if (name := _parsed(str, item)) not in known:
            raise BadNode(item, f"unknown name {name!r:.80} in {where}; {suggest(name, known)}")
    return tuple(map(str, items))


def _as_list(value: Value, mark: str = ",") -> Sequence[Node]:
    """phi writes a list either as YAML or as one string, with `mark` between the items."""
    if not value or isinstance(value, Items):
        return value if isinstance(value, Items) else []
    return [_text(item.strip(), value) for item in _parsed(str, value).split(mark)]


def _joined(value: Node) -> Node:
    if not isinstance(value, Items):
        return value
    return _text(", ".join(_parsed(str, item) for item in value), value)


def _text(content: str, place: Node) -> Text:
    text = Text(content)
    text.line = place.line
    return text
