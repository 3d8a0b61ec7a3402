"""Where bytes go: a file that appears whole or not at all, or a stream."""

import errno
import fcntl
import os
import select
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from mep_cli.files.access import copy_access
from mep_cli.files.bytes import widen_pipe
from mep_cli.files.cleanup import on_failure
from mep_cli.files.errors import writing
from mep_cli.files.paths import Identity, is_standard_output, is_stream
from mep_cli.rules.errors import MepError

if TYPE_CHECKING:
    from mep_cli.files.file import Sink

_CACHED_BYTES = 8 * 2**20  # At the start of a file. It is a multiple of any disk's block.
_PIECES, _PIECE_BYTES, _HUGE_PAGE = 3, 4 * 2**20, 2 * 2**20


def _write_all(descriptor: int, view: memoryview) -> None:
    while view:
        try:
            view = view[os.write(descriptor, view) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


class _Uncached:
    """Writes whole pieces past the page cache, which would take more of the CPU than solving does.

    One piece is filled while a thread waits for the disk to take the others.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._filled = descriptor, 0
        # NumPy asks for huge pages, which reach the disk in fewer requests.
        memory = np.empty(_PIECES * _PIECE_BYTES + _HUGE_PAGE, np.uint8)
        memory = memory[-memory.ctypes.data % _HUGE_PAGE :][: _PIECES * _PIECE_BYTES]
        self._pieces = deque(memory.reshape(_PIECES, -1))
        self._thread, self._writes = ThreadPoolExecutor(1), deque[Future[None]]()

    def _set_direct(self, is_direct: bool) -> None:
        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, is_direct * getattr(os, "O_DIRECT", 0))

    def _write_piece(self, piece: memoryview) -> None:
        with suppress(OSError):  # Not every file system can. A real fault comes again below.
            self._set_direct(True)
            piece = piece[os.write(self._descriptor, piece) :]
        self._set_direct(False)
        _write_all(self._descriptor, piece)

    def _wait(self, but_for: int) -> None:
        while len(self._writes) > but_for:
            self._writes.popleft().result()

    def write(self, view: memoryview) -> None:
        while count := min(len(view), _PIECE_BYTES - self._filled):
            self._pieces[0][self._filled :][:count] = view[:count]
            self._filled, view = (self._filled + count) % _PIECE_BYTES, view[count:]
            if not self._filled:
                self._writes.append(self._thread.submit(self._write_piece, self._pieces[0].data))
                self._pieces.rotate()
                self._wait(but_for=_PIECES - 1)

    def flush(self) -> None:
        self._wait(but_for=0)
        _write_all(self._descriptor, self._pieces[0][: self._filled].data)
        self._filled = 0

    def close(self) -> None:
        """It must come before the descriptor is closed."""
        self._thread.shutdown(cancel_futures=True)


class Output:
    """A `Sink` for the writer of any format."""

    def __init__(self, descriptor: int, name: str, flag: str, can_rewrite: bool) -> None:
        self._descriptor, self.name, self._flag = descriptor, name, flag
        self.can_rewrite = can_rewrite
        self.written = 0
        self._uncached: _Uncached | None = None  # For all but the start of a file.
        self.identity: Identity | None = None  # Of the committed file.

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        cached = max(0, _CACHED_BYTES - self.written) if self.can_rewrite else len(view)
        self.written += len(view)
        with writing(self.name, self._flag):
            _write_all(self._descriptor, view[:cached])
            if view[cached:]:
                self._uncached = self._uncached or _Uncached(self._descriptor)
                self._uncached.write(view[cached:])
        return len(view)

    def rewrite_start(self, data: bytes) -> None:
        with writing(self.name, self._flag):
            self.flush()
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            _write_all(self._descriptor, memoryview(data))
            os.lseek(self._descriptor, 0, os.SEEK_END)

    def flush(self) -> None:
        if self._uncached:
            self._uncached.flush()

    def stop(self) -> None:
        """Whatever has not been flushed is dropped."""
        if self._uncached:
            self._uncached.close()


@contextmanager
def _to_stream(path: str, flag: str, is_binary: bool, failure_mark: bytes) -> Iterator[Output]:
    is_standard = is_standard_output(path)
    name = "standard output" if is_standard else path
    with writing(name, flag):
        descriptor = os.dup(1) if is_standard else os.open(path, os.O_WRONLY | os.O_APPEND)
    output = Output(descriptor, name, flag, can_rewrite=False)

    def mark() -> None:
        if output.written and failure_mark and select.select([], [descriptor], [], 1)[1]:
            os.write(descriptor, failure_mark)

    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        stack.enter_context(on_failure(mark))
        if is_binary and os.isatty(descriptor):
            as_text = ", or ask for text with --to csv" if flag == "-o" else ""
            raise MepError(
                f"binary output would go to a terminal. Redirect it, or name a file with "
                f"{flag}{as_text}."
            )
        widen_pipe(descriptor)
        yield output


def _create(temporary: str, mode: int) -> tuple[int, bool]:
    """A descriptor, and whether its file is still without that name. On Linux it is, so that not
    even SIGKILL leaves anything behind."""
    with suppress(OSError, AttributeError):
        if os.path.isdir("/proc/self/fd"):
            return os.open(os.path.dirname(temporary), os.O_TMPFILE | os.O_RDWR, mode), True
    return os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), False


@contextmanager
def _to_file(name: str, flag: str, sync_folder: bool) -> Iterator[Output]:
    """Written beside its final place, synced, and then renamed."""
    path = os.path.realpath(name)  # Through a link, as a redirection would write.
    folder, base = os.path.split(path)
    temporary = os.path.join(folder, f".{base[:48]}.{os.urandom(6).hex()}.mep-tmp")
    with on_failure(lambda: os.unlink(temporary)), ExitStack() as stack:
        with writing(name, flag):
            older = None
            with suppress(FileNotFoundError):
                older = os.stat(path)
            if older and not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            descriptor, is_nameless = _create(temporary, 0o600 if older else 0o666)
            stack.callback(os.close, descriptor)
            if older:
                copy_access(path, older, descriptor)
        output = Output(descriptor, name, flag, can_rewrite=True)
        stack.callback(output.stop)
        yield output
        with writing(name, flag):
            output.flush()
            os.fsync(descriptor)
            output.identity = Identity.of_descriptor(descriptor)
            if is_nameless:
                # Naming a directory makes Python call linkat, which follows the link in /proc.
                os.link(f"/proc/self/fd/{descriptor}", temporary, src_dir_fd=descriptor)
            os.replace(temporary, path)
        if sync_folder:
            with suppress(OSError):
                stack.callback(os.close, of_folder := os.open(folder, os.O_RDONLY))
                os.fsync(of_folder)


def open_output(
    path: str,
    *,
    flag: str = "-o",
    is_binary: bool = True,
    failure_mark: bytes = b"",
    sync_folder: bool = True,
) -> AbstractContextManager[Output]:
    """It is committed if the `with` block ends well. `flag` is the option that named the path.

    `failure_mark` ends a stream that is abandoned, where it would otherwise look whole.
    """
    if is_stream(path):
        return _to_stream(path, flag, is_binary, failure_mark)
    return _to_file(path, flag, sync_folder)


class FooterGuard:
    """A file object for a library's writer, which passes writes on only inside `with guard:`.

    A zip or Parquet writer that is dropped after an error still writes its footer, which would make
    a short file look whole.
    """

    closed = False

    def __init__(self, sink: "Sink") -> None:
        self._sink, self._is_open = sink, False

    def write(self, data: bytes) -> int:
        return self._sink.write(data) if self._is_open else len(data)

    def flush(self) -> None:
        """Nothing is held back here."""

    def close(self) -> None:
        """The sink is its owner's to close."""

    def __enter__(self) -> None:
        self._is_open = True

    def __exit__(self, *error: object) -> None:
        self._is_open = False
