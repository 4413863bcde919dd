"""Reads YAML as text, lists and mappings that know their line, within fixed limits.

It is built from the parser's events, so no tag is ever constructed and no alias is expanded.
"""

import codecs
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from .errors import SpecError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 100_000  # an alias counts as all that it stands for, here and in characters
MAX_CHARACTERS = 4 << 20

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels; flatten it"
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class BadNode(ValueError):
    """A fault at some value of the document, raised where the file and op are not known."""

    def __init__(self, where: object, message: str) -> None:
        super().__init__(message)
        self.line: int | None = where if isinstance(where, int) else getattr(where, "line", None)


class Text(str):
    line: int


class Items(list["Node"]):
    line: int


class Fields(dict[str, "Node"]):
    line: int
    repeated: Text | None = None  # a key given twice, for the reader to report with its op's name


Node: TypeAlias = Text | Items | Fields


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read ({error.strerror}); check the path") from None
    if len(data) > MAX_BYTES:
        raise SpecError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes; split it")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: not UTF-8 text; save it as UTF-8") from None


@lru_cache(maxsize=4)  # a large spec is often loaded a few names at a time
def parse_document(text: str, filename: str) -> Node | None:
    try:
        return _Reader(yaml.parse(text, _LOADER)).document()
    except BadNode as fault:
        raise SpecError(f"{filename}:{fault.line}: {fault}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line if mark else text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        if "nesting depth" in str(problem):  # the scanner reads ahead, and has a limit of its own
            raise SpecError(f"{filename}:{line + 1}: {_TOO_DEEP}") from None
        names = re.findall(r"op[ ]*:[ ]*(\w+)", "\n".join(text.split("\n")[: line + 1]))
        raise SpecError(
            f"{filename}:{line + 1}: {names[-1] + ': ' if names else ''}not valid YAML "
            f"({problem}); check the indentation, and quote text that holds ': ' or brackets"
        ) from None


class _Reader:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Node, int, int]] = {}  # with its values and characters
        self._values = self._chars = 0

    def document(self) -> Node | None:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        documents = [value for _ in starts if (value := self._value(next(self._events), 1)) != ""]
        if len(documents) > 1:
            raise BadNode(documents[1], "a second YAML document starts here; remove the `---`")
        return documents[0] if documents else None

    def _value(self, event: Any, depth: int) -> Node:
        line, values, characters = event.start_mark.line + 1, self._values, self._chars
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise BadNode(line, f"the alias *{event.anchor} has no anchor; define it above")
            value, *size = self._anchors[str(event.anchor)]
            self._count(line, *size)
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise BadNode(line, f"the tag {event.tag!r} is not allowed; remove it")
        if depth > MAX_DEPTH:
            raise BadNode(line, _TOO_DEEP)

        self._count(line, 1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            value = Text("" if not event.style and event.value in ("~", "null") else event.value)
        else:
            value = Items()
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                value.append(self._value(child, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                value = _fields(value)
        value.line = line
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values, self._chars - characters
        return value

    def _count(self, line: int, values: int, characters: int) -> None:
        self._values, self._chars = self._values + values, self._chars + characters
        if self._values > MAX_VALUES or self._chars > MAX_CHARACTERS:
            raise BadNode(
                line,
                f"with its aliases expanded, the spec passes the limit of {MAX_VALUES:,} values "
                f"or {MAX_CHARACTERS:,} characters; split it, or use fewer aliases",
            )


def _fields(items: Items) -> Fields:
    fields, merged = Fields(), Items()
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, Text):
            raise BadNode(key, "a key is a list or a mapping; use a name")
        if key == "<<":
            merged += value if isinstance(value, Items) else [value]
        elif key in fields:
            fields.repeated = key
        else:
            fields[key] = value
    for source in merged:
        if not isinstance(source, Fields):
            raise BadNode(source, "`<<` merges only mappings; point it at one")
        fields |= {key: value for key, value in source.items() if key not in fields}
    return fields
