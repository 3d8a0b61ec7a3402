"""Where bytes go: a file that appears whole or not at all, or a stream."""

import errno
import os
import select
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from mep_cli.formats.stream import widen_pipe
from mep_cli.rules.errors import MepError, describe_os_error

_WRITE_BACK_BYTES = 8 * 2**20
_ADVICE = {
    errno.ENOSPC: "Free some space, or write elsewhere with -o.",
    errno.EDQUOT: "Free some space, or write elsewhere with -o.",
    errno.EFBIG: "Raise the limit on file size, or write elsewhere with -o.",
    errno.ENOENT: "Create its folder first, or write elsewhere with -o.",
}
_unfinished: set["Output"] = set()


@contextmanager
def writing(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        advice = _ADVICE.get(error.errno or 0, "Write elsewhere with -o.")
        raise MepError(f"{name}: cannot be written: {describe_os_error(error)}. {advice}") from None


def _status(path: str, descriptor: int) -> os.stat_result | None:
    try:
        return os.fstat(descriptor) if path == "-" else os.stat(path)
    except OSError:
        return None


def is_standard_output(path: str) -> bool:
    return path in ("-", "/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


def is_stream(path: str) -> bool:
    """Whether `path` is written in place: a pipe, a device, or a descriptor that we were given."""
    status = _status(path, 1)
    given = os.path.abspath(path).startswith(("/dev/fd/", "/proc/self/fd/", "/dev/stderr"))
    return is_standard_output(path) or given or bool(status and not stat.S_ISREG(status.st_mode))


def check_not_an_input(path: str, inputs: Iterable[str]) -> None:
    ours = _status(path, 1)
    for source in (
        inputs if ours and stat.S_IFMT(ours.st_mode) in (stat.S_IFREG, stat.S_IFIFO) else ()
    ):
        theirs = _status(source, 0)
        if ours and theirs and os.path.samestat(ours, theirs):
            name = "standard output" if path == "-" else path
            raise MepError(
                f"{name}: is the input {'on standard input' if source == '-' else source}, and an "
                "input is never overwritten. Give -o another name."
            )


def abandon_all() -> None:
    """Undo every unfinished output. Safe in a signal handler."""
    for output in list(_unfinished):
        output.abandon()


class Output(ABC):
    """A `Sink` that is committed when its `with` block ends well, and abandoned otherwise."""

    can_rewrite = False
    failure_mark = b""

    def __init__(self, name: str) -> None:
        self.name = name
        self.descriptor = -1
        self.written = 0
        self.status: os.stat_result | None = None  # Of the committed file.

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None: ...

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        size = len(view)
        with writing(self.name):
            while view:
                try:
                    count = os.write(self.descriptor, view)
                except BlockingIOError:
                    select.select([], [self.descriptor], [])
                    continue
                self.written, view = self.written + count, view[count:]
        return size

    def rewrite_start(self, data: bytes) -> None:
        with writing(self.name):
            os.lseek(self.descriptor, 0, os.SEEK_SET)
            self.write(data)
            os.lseek(self.descriptor, 0, os.SEEK_END)

    def __enter__(self) -> "Output":
        _unfinished.add(self)
        try:
            with writing(self.name):
                self.open()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        committed = False
        try:
            if failure is None:
                with writing(self.name):
                    self.commit()
                committed = True
        finally:
            if not committed:
                self.abandon()
            _unfinished.discard(self)
            if self.descriptor >= 0:
                os.close(self.descriptor)


class StreamOutput(Output):
    def __init__(self, path: str, is_binary: bool) -> None:
        super().__init__("standard output" if is_standard_output(path) else path)
        self._path, self._is_binary = path, is_binary

    def open(self) -> None:
        if is_standard_output(self._path):
            self.descriptor = os.dup(1)
        else:
            self.descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        if self._is_binary and os.isatty(self.descriptor):
            raise MepError(
                "binary output would go to a terminal. Redirect it, name a file with -o, "
                "or ask for text with --to csv."
            )
        widen_pipe(self.descriptor)

    def commit(self) -> None:
        self.failure_mark = b""

    def abandon(self) -> None:
        if self.written and self.failure_mark:
            with suppress(OSError):
                if select.select([], [self.descriptor], [], 1)[1]:
                    os.write(self.descriptor, self.failure_mark)


class FileOutput(Output):
    """Written beside its final place, synced, then renamed.

    On Linux the file has no name until then, so not even SIGKILL leaves anything behind.
    """

    can_rewrite = True

    def __init__(self, path: str, sync_folder: bool = True) -> None:
        super().__init__(path)
        self._path = os.path.realpath(path)  # Through a link, as a redirection would write.
        self._folder, base = os.path.split(self._path)
        self._temporary = os.path.join(self._folder, f".{base[:48]}.{os.urandom(6).hex()}.mep-tmp")
        self._sync_folder = sync_folder
        self._is_named = False
        self._written_back = 0

    def open(self) -> None:
        try:
            older = os.stat(self._path)
        except FileNotFoundError:
            older = None
        if older and not os.access(self._path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        with suppress(OSError, AttributeError):
            if os.path.isdir("/proc/self/fd"):
                self.descriptor = os.open(self._folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
        if self.descriptor < 0:
            self._is_named = True
            self.descriptor = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        if older:
            with suppress(OSError):
                os.fchmod(self.descriptor, older.st_mode & 0o777)

    def write(self, data: bytes | memoryview) -> int:
        size = super().write(data)
        if self.written - self._written_back >= _WRITE_BACK_BYTES:
            # This starts the disk now, so that the final sync has little left to wait for.
            with suppress(OSError, AttributeError):
                length = self.written - self._written_back
                os.posix_fadvise(
                    self.descriptor, self._written_back, length, os.POSIX_FADV_DONTNEED
                )
            self._written_back = self.written
        return size

    def commit(self) -> None:
        os.fsync(self.descriptor)
        self.status = os.fstat(self.descriptor)
        if not self._is_named:
            # Naming a directory makes Python call linkat, which follows the link in /proc.
            os.link(f"/proc/self/fd/{self.descriptor}", self._temporary, src_dir_fd=self.descriptor)
        os.replace(self._temporary, self._path)
        if self._sync_folder:
            with suppress(OSError):
                folder = os.open(self._folder, os.O_RDONLY)
                try:
                    os.fsync(folder)
                finally:
                    os.close(folder)

    def abandon(self) -> None:
        with suppress(OSError):
            os.unlink(self._temporary)
