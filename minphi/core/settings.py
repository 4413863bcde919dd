"""Numeric settings from the environment."""

import os


def integer_setting(name: str, default: int, minimum: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) < minimum:
        raise ValueError(f"{name}={text!r} is not valid; set it to an integer of {minimum} or more")
    return int(text)
