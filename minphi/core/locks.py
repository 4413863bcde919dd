"""Locks that a fork cannot leave held."""

import os
import threading


def module_lock(fork_waits: bool = False) -> "threading.RLock":
    """It is never freed. In a forked child, the thread that held it does not exist.

    With `fork_waits`, a fork takes the lock first, so that no child inherits half-done work.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        if fork_waits:
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock
