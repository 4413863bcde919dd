"""Turns each entry of a spec into a frozen record, checking what can be checked of it alone."""

import re
from dataclasses import dataclass

from .document import BadNode, Fields, Items, Node, Text
from .errors import SpecError
from .keywords import keywords
from .signature import Argument, identifier, parse_args, parse_forward, parse_inplace, parse_output
from .values import Names, Value, as_list, joined, mapping, names_among, parsed, text_at

_ENTRY_KEYS = (
    *("op", "backward_op", "doc", "forward", "args", "output", "infer_meta", "kernel"),
    *("register", "backward", "inplace", "optional", "no_need_buffer", "result"),
    *("intermediate", "data_transform", "invoke", "view"),
)
# These only steer Paddle's own generators.
_UNUSED_KEYS = ("interfaces", "traits", "composite", "support_tensor", "support_dygraph_mode")
_UNUSED_RULE_KEYS = ("spmd_rule", "local_shape", "global_shape")
_KERNEL_KEYS = ("func", "param", "data_type", "backend", "layout")
_TRANSFORMS = ("skip_transform", "support_trans_dtype")
LIKE_INPUTS = "minphi.infermeta:like_inputs"  # the rule of a backward entry that names none
_IMPORT_PATH = r"\w+(\.\w+)*:\w+(\.\w+)*"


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
    inplace_pairs: tuple[tuple[str, str], ...]  # of an op with several outputs
    optional: tuple[str, ...]
    no_need_buffer: tuple[str, ...]
    result_fields: tuple[str, ...]
    intermediate: tuple[str, ...]
    backend_from: tuple[str, ...]
    cast_inputs: tuple[str, ...]
    uncast_inputs: tuple[str, ...]
    # `link` fills these in for a backward op. The names are left empty if it renames nothing.
    forward_names: tuple[tuple[str, str], ...] = ()
    forward_rule: str | None = None
    shape_inputs: tuple[str, ...] = ()

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(a.name for a in self.arguments if a.type == "Tensor")

    @property
    def attributes(self) -> tuple[Argument, ...]:
        return tuple(a for a in self.arguments if a.type != "Tensor")

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.name, f"{self.name}_") if self.written else (self.name,)

    @property
    def written(self) -> list[str]:
        """The inputs that its in-place form writes."""
        return [self.inplace] if self.inplace else [name for name, _ in self.inplace_pairs]

    @property
    def defaults(self) -> tuple[tuple[str, object], ...]:
        tensors = self.arguments[: len(self.inputs)]
        return tuple((a.name, a.default) for a in tensors if a.has_default)

    @property
    def visible_fields(self) -> list[str]:
        pairs = zip(self.outputs, self.result_fields or self.outputs, strict=True)
        return [field for output, field in pairs if output not in self.intermediate]

    @property
    def keywords(self) -> list[str]:
        names = [argument.name for argument in self.arguments]
        return keywords(names, self.outputs, self.infer_meta, self.forward_rule)

    def error(self, where: str | int, message: str) -> SpecError:
        """`where` is a key or a line."""
        line = where if isinstance(where, int) else self.lines[where]
        return SpecError(f"{self.file}:{line}: {self.name}: {message}")


def parse_entry(entry: Fields, filename: str) -> OpSpec:
    try:
        return _parse_entry(entry, filename)
    except BadNode as fault:
        name = entry.get("op", entry.get("backward_op", "an entry"))
        shown = name[:200] if isinstance(name, str) and name.isprintable() else "an entry"
        raise SpecError(f"{filename}:{fault.line or entry.line}: {shown}: {fault}") from None


