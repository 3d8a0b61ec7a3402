"""Knows whether this process was forked from one in which JAX had started.

JAX's threads do not survive a fork, so there it would hang. The package imports this at once,
since a fork may come before anything else of ours is loaded.
"""

import os
import sys
from contextlib import suppress

_FORKED_WITHOUT_EXEC = 0x40  # A flag of Linux processes.


def has_jax_started() -> bool:
    if "jax" not in sys.modules:
        return False
    # JAX has no public way to ask. Should this one go, we assume the worst.
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "_backends", True))


def _is_a_forked_child() -> bool:
    with suppress(OSError), open("/proc/self/stat") as status:
        flags = int(status.read().rpartition(")")[2].split()[6])
        return bool(flags & _FORKED_WITHOUT_EXEC)
    return False


_inherited = has_jax_started() and _is_a_forked_child()


def _note_fork() -> None:
    global _inherited
    _inherited = has_jax_started()


os.register_at_fork(after_in_child=_note_fork)


def has_inherited_jax() -> bool:
    return _inherited
