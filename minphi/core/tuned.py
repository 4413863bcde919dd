"""The kernels that tuning has chosen, and the file that stores them."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from minphi.core.files import write_text
from minphi.core.locks import module_lock
from minphi.core.meta import TensorMeta
from minphi.core.op import Op, invalidate_every_op

FORMAT, VARIABLE = 1, "MINPHI_TUNING"
_MOST_BYTES = 16 << 20
FilePath = str | os.PathLike[str]


class Entry(NamedTuple):
    """Its fields are those of the stored format."""

    op: str
    device: str  # the model's name
    signature: str
    kernel: str


# Op -> (device, signature) -> kernel. Replaced whole, so readers need no lock.
_table: dict[str, dict[tuple[str, str], str]] = {}
_loaded: set[str] = set()  # the files that the variable has named
_lock = module_lock()


def signature_text(op: Op, arguments: Mapping[str, object], deciding: frozenset[str]) -> str:
    """`deciding` has the float attributes that count."""
    parts = []
    for name in op.inputs:
        meta = arguments[name]
        text = str(meta)
        if isinstance(meta, TensorMeta) and not meta.is_number:
            steps = [step * (size > 1) for size, step in zip(meta.shape, meta.strides, strict=True)]
            strides = "" if name in op.no_need_buffer else f"/{steps}"
            text = f"{meta.dtype}{list(meta.shape)}{strides}".replace(" ", "")
        parts.append(f"{name}={text}")
    names = [a.name for a in op.attributes if not a.is_float or a.name in deciding]
    return " ".join(parts + [f"{name}={arguments[name]}" for name in names])


def entries_for(op: str) -> Mapping[tuple[str, str], str]:
    load_from_environment()
    return _table.get(op, {})


def add(entries: Iterable[Entry]) -> None:
    global _table
    with _lock:
        table = {op: dict(known) for op, known in _table.items()}
        for op, device, signature, kernel in entries:
            table.setdefault(op, {})[device, signature] = kernel
        _table = table


def load_from_environment() -> None:
    """On first use, so that a bad file does not stop the import."""
    if (path := os.environ.get(VARIABLE)) and path not in _loaded:
        add(_read(Path(path), VARIABLE))
        _loaded.add(path)


def load_tuning(path: FilePath) -> None:
    """Adds the choices that `save_tuning` wrote. Those for other device models have no effect."""
    entries = _read(Path(path), "load_tuning")
    load_from_environment()
    add(entries)
    invalidate_every_op()


def save_tuning(path: FilePath) -> None:
    """Writes every choice that was tuned or loaded, whole or not at all."""
    load_from_environment()
    entries = [Entry(op, *key, k) for op, known in _table.items() for key, k in known.items()]
    text = json.dumps(
        {"format": FORMAT, "entries": [e._asdict() for e in sorted(entries)]}, indent=1
    )
    if len(text) >= _MOST_BYTES:
        raise ValueError(f"save_tuning: {len(entries)} choices are too many to load; tune fewer")
    write_text(Path(path), text + "\n")


def _read(path: Path, where: str) -> list[Entry]:
    where, remedy = f"{where}: {str(path)!r}", "name a file that save_tuning wrote"
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise type(error)(f"{where} cannot be read ({error.strerror}); {remedy}") from None
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{where} is larger than {_MOST_BYTES >> 20} MB; {remedy}")
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({error}); {remedy}") from None
    version = stored.get("format") if isinstance(stored, dict) else None
    if type(version) is int and version > FORMAT:
        raise ValueError(f"{where} is in format {version}; upgrade minphi")
    if type(version) is not int or version < 1 or not isinstance(stored.get("entries"), list):
        raise ValueError(f"{where} is not a tuning file; {remedy}")
    for n, entry in enumerate(stored["entries"], 1):
        for field in Entry._fields:
            if not isinstance(entry, dict) or not isinstance(entry.get(field), str):
                raise ValueError(f"{where}: entry {n} has no text for {field!r}; {remedy}")
    return [Entry(*map(entry.get, Entry._fields)) for entry in stored["entries"]]
