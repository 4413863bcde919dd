"""Reads a spec's files, and takes the entries that were asked for under their final names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from .document import BadNode, Fields, Items, parse_document
from .errors import SpecError, suggest
from .links import link
from .signature import identifier
from .spec import OpSpec, parse_entry
from .values import as_list

# The generated module's annotations need these names.
_RESERVED = ("Array", "Operand", "Sequence", "DTypeLike", "int", "float", "bool", "str", "tuple")

Entry = tuple[Fields, str]  # with its file


def read_spec(
    files: Sequence[tuple[str, str]], only: Sequence[str] | None = None, prefix: str = ""
) -> list[OpSpec]:
    """`files` holds the name and the text of each."""
    entries = [entry for name, text in files for entry in _entries(name, text, only is None)]
    if only is not None:
        entries = _taken(entries, only, files[0][0])
    return [_named(op, prefix) for op in link(parse_entry(*entry) for entry in entries)]


def _entries(filename: str, text: str, takes_all: bool) -> Iterator[Entry]:
    document = parse_document(text, filename)
    for entry in document if isinstance(document, Items) and document else [document]:
        if isinstance(entry, Fields) and entry is not document:
            yield entry, filename
        elif takes_all or entry is document:
            line = getattr(entry, "line", 1)
            raise SpecError(f"{filename}:{line}: not a list of ops; start each with `- op : name`")


def _taken(entries: list[Entry], only: Sequence[str], filename: str) -> list[Entry]:
    """The forward ops and their backward chains. Of any other entry, only the name is read."""
    forward, backward = _by_name(entries, "op"), _by_name(entries, "backward_op")
    waiting = []
    for name in only:
        if name not in forward:
            hint = "name its forward op" if name in backward else suggest(name, forward)
            raise SpecError(f"{filename}: only has {name!r:.80}, which is no forward op; {hint}")
        waiting += forward[name]
    taken = set()
    while waiting:
        if (at := waiting.pop()) not in taken:
            taken.add(at)
            with suppress(BadNode):  # which parsing the entry reports
                for item in as_list(entries[at][0].get("backward")):
                    waiting += backward.get(str(item), [])
    return [entries[at] for at in sorted(taken)]


def _by_name(entries: list[Entry], key: str) -> Mapping[str, list[int]]:
    places: dict[str, list[int]] = {}
    for at, (entry, _) in enumerate(entries):
        if isinstance(name := entry.get(key), str):
            places.setdefault(name, []).append(at)
    return places


def _named(op: OpSpec, prefix: str) -> OpSpec:
    try:
        name = identifier(prefix + op.name)
    except ValueError as error:
        raise op.error("", str(error)) from None
    if name in _RESERVED:
        raise op.error("", f"{name!r} is reserved; choose another name")
    forward = op.forward and replace(op.forward, name=prefix + op.forward.name)
    return replace(op, name=name, forward=forward, backward=tuple(prefix + n for n in op.backward))
