"""What the file system says of a path. "-" is standard input or standard output."""

import glob
import hashlib
import os
import stat
from collections.abc import Iterable
from typing import NamedTuple

from mep_cli.files.errors import reading
from mep_cli.rules.errors import MepError

STANDARD_INPUT, STANDARD_OUTPUT = 0, 1
_END_BYTES = 2**16

exists = os.path.exists
is_taken = os.path.lexists  # Also by a link that leads nowhere.
is_file = os.path.isfile
is_folder = os.path.isdir
absolute = os.path.abspath
real = os.path.realpath


def is_glob(path: str) -> bool:
    return glob.escape(path) != path and not is_taken(path)


def has_match(pattern: str) -> bool:
    return any(glob.iglob(pattern, recursive=True))


def status_if_any(path: str, descriptor: int) -> os.stat_result | None:
    """`descriptor` is what "-" stands for."""
    try:
        return os.fstat(descriptor) if path == "-" else os.stat(path)
    except OSError:
        return None


def is_standard_output(path: str) -> bool:
    return path in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


def is_stream(path: str) -> bool:
    """Whether `path` is written in place: a pipe, a device, or a descriptor that we were given."""
    status = status_if_any(path, STANDARD_OUTPUT)
    given = absolute(path).startswith(("/dev/fd/", "/proc/self/fd/", "/dev/stderr"))
    return is_standard_output(path) or given or bool(status and not stat.S_ISREG(status.st_mode))


def check_not_an_input(output: str, inputs: Iterable[str]) -> None:
    ours = status_if_any(output, STANDARD_OUTPUT)
    if ours is None or stat.S_IFMT(ours.st_mode) not in (stat.S_IFREG, stat.S_IFIFO):
        return
    for path in inputs:
        theirs = status_if_any(path, STANDARD_INPUT)
        if theirs and os.path.samestat(ours, theirs):
            name = "standard output" if output == "-" else output
            raise MepError(
                f"{name}: is the input {'on standard input' if path == '-' else path}, and an "
                "input is never overwritten. Give the output another name."
            )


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
