"""Settings for a process of ours."""

import gc
import os
from contextlib import suppress

_USUAL_THRESHOLDS = gc.get_threshold()
_WHILE_STARTING = 1_000_000  # New objects between two collections of garbage.
# A container's limit, in the two versions of Linux's control groups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def share_the_gpu() -> None:
    """JAX would otherwise take most of one, and a second mep beside this would not fit.

    It must be called before JAX starts.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def start_quickly() -> None:
    """It must be called before anything large is imported, and before NumPy."""
    # OpenBLAS's threads would spin for a tenth of a second, on cores that we need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Imports make many objects and no garbage, and the collector would go through them all.
    gc.set_threshold(_WHILE_STARTING)


def end_start_up() -> None:
    """From here on garbage is collected as usual, or each shard's files would pile up."""
    if gc.get_threshold()[0] == _WHILE_STARTING:
        gc.freeze()
        gc.set_threshold(*_USUAL_THRESHOLDS)


def keep_freed_memory() -> None:
    """glibc often returns a freed array's pages to the system. Faulting them in again for the next
    array takes several times as long as projecting it."""
    import ctypes

    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, megabytes in ((trim_threshold, 1024), (top_pad, 64), (mmap_threshold, 32)):
            mallopt(option, megabytes * 2**20)
        arenas = -8  # Each thread would otherwise keep freed memory of its own.
        mallopt(arenas, 1)


def total_memory() -> int:
    """The bytes that this process could have."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in _MEMORY_LIMITS:
        with suppress(OSError, ValueError), open(path) as file:
            total = min(total, int(file.read()))
    return total
