"""Keeps the cache's directory within its size limit, by removing the entries used longest ago.

There is no index and no lock. Entries are written whole and a missing one is compiled again, so
processes that read, write and evict at once can cost each other only time.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from minphi.core.settings import integer_setting
from minphi.kernels.compile.entries import NAME, is_bare_entry

_STALE_SECONDS = 3600  # after which a partial file's writer is taken to have died
_TRIMS = 64  # on average, while one limit's worth of bytes is written
_KEPT_SHARE = 7 / 8  # the rest is room for what is written between trims


class Entry(NamedTuple):
    used: float
    size: int
    path: str


def size_limit() -> int:
    return integer_setting("MINPHI_CACHE_MB", 256, minimum=0) << 20


def fits(size: int, limit: int) -> bool:
    return size <= limit * _KEPT_SHARE


def trim_if_due(written: Path, size: int, limit: int) -> None:
    """A write trims with a chance in proportion to its size, so that few pay for a scan.

    Unlike a count, that needs nothing shared between processes. The entry's hash is the draw.
    """
    if int(written.name[:8], 16) / 2**32 * limit < size * _TRIMS:
        trim(written.parent, int(limit * _KEPT_SHARE))


def trim(directory: Path, room: int) -> list[OSError]:
    """Keeps the latest entries that fit in `room` bytes. Returns why any other is still there."""
    entries, unwanted = scan(directory)
    for entry in sorted(entries, reverse=True):
        room -= max(entry.size, 1)
        if room < 0:
            unwanted.append(entry.path)
    errors = []
    for path in unwanted:
        try:
            Path(path).unlink(missing_ok=True)
        except OSError as error:
            errors.append(error)
    return errors


def scan(directory: Path) -> tuple[list[Entry], list[str]]:
    """The entries, and the paths of stale partial files."""
    entries, stale = [], []
    with suppress(FileNotFoundError), os.scandir(directory) as files:
        for file in files:
            with suppress(OSError):  # another process has just removed it
                name = NAME.fullmatch(file.name)
                if not name or not file.is_file(follow_symlinks=False):
                    continue
                status = file.stat(follow_symlinks=False)
                if name["partial"]:
                    if time.time() - status.st_mtime > _STALE_SECONDS:
                        stale.append(file.path)
                elif name["suffix"] or is_bare_entry(Path(file), status.st_size):
                    entries.append(Entry(status.st_mtime, status.st_size, file.path))
    return entries, stale
