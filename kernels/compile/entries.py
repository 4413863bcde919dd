"""One file of the compile cache.

Its first bytes hash the rest, so a damaged one is compiled again. It is written atomically, and its
modification time is that of its last use.
"""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

# The directory may hold other files too, so ours have names that nothing else would.
NAME = re.compile(r"[0-9a-f]{64}(?P<suffix>\.minphi(?P<partial>\.\w+\.partial)?)?")
_DIGEST_BYTES = 32
_LARGEST_BARE_BYTES = 64 << 20


def entry_path(directory: Path, key: str) -> Path:
    return directory / f"{hashlib.sha256(key.encode()).hexdigest()}.minphi"


def read_entry(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            status, content = os.fstat(file.fileno()), file.read()
    except OSError:
        return None
    # The entry will be executed, so it must be one that no other user could have written.
    if hasattr(os, "getuid") and (status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022):
        return None
    with suppress(OSError):  # it is read-only, or was evicted just now
        os.utime(path)
    return content[_DIGEST_BYTES:] if _is_intact(path, content) else None


def write_entry(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_digest(path, code) + code)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def is_bare_entry(path: Path, size: int) -> bool:
    """Earlier versions named an entry by a hash alone, as other programs name their files."""
    return size <= _LARGEST_BARE_BYTES and _is_intact(path, path.read_bytes())


def _is_intact(path: Path, content: bytes) -> bool:
    return content[:_DIGEST_BYTES] == _digest(path, content[_DIGEST_BYTES:])


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
