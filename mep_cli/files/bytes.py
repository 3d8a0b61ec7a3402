"""Bytes from a file, a pipe or an archive's member, read without the need to seek."""

import fcntl
import io
import mmap
import os
import select
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from mep_cli.files.errors import reading
from mep_cli.files.scratch import Spool
from mep_cli.rules.errors import MepError

_READ_BYTES = 2**20
_RELEASE_SECONDS = 0.005


def widen_pipe(descriptor: int) -> None:
    """Linux pipes hold 64 kB by default, which costs a context switch for each."""
    with suppress(OSError, AttributeError):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _READ_BYTES)


def read_small(path: str) -> bytes:
    """All of a file that describes others."""
    with reading(path), open(path, "rb") as file:
        return file.read()


def read_part(path: str, state: tuple[int, int] | None, offset: int, view: memoryview) -> None:
    """Of a file that is not kept open, and that must still have that size and date."""
    with reading(path), open(path, "rb", buffering=0) as file:
        count, status = os.preadv(file.fileno(), [view], offset), os.fstat(file.fileno())
    if (status.st_size, status.st_mtime_ns) != state or count < len(view):
        raise MepError(f"{path}: changed while it was read. Run again once nothing writes to it.")


class ByteReader:
    def __init__(self, raw: Any, name: str, size: int | None, can_seek: bool) -> None:
        self.raw = raw
        self.name = name
        self.path = name  # As it was typed.
        self.size = size
        self.can_seek = can_seek
        self.can_stall = not can_seek  # Whether a read may wait for ever, as on a pipe.
        self.compression: str | None = None  # The suffix of the one that is undone on the way.
        self.position = 0
        self._peeked = b""
        self._map: mmap.mmap | None = None

    @classmethod
    def open(cls, path: str) -> "ByteReader":
        name = "standard input" if path == "-" else path
        with reading(name):
            raw = io.FileIO(0, closefd=False) if path == "-" else io.FileIO(path)
            status = os.fstat(raw.fileno())
            if path == "-" and raw.isatty():
                raise MepError("standard input is a terminal. Pipe data in, or name a file.")
            regular = stat.S_ISREG(status.st_mode) and status.st_size > 0 and raw.tell() == 0
        if stat.S_ISFIFO(status.st_mode):
            widen_pipe(raw.fileno())
        reader = cls(raw, name, status.st_size if regular else None, regular)
        reader.path = path
        return reader

    def close(self) -> None:
        self.raw.close()

    def again(self) -> "ByteReader":
        """Another reader of the same bytes. Neither may have been read from yet."""
        self.make_seekable()
        return copy(self)

    def _fill(self, view: memoryview, offset: int) -> int:
        """With the next bytes, which are at `offset`."""
        if self.can_seek:
            return self.read_at(offset, view)
        with reading(self.name):
            while (count := self.raw.readinto(view)) is None:  # Someone made the pipe non-blocking.
                select.select([self.raw], [], [])
        return int(count)

    def peek(self, count: int) -> bytes:
        while len(self._peeked) < count:
            part = bytearray(count - len(self._peeked))
            if not (got := self._fill(memoryview(part), self.position + len(self._peeked))):
                break
            self._peeked += part[:got]
        return self._peeked[:count]

    def peek_some(self) -> bytes:
        """Whatever has arrived. It waits only if nothing has."""
        if not self._peeked:
            part = memoryview(bytearray(_READ_BYTES))
            self._peeked = bytes(part[: self._fill(part, self.position)])
        return self._peeked

    def skip_peeked(self, count: int) -> None:
        self.position, self._peeked = self.position + count, self._peeked[count:]

    def _read_some_into(self, view: memoryview) -> int:
        """Whatever has arrived, waiting only if nothing has. 0 at the end."""
        count = min(len(self._peeked), len(view))
        view[:count], self._peeked = self._peeked[:count], self._peeked[count:]
        if not count or (self.can_seek and count < len(view)):
            count += self._fill(view[count:], self.position + count)
        self.position += count
        return count

    def read_some(self, limit: int = _READ_BYTES) -> bytes:
        part = memoryview(bytearray(limit))
        return bytes(part[: self._read_some_into(part)])

    def read_into(self, view: memoryview) -> int:
        """Fill `view`, unless the data ends first."""
        done = 0
        while done < len(view) and (count := self._read_some_into(view[done:])):
            done += count
        return done

    def read(self, count: int) -> bytes:
        """`count` bytes, unless the data ends first. Memory follows what arrives, not `count`."""
        data = io.BytesIO()
        while count > 0 and (part := self.read_some(min(count, _READ_BYTES))):
            count -= data.write(part)
        return data.getvalue()

    def read_at(self, offset: int, view: memoryview) -> int:
        done = 0
        with reading(self.name):
            while done < len(view) and (
                n := os.preadv(self.raw.fileno(), [view[done:]], offset + done)
            ):
                done += n
        return done

    def bytes_at(self, offset: int, count: int) -> bytes:
        """Fewer, if the file ends first."""
        part = memoryview(bytearray(count))
        return bytes(part[: self.read_at(offset, part)])

    def read_mapped(self, count: int) -> memoryview:
        """As `read`, for more bytes than memory should hold: they are mapped from a copy in TMPDIR.

        A map of the file itself would kill the process if someone cut the file short.
        """
        spool = Spool(self.name)
        if self.can_seek:
            spool.copy_from(self.raw.fileno(), self.position, count)
            self.seek(self.position + spool.size)
        while spool.size < count and (part := self.read_some(min(count - spool.size, _READ_BYTES))):
            spool.write(part)
        self._map = spool.mapped() if spool.size else None
        return memoryview(self._map or b"")

    def release_mapped(self) -> None:
        """Take what was touched of the last map out of memory. It can still be read."""
        if self._map:
            self._map.madvise(mmap.MADV_DONTNEED)

    @contextmanager
    def releasing_mapped(self) -> Iterator[None]:
        """Calls `release_mapped` again and again, for one long call that goes through a map."""
        done = threading.Event()

        def release() -> None:
            while not done.wait(_RELEASE_SECONDS):
                self.release_mapped()

        threading.Thread(target=release, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def seek(self, position: int) -> None:
        self.position, self._peeked = position, b""

    def make_seekable(self) -> None:
        """Spool what is left to a temporary file, from whose start `read_at` then counts."""
        if self.can_seek:
            return
        spool = Spool(self.name)
        while part := self.read_some():
            spool.write(part)
        self.raw.close()
        self.raw, self.size, self.position = spool.detach(), spool.size, 0
        self.can_seek, self.can_stall = True, False
