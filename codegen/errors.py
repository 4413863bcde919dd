"""Apart from the parser, so that it can be imported without PyYAML."""

import difflib
from collections.abc import Collection


class SpecError(ValueError):
    """A fault in a spec. The message gives the file, the line, the op and a remedy."""


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name[:100], known, n=1)
    listed = ", ".join([*known][:30]) + ", ..." * (len(known) > 30)
    return f"did you mean {close[0]!r}?" if close else f"use one of {listed or 'none'}"
