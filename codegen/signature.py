"""Parsers for the C-style strings in a spec entry: `args`, `output`, `forward` and `inplace`."""

import keyword
import math
import re
from dataclasses import dataclass
from itertools import pairwise

from .errors import suggest

# Spec type -> annotation in the generated function.
ARGUMENT_TYPES = {
    "Tensor": "Operand",
    "int": "int",
    "int64_t": "int",
    "float": "float",
    "double": "float",
    "bool": "bool",
    "str": "str",
    "int[]": "Sequence[int]",
    "float[]": "Sequence[float]",
    "Scalar": "float",
    "IntArray": "int | Sequence[int]",
    "FloatArray": "float | Sequence[float]",
    "DataType": "DTypeLike",
}
_INSTEAD = {
    "Tensor[]": "pass each tensor as its own argument",
    "Place": "remove it, since an op runs where its tensors are",
    "Scalar[]": "use float[] or int[]",
    "str[]": "use one str",
}
MAX_LENGTH = 4096  # characters of one signature

# phi may qualify a type, as in Scalar(int).
_ARGUMENT = re.compile(
    r"(?P<type>[\w:]+(?:\[\])?)(?:\(\w+\))?\s+(?P<name>\w+)(?:\s*=\s*(?P<default>.+))?", re.S
)
_LIST_ITEM = re.compile(r"""(?:"[^"]*"|'[^']*'|\{[^}]*\}|\[[^]]*\]|[^,])+""")


@dataclass(frozen=True)
class Argument:
    type: str
    name: str
    has_default: bool = False
    default: object = None


def identifier(text: str) -> str:
    """Only text that passes here reaches generated code without quoting."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,199}", text):
        raise ValueError(f"{text!r:.80} is not a name; use a letter, then letters, digits or _")
    if keyword.iskeyword(text) or text == "wanted":
        raise ValueError(f"{text!r} is reserved; choose another name")
    return str(text)


def parse_args(text: str) -> tuple[Argument, ...]:
    arguments = _argument_list(text)
    if not arguments or arguments[0].type != "Tensor":
        raise ValueError(f"args {text!r} must start with a Tensor; put one first")
    for before, after in pairwise(arguments):
        if after.type == "Tensor" and before.type != "Tensor":
            raise ValueError(f"Tensor {after.name} follows an attribute; list tensors first")
        if before.has_default and not after.has_default:
            raise ValueError(f"{after.name} follows a default; list defaults last")
    return arguments


def parse_output(text: str) -> tuple[str, ...]:
    names = []
    for item in _bounded(text).split(","):
        match = re.fullmatch(r"Tensor\s*(?:\(\s*(\w+)\s*\))?", item.strip())
        if not match:
            raise ValueError(f"output {item.strip()!r} is not supported; write Tensor(name)")
        names.append(identifier(match[1] or "out"))
    return tuple(names)


def parse_forward(text: str) -> tuple[str, tuple[Argument, ...], tuple[str, ...]]:
    """The name, arguments and outputs. A bare name restates nothing."""
    call, arrow, outputs = _bounded(text).rpartition("->")
    if not arrow and "(" not in text:
        return identifier(text.strip()), (), ()
    name, bracket, arguments = call.partition("(")
    if not bracket:
        raise ValueError(f"forward {text!r} is no signature; write name (Tensor x) -> Tensor(out)")
    return identifier(name.strip()), _argument_list(bracket + arguments), parse_output(outputs)


def parse_inplace(text: str) -> list[tuple[str, str]]:
    pairs = re.split(r"\)\s*,\s*\(|,", _bounded(text).removeprefix("(").removesuffix(")"))
    matches = [re.fullmatch(r"(\w+)\s*->\s*(\w+)", pair.strip()) for pair in pairs]
    if not all(matches):
        raise ValueError(f"inplace {text!r} is not understood; write (x -> out)")
    return [(match[1], match[2]) for match in matches if match]


def _bounded(text: str) -> str:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"{text[:40]!r}... passes the limit of {MAX_LENGTH} characters; cut it")
    return text.strip()


def _argument_list(text: str) -> tuple[Argument, ...]:
    text = _bounded(text)
    if not (text.startswith("(") and text.endswith(")")):
        raise ValueError(f"args {text!r} needs parentheses; write (Tensor x, int k = 1)")
    return tuple(_parse_argument(item.strip()) for item in _LIST_ITEM.findall(text[1:-1].strip()))


def _parse_argument(text: str) -> Argument:
    match = _ARGUMENT.fullmatch(text)
    if not match:
        raise ValueError(f"argument {text!r} is not understood; write `type name = default`")
    kind, name, default = match["type"], identifier(match["name"]), match["default"]
    kind = {"int64_t[]": "int[]", "double[]": "float[]"}.get(kind, kind)
    if kind not in ARGUMENT_TYPES:
        hint = _INSTEAD.get(kind) or suggest(kind, ARGUMENT_TYPES)
        raise ValueError(f"{name} has unknown type {kind!r}; {hint}")
    if default is None:
        return Argument(kind, name)
    try:
        return Argument(kind, name, True, _parse_default(kind, default))
    except (ValueError, KeyError):
        raise ValueError(f"{default!r} is no default for {kind} {name}; fix or drop it") from None


def _parse_default(kind: str, text: str) -> object:
    if kind == "Tensor":  # only a number, since `optional` says that it may be None
        return _finite(text)
    if text in ("none", "None", "DataType::UNDEFINED"):
        return None
    if kind == "bool":
        return {"true": True, "false": False}[text.lower()]
    if kind in ("str", "DataType"):
        unquoted = text[1:-1] if re.fullmatch(r"(['\"]).*\1", text, re.S) else text
        return unquoted if kind == "str" else unquoted.removeprefix("DataType::").lower()
    if kind == "FloatArray" and text.startswith(("{", "[")):
        kind = "float[]"
    if kind in ("int[]", "IntArray", "float[]"):
        items = filter(None, map(str.strip, text.strip("{}[]").split(",")))
        return tuple(_finite(item) if kind == "float[]" else int(item) for item in items)
    if kind in ("int", "int64_t") or (kind == "Scalar" and text.lstrip("-").isdigit()):
        return int(text)
    return _finite(text)


def _finite(text: str) -> float:
    number = float(text.rstrip("fF"))
    if not math.isfinite(number):
        raise ValueError(text)
    return number