def _parse_entry(entry: Fields, filename: str) -> OpSpec:
    kind = "backward_op" if "backward_op" in entry else "op"
    is_backward = kind != "op"
    _refuse_unsupported(entry, is_backward)
    needs_rule = not (is_backward and entry.keys() & {"invoke", "composite"})
    required = [kind, "args", "output", *["infer_meta"] * needs_rule, *["forward"] * is_backward]
    mapping(entry, "the entry", _ENTRY_KEYS + _UNUSED_KEYS, required)
    if ("op" if is_backward else "forward") in entry:
        raise BadNode(entry, "use either `op`, or `backward_op` with `forward`")
    name = parsed(identifier, entry[kind])

    arguments = parsed(parse_args, entry["args"])
    outputs = parsed(parse_output, joined(entry["output"]))
    names = [a.name for a in arguments]
    tensors, every = [a.name for a in arguments if a.type == "Tensor"], [*names, *outputs]
    for repeated in (n for n in every if every.count(n) > 1):
        where = entry["output" if repeated in outputs else "args"]
        raise BadNode(where, f"{repeated!r} names two arguments or outputs; rename one")

    rule, params = _rule(entry.get("infer_meta"), names)
    kernel = mapping(entry.get("kernel") or Fields(), "kernel", _KERNEL_KEYS)
    _check_kernel(kernel, tensors)
    transform = mapping(entry.get("data_transform") or Fields(), "data_transform", _TRANSFORMS)
    uncast, cast = (names_among(transform.get(key), tensors, key) for key in _TRANSFORMS)
    optional = names_among(entry.get("optional"), [*tensors, *outputs], "optional")
    pairs = _inplace_pairs(entry.get("inplace"), tensors, outputs, is_backward)
    register = entry.get("register") or Items()
    rows = register if isinstance(register, Items) else [register]
    return OpSpec(
        name=name,
        file=filename,
        lines={"": entry.line} | {key: getattr(key, "line", entry.line) for key in entry},
        doc=parsed(str.strip, entry["doc"]) if "doc" in entry else "",
        arguments=arguments,
        outputs=outputs,
        infer_meta=rule,
        infer_meta_params=params,
        dtype_from=_deciding(kernel.get("data_type"), tensors, optional, "data_type"),
        kernel_params=names_among(kernel.get("param"), names, "param") or None,
        registrations=tuple(one for row in rows for one in _parse_registration(row)),
        forward=Forward(*parsed(parse_forward, entry["forward"])) if is_backward else None,
        backward=tuple(parsed(identifier, item) for item in as_list(entry.get("backward"))),
        inplace=pairs[0][0] if pairs and len(outputs) == 1 else None,
        inplace_pairs=pairs if len(outputs) > 1 else (),
        optional=tuple(name for name in optional if name in tensors),
        no_need_buffer=names_among(entry.get("no_need_buffer"), tensors, "no_need_buffer"),
        result_fields=_result_fields(entry.get("result"), outputs),
        intermediate=_intermediate(entry.get("intermediate"), outputs, is_backward),
        backend_from=_backend_from(kernel.get("backend"), tensors, optional),
        cast_inputs=cast,
        uncast_inputs=uncast,
    )


def _refuse_unsupported(entry: Fields, is_backward: bool) -> None:
    """What would mean one thing to phi and another here."""
    if view := entry.get("view"):
        raise BadNode(view, "`view` is unsupported: no output shares memory; remove it, for a copy")
    if (invoke := entry.get("invoke")) and not is_backward:
        raise BadNode(invoke, "`invoke` is unsupported on a forward op; give `infer_meta` instead")
    # In a spec written for minphi, such a name is an ordinary one and `kernel.func` is free text.
    if not entry.keys() & _UNUSED_KEYS:
        return
    if (inplace := entry.get("inplace")) and str(entry.get("op")).endswith("_"):
        raise BadNode(
            inplace,
            "an op that only runs in place is unsupported; drop the _ from its name, "
            "and `inplace` generates that function",
        )
    if isinstance(kernel := entry.get("kernel"), Fields) and (func := kernel.get("func")):
        forms = re.findall(r"\w+\s*(\{[^{}]*\})?", parsed(str, joined(func)))
        dense = [form for form in forms if {*re.findall(r"\w+", form)} <= {"dense"}]
        if len(dense) != 1:
            raise BadNode(func, f"func lists {len(dense)} kernels for dense tensors; list one")


