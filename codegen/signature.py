"""Parsers for the C-style strings in a spec entry: `args`, `output` and `inplace`."""

import keyword
import math
import re
from dataclasses import dataclass
from itertools import pairwise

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
    "Scalar": "float",
    "IntArray": "int | Sequence[int]",
    "DataType": "DTypeLike",
}

_ARGUMENT = re.compile(r"(?P<type>\w+(?:\[\])?)\s+(?P<name>\w+)(?:\s*=\s*(?P<default>.+))?", re.S)
_LIST_ITEM = re.compile(r'(?:"[^"]*"|\{[^}]*\}|[^,])+')


@dataclass(frozen=True)
class Argument:
    type: str
    name: str
    has_default: bool = False
    default: object = None


def identifier(text: object) -> str:
    """Only text that passes here reaches generated code without quoting."""
    if not isinstance(text, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", text):
        raise ValueError(f"{text!r} is not a name; use a letter, then letters, digits or _")
    if keyword.iskeyword(text) or text == "wanted":
        raise ValueError(f"{text!r} is reserved; choose another name")
    return text


def parse_arguments(text: str) -> tuple[Argument, ...]:
    text = text.strip()
    if not (text.startswith("(") and text.endswith(")")):
        raise ValueError(f"args {text!r} needs parentheses, as in (Tensor x, int k = 1)")
    arguments = tuple(_parse_argument(item.strip()) for item in _LIST_ITEM.findall(text[1:-1]))
    if not arguments or arguments[0].type != "Tensor":
        raise ValueError(f"args {text!r} must start with a Tensor")
    for before, after in pairwise(arguments):
        if after.type == "Tensor" and before.type != "Tensor":
            raise ValueError(f"Tensor {after.name} follows an attribute; list tensors first")
        if before.has_default and not after.has_default:
            raise ValueError(f"{after.name} follows a default; list defaults last")
    return arguments


def parse_outputs(text: str) -> tuple[str, ...]:
    names = []
    for item in text.split(","):
        match = re.fullmatch(r"Tensor\s*(?:\(\s*(\w+)\s*\))?", item.strip())
        if not match:
            raise ValueError(f"output {item.strip()!r} is not of the form Tensor(name)")
        names.append(identifier(match[1] or "out"))
    return tuple(names)


def parse_inplace(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"\(\s*(\w+)\s*->\s*(\w+)\s*\)", text.strip())
    if not match:
        raise ValueError(f"inplace {text!r} is not of the form (x -> out)")
    return match[1], match[2]


def _parse_argument(text: str) -> Argument:
    match = _ARGUMENT.fullmatch(text)
    if not match:
        raise ValueError(f"argument {text!r} is not of the form `type name` or `type name = value`")
    kind, name, default = match["type"], identifier(match["name"]), match["default"]
    if kind not in ARGUMENT_TYPES:
        raise ValueError(f"{name} has unknown type {kind!r}; use {', '.join(ARGUMENT_TYPES)}")
    if default is None:
        return Argument(kind, name)
    try:
        return Argument(kind, name, True, _parse_default(kind, default))
    except (ValueError, KeyError):
        raise ValueError(f"{default!r} is no default for {kind} {name}; fix or drop it") from None


def _parse_default(kind: str, text: str) -> object:
    if kind == "Tensor":
        raise ValueError(text)
    if text == "none":
        return None
    if kind == "bool":
        return {"true": True, "false": False}[text.lower()]
    if kind in ("str", "DataType"):
        return text.strip('"').removeprefix("DataType::")
    if kind in ("int[]", "IntArray"):
        return tuple(int(item) for item in text.strip("{}").split(",") if item.strip())
    if kind in ("int", "int64_t") or (kind == "Scalar" and text.lstrip("-").isdigit()):
        return int(text)
    number = float(text.removesuffix("f"))
    if not math.isfinite(number):
        raise ValueError(text)
    return number
