"""Bytes from a file, a pipe or an archive's member, read without the need to seek."""

import io
import mmap
import os
import stat
from contextlib import suppress
from typing import Any

from mep_cli.rules.errors import MepError
from mep_cli.storage.errors import reading
from mep_cli.storage.scratch import Spool

_READ_BYTES = 2**20


def widen_pipe(descriptor: int) -> None:
    """Linux pipes hold 64 kB by default, which costs a context switch for each."""
    with suppress(OSError, AttributeError):
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _READ_BYTES)


class ByteReader:
    def __init__(self, raw: Any, name: str, size: int | None, can_seek: bool) -> None:
        self.raw = raw
        self.name = name
        self.path = name  # As it was typed.
        self.size = size
        self.can_seek = can_seek
        self.position = 0
        self._peeked = b""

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

    def _fill(self, view: memoryview) -> int:
        with reading(self.name):
            while (count := self.raw.readinto(view)) is None:  # Someone made the pipe non-blocking.
                import select

                select.select([self.raw], [], [])
        return int(count)

    def peek(self, count: int) -> bytes:
        while len(self._peeked) < count:
            part = bytearray(count - len(self._peeked))
            if not (got := self._fill(memoryview(part))):
                break
            self._peeked += part[:got]
        return self._peeked[:count]

    def read_some_into(self, view: memoryview) -> int:
        """Whatever has arrived, waiting only if nothing has. 0 at the end."""
        count = min(len(self._peeked), len(view))
        view[:count], self._peeked = self._peeked[:count], self._peeked[count:]
        if not count or (self.can_seek and count < len(view)):
            count += self._fill(view[count:])
        self.position += count
        return count

    def read_some(self, limit: int = _READ_BYTES) -> bytes:
        part = memoryview(bytearray(limit))
        return bytes(part[: self.read_some_into(part)])

    def read_into(self, view: memoryview) -> int:
        """Fill `view`, unless the data ends first."""
        done = 0
        while done < len(view) and (count := self.read_some_into(view[done:])):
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

    def mapped(self) -> mmap.mmap:
        """The whole of a file that can seek."""
        return mmap.mmap(self.raw.fileno(), 0, access=mmap.ACCESS_READ)

    def make_seekable(self) -> None:
        """Spool what is left to a temporary file, from whose start `read_at` then counts."""
        if self.can_seek:
            return
        spool = Spool(self.name)
        while part := self.read_some():
            spool.write(part)
        self.raw.close()
        self.raw, self.size, self.position, self.can_seek = spool.detach(), spool.size, 0, True
