"""The bytes of Arrow IPC, as the file objects that pyarrow reads from."""

import os
import struct
from collections.abc import Callable

import pyarrow as pa

from mep_cli.formats.arrow.ipc_headers import NEXT, Header
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_header_size
from mep_cli.storage.reader import ByteReader

LARGEST_HELD_BATCH = 64 * 2**20  # In bytes. A larger one is mapped.
_PREFIX = 8  # Before a header: `NEXT`, and the header's size.
_SMALL_MESSAGE = 2**16
_REMEMBERED_HEADERS = 4096


class Bytes:
    """A reader as the file object that Arrow wants."""

    closed = False

    def __init__(self, reader: ByteReader) -> None:
        self._reader = reader

    def read(self, count: int) -> memoryview:
        if count > LARGEST_HELD_BATCH:
            return self._reader.read_mapped(count)
        data = memoryview(pa.allocate_buffer(count)).cast("B")
        return data[: self._reader.read_into(data)]

    def tell(self) -> int:
        return self._reader.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._reader.seek(offset + (self._reader.size or 0) if whence == os.SEEK_END else offset)


class Messages(Bytes):
    """A stream, each of whose headers is shown to `inspect` before Arrow gets it."""

    def __init__(self, reader: ByteReader, inspect: Callable[[Header], None]) -> None:
        super().__init__(reader)
        self._inspect = inspect
        self._next_message = reader.position
        self.last_start = b""  # What stood where a message last had to start.
        self._schema = b""  # The first message.
        self._was_small = False  # Whether the last message was a small, plain batch.
        # The size of each small, plain batch by its header, which most such batches share.
        self._sizes: dict[bytes, int] = {}

    def _check(self, message: bytes) -> int:
        """`message` ends with its header. Returns its whole size."""
        header = Header.parse(message[_PREFIX:])
        self._inspect(header)
        size = len(message) + header.body_bytes
        is_plain_batch = bool(header.lengths) and not header.codec
        self._was_small = is_plain_batch and len(message) <= size <= _SMALL_MESSAGE
        if self._was_small:
            if len(self._sizes) == _REMEMBERED_HEADERS:
                self._sizes.clear()
            self._sizes[message] = size
        return size

    def read(self, count: int) -> memoryview:
        reader = self._reader
        if count and reader.position == self._next_message:
            self.last_start = start = reader.peek(_PREFIX)
            if start.startswith(NEXT) and (size := int.from_bytes(start[4:], "little")):
                check_header_size(size, reader.name)
                message = reader.peek(_PREFIX + size)
                self._schema = self._schema or message
                self._next_message += self._check(message)
        return super().read(count)

    def take_small_batches(self) -> bytes | None:
        """A stream of its own, with the small batches that come next and have arrived whole.

        Arrow makes three calls of `read` for each message, which take many times as long as a row.
        The stream must have no dictionaries, since those would be missing.
        """
        if not self._was_small or self._reader.position != self._next_message:
            return None
        data, end = self._reader.peek_some(), 0
        while data.startswith(NEXT, end):
            header_size = int.from_bytes(data[end + 4 : end + _PREFIX], "little")
            if not 0 < header_size <= min(len(data) - end - _PREFIX, _SMALL_MESSAGE):
                break
            message = data[end : end + _PREFIX + header_size]
            try:
                size = self._sizes.get(message) or self._check(message)
            except (MepError, struct.error):  # `read` raises it again, after the earlier batches.
                break
            if not self._was_small or end + size > len(data):
                break
            end += size
        self._reader.skip_peeked(end)
        self._next_message += end
        return self._schema + data[:end] if end else None
