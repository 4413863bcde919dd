"""Writing a file whole or not at all."""

import os
from pathlib import Path


def check_writable(path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {str(path)!r}; name a file in a writable directory")


def write_text(path: Path, text: str) -> None:
    check_writable(path)
    if path.exists() and not path.is_file():  # a pipe or a device is not to be replaced
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
