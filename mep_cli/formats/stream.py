"""Bytes from a file, a pipe or an archive's member, read without the need to seek."""

import io
import os
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mep_cli.rules.errors import MepError, describe_os_error

_PIECE = 2**20


@contextmanager
def reading(name: str, *damage: type[BaseException]) -> Iterator[None]:
    """Name the file in errors from the system, and in those that mean that it is damaged."""
    errors: tuple[type[BaseException], ...] = (
        OSError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
        *damage,
    )
    try:
        yield
    except MepError:
        raise
    except errors as error:
        if isinstance(error, OSError) and error.errno:
            raise MepError(
                f"{name}: cannot be read: {describe_os_error(error)}. "
                "Check the path and its permissions."
            ) from None
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise MepError(
            f"{name}: is damaged or cut short ({detail}). Copy or save it again."
        ) from None


@contextmanager
def spooling(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MepError(
            f"{name}: cannot be spooled to a temporary file: {describe_os_error(error)}. "
            "Set TMPDIR to a folder with room."
        ) from None


def widen_pipe(descriptor: int) -> None:
    """Linux pipes hold 64 kB by default, which costs a context switch for each."""
    with suppress(OSError, AttributeError):
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIECE)


class Input:
    def __init__(self, raw: Any, name: str, size: int | None, can_seek: bool) -> None:
        self.raw = raw
        self.name = name
        self.argument = name
        self.size = size
        self.can_seek = can_seek
        self.position = 0
        self._peeked = b""

    @classmethod
    def open(cls, path: str) -> "Input":
        name = "standard input" if path == "-" else path
        with reading(name):
            raw = io.FileIO(0, closefd=False) if path == "-" else io.FileIO(path)
            status = os.fstat(raw.fileno())
            if path == "-" and raw.isatty():
                raise MepError("standard input is a terminal. Pipe data in, or name a file.")
            regular = stat.S_ISREG(status.st_mode) and status.st_size > 0 and raw.tell() == 0
        if stat.S_ISFIFO(status.st_mode):
            widen_pipe(raw.fileno())
        source = cls(raw, name, status.st_size if regular else None, regular)
        source.argument = path
        return source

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
            piece = bytearray(count - len(self._peeked))
            if not (got := self._fill(memoryview(piece))):
                break
            self._peeked += piece[:got]
        return self._peeked[:count]

    def read_some_into(self, view: memoryview) -> int:
        """Whatever has arrived, waiting only if nothing has. 0 at the end."""
        count = min(len(self._peeked), len(view))
        view[:count], self._peeked = self._peeked[:count], self._peeked[count:]
        if not count or (self.can_seek and count < len(view)):
            count += self._fill(view[count:])
        self.position += count
        return count

    def read_some(self, limit: int = _PIECE) -> bytes:
        piece = memoryview(bytearray(limit))
        return bytes(piece[: self.read_some_into(piece)])

    def read_into(self, view: memoryview) -> int:
        """Fill `view`, unless the data ends first."""
        done = 0
        while done < len(view) and (count := self.read_some_into(view[done:])):
            done += count
        return done

    def read(self, count: int) -> bytes:
        """`count` bytes, unless the data ends first. Memory follows what arrives, not `count`."""
        data = io.BytesIO()
        while count > 0 and (piece := self.read_some(min(count, _PIECE))):
            count -= data.write(piece)
        return data.getvalue()

    def read_at(self, offset: int, view: memoryview) -> int:
        done = 0
        with reading(self.name):
            while done < len(view) and (
                n := os.preadv(self.raw.fileno(), [view[done:]], offset + done)
            ):
                done += n
        return done

    def make_seekable(self) -> None:
        """Spool what is left to a temporary file, from whose start `read_at` then counts."""
        if self.can_seek:
            return
        with spooling(self.name):
            spool = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this input
            while piece := self.read_some():
                spool.write(piece)
            self.size, self.position = spool.tell(), 0
            spool.seek(0)
        self.raw.close()
        self.raw, self.can_seek = spool.detach(), True