def _rule(value: Value, names: list[str]) -> tuple[str, tuple[str, ...]]:
    if value is None:
        return LIKE_INPUTS, ()
    rule = mapping(value, "infer_meta", ("func", "param", *_UNUSED_RULE_KEYS), required=("func",))
    params = names_among(rule.get("param"), names, "param") or tuple(names)
    return parsed(_rule_name, rule["func"]), params


def _check_kernel(kernel: Fields, tensors: list[str]) -> None:
    if (layout := kernel.get("layout")) and [layout] != tensors:
        raise BadNode(layout, "`layout` is unsupported: the largest tensor gives it; remove it")


def _backend_from(value: Value, tensors: list[str], optional: Names) -> tuple[str, ...]:
    return _deciding(value, tensors, optional, "backend") if value else ()


def _intermediate(value: Value, outputs: Names, is_backward: bool) -> tuple[str, ...]:
    names = names_among(value, outputs, "intermediate")
    if names and (is_backward or {*names} == {*outputs}):
        raise BadNode(value, f"intermediate hides {names[0]}, which callers need; remove it")
    return names


def _result_fields(value: Value, outputs: Names) -> tuple[str, ...]:
    fields = tuple(parsed(identifier, item) for item in as_list(value))
    if fields and not len(fields) == len({*fields}) == len(outputs):
        raise BadNode(value, f"result has {list(fields)}; give each of the outputs its own name")
    return fields


def _rule_name(text: str) -> str:
    return str(text) if re.fullmatch(_IMPORT_PATH, text) else identifier(text)


def _deciding(value: Value, tensors: list[str], optional: Names, key: str) -> tuple[str, ...]:
    """In `a, b` both decide. `a > b` prefers a, so it is the first that is sure to be there."""
    is_preference = isinstance(value, Text) and ">" in value
    names = names_among(value, tensors, key, ">" if is_preference else ",")
    sure = [name for name in names or tensors if name not in optional]
    if not sure:
        raise BadNode(value, f"{key} needs a tensor that is not optional; name one")
    return (sure[0],) if is_preference or not names else names


def _inplace_pairs(
    value: Value, tensors: list[str], outputs: Names, is_backward: bool
) -> tuple[tuple[str, str], ...]:
    if not value:
        return ()
    pairs = parsed(parse_inplace, joined(value))
    for pair in pairs:
        for name, known in zip(pair, (tensors, outputs), strict=True):
            names_among(text_at(name, value), known, "inplace")
    if is_backward and (len(pairs) > 1 or len(outputs) > 1):  # they only permit reusing buffers
        return ()
    for i, (name, output) in enumerate(pairs):
        if any(name == earlier or output == its for earlier, its in pairs[:i]):
            raise BadNode(
                value,
                f"inplace has a second pair, ({name} -> {output}), for one input or output; "
                "keep one",
            )
    return tuple(pairs)


def _parse_registration(node: Node) -> list[Registration]:
    required = ("backend", "dtypes", "impl")
    item = mapping(node, "register", (*required, "layout", "name"), required)
    impl = parsed(str.strip, node := item["impl"])
    if not re.fullmatch(_IMPORT_PATH, impl):
        raise BadNode(node, f"impl {impl!r:.80} is no import path; write package.module:name")
    layout = parsed(identifier, item["layout"]).upper() if "layout" in item else "ALL_LAYOUT"
    backends, dtypes = (
        dict.fromkeys(parsed(identifier, name).lower() for name in as_list(item[key]))
        for key in ("backend", "dtypes")
    )
    if not (backends and dtypes):
        raise BadNode(item, "register lists no backend or no dtypes; name at least one of each")
    name = parsed(identifier, item["name"]) if "name" in item else ""
    return [Registration(b.upper(), layout, tuple(dtypes), impl, item.line, name) for b in backends]
