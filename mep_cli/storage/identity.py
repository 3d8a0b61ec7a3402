"""What tells one state of a file from another."""

import hashlib
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from mep_cli.rules.errors import MepError
from mep_cli.storage.errors import reading
from mep_cli.storage.paths import STANDARD_INPUT, status_if_any

_END_BYTES = 2**16


class Identity(NamedTuple):
    """It survives a copy that keeps dates, and a file system that has no stable inodes."""

    size: int
    modified: int  # In nanoseconds.
    ends: str  # A digest of the first and the last 64 kB.

    @classmethod
    def of_descriptor(cls, descriptor: int) -> "Identity":
        status = os.fstat(descriptor)
        starts = (0, max(0, status.st_size - _END_BYTES))
        ends = b"".join(os.pread(descriptor, _END_BYTES, start) for start in starts)
        return cls(status.st_size, status.st_mtime_ns, hashlib.sha256(ends).hexdigest())

    @classmethod
    def of(cls, path: str) -> "Identity":
        with reading(path):
            if not stat.S_ISREG(os.stat(path).st_mode):  # A pipe is never the same twice.
                return cls(0, 0, os.urandom(32).hex())
            with open(path, "rb", buffering=0) as file:
                return cls.of_descriptor(file.fileno())


def size_and_date(path: str) -> tuple[int, int] | None:
    status = status_if_any(path, STANDARD_INPUT)
    if status is None or not stat.S_ISREG(status.st_mode):
        return None
    return status.st_size, status.st_mtime_ns


class Watch:
    """Notices that files change. One that is deleted is still read whole, so that is no change."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._before = {path: state for path in paths if (state := size_and_date(path))}

    def check(self) -> None:
        for path, before in self._before.items():
            if size_and_date(path) not in (before, None):
                raise MepError(
                    f"{'standard input' if path == '-' else path}: changed while it was read. "
                    "Run again once nothing writes to it."
                ) from None
