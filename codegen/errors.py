"""Apart from the parser, so that it can be imported without PyYAML."""


class SpecError(ValueError):
    """A fault in a spec. The message gives the file, the line, the op and a remedy."""
