"""Locks that a fork cannot leave held."""

import os
import threading


def module_lock() -> "threading.RLock":
    """It is never freed. In a forked child, the thread that held it does not exist."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
