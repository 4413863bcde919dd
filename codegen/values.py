"""Reads the values of an entry's keys, and raises BadNode at one that does not fit."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from .document import BadNode, Fields, Items, Node, Text
from .errors import suggest

T = TypeVar("T")
Names = Collection[str]
Value = Node | None  # of a key that may be absent


def mapping(fields: Node, where: str, allowed: Names, required: Names = ()) -> Fields:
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


def parsed(parse: Callable[[str], T], value: Value) -> T:
    if not isinstance(value, Text):
        message = "found a list or a mapping where text belongs; write or quote the text"
        raise BadNode(value, message)
    try:
        return parse(value)
    except ValueError as error:
        raise BadNode(value, str(error)) from None


def names_among(value: Value, known: Names, where: str, mark: str = ",") -> tuple[str, ...]:
    for item in (items := as_list(value, mark)):
        if (name := parsed(str, item)) not in known:
            raise BadNode(item, f"unknown name {name!r:.80} in {where}; {suggest(name, known)}")
    return tuple(map(str, items))


def as_list(value: Value, mark: str = ",") -> Sequence[Node]:
    """phi writes a list either as YAML or as one string, with `mark` between the items."""
    if not value or isinstance(value, Items):
        return value if isinstance(value, Items) else []
    return [text_at(item.strip(), value) for item in parsed(str, value).split(mark)]


def joined(value: Node) -> Node:
    if not isinstance(value, Items):
        return value
    return text_at(", ".join(parsed(str, item) for item in value), value)


def text_at(content: str, place: Node) -> Text:
    text = Text(content)
    text.line = place.line
    return text
