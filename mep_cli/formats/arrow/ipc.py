"""Reads Arrow IPC: the file format (Feather) and the stream format."""

from collections.abc import Iterator
from contextlib import nullcontext

import pyarrow as pa

from mep_cli.formats.arrow import batching
from mep_cli.formats.arrow.ipc_headers import END, NEXT, Header, batch_headers, innermost_lists
from mep_cli.formats.arrow.ipc_messages import LARGEST_HELD_BATCH, Bytes, Messages
from mep_cli.formats.arrow.table import ArrowBatch, ArrowTable, reading_arrow
from mep_cli.formats.arrow.types import has_dictionary
from mep_cli.formats.interface import OpenOptions, ReadPlan
from mep_cli.formats.tables.table import Batch
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes, check_header_size
from mep_cli.storage.reader import ByteReader

_FEATHER_END = 10  # The size of the footer, and the magic.


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Its offsets are then safe to follow."""
    batch.validate(full=True)
    return batch


class IpcFile(ArrowTable):
    def __init__(self, reader: ByteReader, options: OpenOptions) -> None:
        self.format = "arrow" if reader.peek(4) == NEXT else "feather"
        self.codec: str | None = None  # Known once a batch has been read.
        self._is_plain = False  # Whether it is known not to be compressed.
        self._next: pa.RecordBatch | None = None
        with reading_arrow(reader.name):
            if self.format == "arrow":
                messages = Messages(reader, self._inspect)
                arrow = pa.ipc.open_stream(messages)
                self._stored = self._stream_batches(arrow, messages)
            else:
                reader.make_seekable()
                headers = self._headers_in_footer(reader)
                arrow = pa.ipc.open_file(Bytes(reader))
                self._stored = self._file_batches(arrow, headers)
            super().__init__(reader, options, arrow.schema)
        # A stream's dictionaries may change, and a join would mix up their orders.
        self._has_dictionaries = any(map(has_dictionary, self.schema.types))
        if self.format == "feather" or not (reader.can_stall or self._has_dictionaries):
            self._stored = batching.with_small_ones_joined(self._stored)
        self._lists = list(innermost_lists(self.schema))

    @staticmethod
    def _headers_in_footer(reader: ByteReader) -> list[tuple[int, ...]]:
        end = max(0, (reader.size or 0) - _FEATHER_END)
        last = reader.bytes_at(end, _FEATHER_END)
        if not last.endswith(b"ARROW1"):
            raise EOFError("it has no footer")
        size = int.from_bytes(last[:4], "little")
        check_header_size(size, reader.name, "footer")
        return batch_headers(reader.bytes_at(max(0, end - size), size))

    def _inspect(self, header: Header) -> None:
        """A few compressed bytes can stand for a row that no memory holds."""
        if not header.lengths:
            return
        self.codec = self.codec or header.codec
        for name, place in self._lists:
            if place + 1 < len(header.lengths):
                rows, entries = header.lengths[place : place + 2]
                check_classes(entries // max(1, rows), f"{self.name}:{name}")

    def _file_batches(
        self, arrow: pa.RecordBatchFileReader, headers: list[tuple[int, ...]]
    ) -> Iterator[pa.RecordBatch]:
        for index, (offset, size) in enumerate(headers):
            check_header_size(size, self.name)
            data = self.reader.bytes_at(max(0, offset), max(0, size))
            self._inspect(Header.parse(data[8 if data.startswith(NEXT) else 4 :]))
            yield _validated(arrow.get_batch(index))

    def _stream_batches(
        self, arrow: pa.RecordBatchStreamReader, messages: Messages
    ) -> Iterator[pa.RecordBatch]:
        while True:
            if not self._has_dictionaries and (stream := messages.take_small_batches()):
                yield from batching.joined(list(map(_validated, pa.ipc.open_stream(stream))))
            try:
                yield _validated(arrow.read_next_batch())
            except StopIteration:
                break
        # Arrow itself takes a stream that stops between two batches for a whole one.
        if not messages.last_start and not self.options.hints.no_end_marker:
            raise MepError(
                f"{self.name}: may be cut short: the Arrow stream has no end marker. Check that "
                "its writer was closed or, if you know that it is whole, add --no-end-marker."
            )
        if messages.last_start not in (END, b""):
            raise EOFError("it ends inside a message")
        if self.reader.peek(1):
            raise MepError(
                f"{self.name}: has more data after the end of the Arrow stream. Write one stream, "
                "or save each to its own file in one folder."
            )

    def _peek(self) -> pa.RecordBatch | None:
        """The next batch that has rows. It stays the next until `_next` is cleared."""
        while not self._next:
            # Arrow unpacks a batch in one call, which would bring all of its map into memory.
            with nullcontext() if self._is_plain else self.reader.releasing_mapped():
                self._next = next(self._stored, None)
            self._is_plain = not self.codec
            if self._next is None:
                return None
        return self._next

    def first_items(self, column: int) -> pa.Array:
        with reading_arrow(self.name):
            batch = self._peek()
        return batch.column(column) if batch else pa.nulls(0)

    def _parts(self, batch: pa.RecordBatch, plan: ReadPlan, must_copy: bool) -> Iterator[Batch]:
        for part in batching.split(batch, plan):
            yield ArrowBatch(self, batching.copied(part) if must_copy else part)
            self.reader.release_mapped()

    def batches(self, plan: ReadPlan) -> Iterator[Batch]:
        """A large batch that was unpacked has to go before the next, so no slice may keep it."""
        with reading_arrow(self.name):
            while batch := self._peek():
                is_large = bool(self.codec) and batch.get_total_buffer_size() > LARGEST_HELD_BATCH
                yield from self._parts(batch, plan, must_copy=is_large)
                self._next = batch = None
                if is_large:
                    pa.default_memory_pool().release_unused()
