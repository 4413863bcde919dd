"""From Python to machine code: the disk cache, and both toolchains."""
