"""Numeric settings from the environment."""

import os
from functools import lru_cache


def integer_setting(name: str, default: int, minimum: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) < minimum:
        raise ValueError(f"{name}={text!r} is not valid; set it to an integer of {minimum} or more")
    return int(text)


@lru_cache(maxsize=1)
def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return integer_setting("MINPHI_NUM_THREADS", cores or 1, minimum=1)
