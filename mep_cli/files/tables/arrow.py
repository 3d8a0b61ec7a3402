"""Arrow IPC, as a stream or as a file (Feather), and batches that are in memory already."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import chain

import pyarrow as pa

from mep_cli.files.bytes import ByteReader
from mep_cli.files.file import BATCH_BYTES, File, Outline, Sink, Writer, reading_arrow
from mep_cli.files.tables import batching, typed
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_header_size

LARGEST_HELD_BATCH = 64 * 2**20  # In bytes. A larger one is mapped.
_SMALL_MESSAGE = 2**16
_NEXT = b"\xff\xff\xff\xff"  # Starts every message, before the size of its header.
_FRAMES = {b"\x04\x22\x4d\x18": "lz4", b"\x28\xb5\x2f\xfd": "zstd"}


def _header_size(start: bytes | memoryview) -> int:
    """With the eight bytes before it. 0 if no message starts there."""
    return 8 + int.from_bytes(start[4:8], "little") if start[:4] == _NEXT else 0


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Its offsets are then safe to follow."""
    batch.validate(full=True)
    return batch


def _has_dictionary(kind: pa.DataType) -> bool:
    kind = typed.storage_of(kind)
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, inner))


class _Input:
    """A reader as the file object that pyarrow wants."""

    closed = False

    def __init__(self, reader: ByteReader) -> None:
        self._reader = reader
        self.codec: str | None = None
        self.ran_out = False

    def read(self, count: int) -> memoryview:
        if count > LARGEST_HELD_BATCH:
            data = self._reader.read_mapped(count)
        else:
            data = memoryview(pa.allocate_buffer(count)).cast("B")
            data = data[: self._reader.read_into(data)]
        # pyarrow does not tell the codec. A compressed body starts with a length and then a frame.
        frame = _header_size(data) + 8
        self.codec = self.codec or _FRAMES.get(bytes(data[frame : frame + 4]))
        self.ran_out = len(data) < count
        return data

    def tell(self) -> int:
        return self._reader.position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._reader.seek(offset + (self._reader.size or 0) if whence == os.SEEK_END else offset)


class ArrowFile(File):
    def __init__(self, reader: ByteReader, hints: Hints) -> None:
        super().__init__(reader, hints)
        self.format = "arrow" if reader.peek(4) == _NEXT else "feather"
        self._input = _Input(reader)
        self._next: pa.RecordBatch | None = None
        self._is_plain = False  # Whether it is known not to be compressed.
        with reading_arrow(self.name):
            self._stored = self._open_stream() if self.format == "arrow" else self._open_file()

    @property
    def codec(self) -> str | None:
        """Known once a batch has been read."""
        return self._input.codec

    def _open_file(self) -> Iterator[pa.RecordBatch]:
        self.reader.make_seekable()
        last = self.reader.bytes_at(max(0, (self.reader.size or 0) - 10), 10)
        if not last.endswith(b"ARROW1"):
            raise EOFError("it has no footer")
        check_header_size(int.from_bytes(last[:4], "little"), self.name, "footer")
        file = pa.ipc.open_file(self._input)
        self.schema = file.schema
        batches = map(file.get_batch, range(file.num_record_batches))
        return batching.with_small_ones_joined(map(_validated, batches))

    def _next_header_size(self) -> int:
        size = _header_size(self.reader.peek(8))
        check_header_size(size - 8, self.name)
        return size

    def _open_stream(self) -> Iterator[pa.RecordBatch]:
        schema_message = self.reader.peek(self._next_header_size())
        stream = pa.ipc.open_stream(self._input)
        self.schema = stream.schema
        # A stream's dictionaries may change, and a join would mix up their orders.
        if any(map(_has_dictionary, self.schema.types)):
            return self._stream_batches(stream, b"")
        batches = self._stream_batches(stream, schema_message)
        return batches if self.reader.can_stall else batching.with_small_ones_joined(batches)

    def _stream_batches(
        self, stream: pa.RecordBatchStreamReader, schema_message: bytes
    ) -> Iterator[pa.RecordBatch]:
        """pyarrow takes a stream that stops between two messages for a whole one."""
        reader = self.reader
        while self._next_header_size() or reader.peek(1):
            start = reader.position
            try:
                yield _validated(stream.read_next_batch())
            except StopIteration:
                break
            if schema_message and reader.position - start <= _SMALL_MESSAGE:
                yield from batching.copied(self._arrived(schema_message))
        else:
            if self.hints.no_end_marker:
                return
            raise MepError(
                f"{self.name}: may be cut short: the Arrow stream has no end marker. Check that "
                "its writer was closed or, if you know that it is whole, add --no-end-marker."
            )
        if self._input.ran_out:
            raise EOFError("it ends inside a message")
        if reader.peek(1):
            raise MepError(
                f"{self.name}: has more data after the end of the Arrow stream. Write one stream, "
                "or save each to its own file in one folder."
            )

    def _arrived(self, schema_message: bytes) -> list[pa.RecordBatch]:
        """The next batches that have arrived whole, read as a stream of their own in memory.

        Otherwise pyarrow calls `read` three times for each, which takes far longer than a row.
        """
        source = pa.BufferReader(schema_message + self.reader.peek_some())
        batches, end, weight = [], len(schema_message), 0
        with suppress(pa.ArrowException, OSError):  # If it is damage, the main stream finds it too.
            for batch in pa.ipc.open_stream(source):
                batches.append(_validated(batch))
                end, weight = source.tell(), weight + batch.get_total_buffer_size()
                if weight > BATCH_BYTES:
                    break
        self.reader.skip_peeked(end - len(schema_message))
        return batches

    def _peek(self) -> pa.RecordBatch | None:
        """The next batch that has lines. It stays the next until `_next` is cleared."""
        while not self._next:
            # pyarrow unpacks a batch in one call, which would bring all of its map into memory.
            with nullcontext() if self._is_plain else self.reader.releasing_mapped():
                self._next = next(self._stored, None)
            self._is_plain = not self.codec
            if self._next is None:
                return None
        return self._next

    def sample(self, place: int) -> pa.Array:
        with reading_arrow(self.name):
            batch = self._peek()
        return batch.column(place) if batch else pa.nulls(0)

    def batches(
        self, places: Sequence[int], lines: int | None, axes: int = 1
    ) -> Iterator[pa.RecordBatch]:
        with reading_arrow(self.name):
            while batch := self._peek():
                # A large unpacked batch has to go before the next, so no slice may keep it.
                is_large = bool(self.codec) and batch.get_total_buffer_size() > LARGEST_HELD_BATCH
                for part in batching.split(batch.select(places), lines):
                    yield from batching.copied([part]) if is_large else [part]
                    self.reader.release_mapped()
                self._next = batch = part = None
                if is_large:
                    pa.default_memory_pool().release_unused()


class MemoryFile(File):
    """Batches that the caller already holds."""

    format = "arrow"

    def __init__(self, table: pa.Table, later: Iterable[pa.Table] | None = None) -> None:
        super().__init__(ByteReader(None, "batch", None, can_seek=False), Hints())
        self.schema, self._table, self._later = table.schema, table, later or ()
        self.lines = table.num_rows if later is None else None

    def sample(self, place: int) -> pa.Array:
        return self._table.column(place).slice(0, 1000).combine_chunks()

    def batches(
        self, places: Sequence[int], lines: int | None, axes: int = 1
    ) -> Iterator[pa.RecordBatch]:
        for table in chain([self._table], map(self._like_the_first, self._later)):
            for batch in table.select(places).to_batches():
                yield from batching.split(batch, lines)

    def _like_the_first(self, table: pa.Table) -> pa.Table:
        """The types of Python's lists are inferred, so those of a later batch may be narrower."""
        if table.schema == self.schema:
            return table
        with suppress(pa.ArrowException, ValueError, KeyError):
            both = pa.unify_schemas([self.schema, table.schema], promote_options="permissive")
            if both == self.schema:
                return table.select(self.names).cast(self.schema)
        ours, theirs = ({f"{f.name}: {f.type}" for f in s} for s in (self.schema, table.schema))
        raise MepError(
            f"batch: a later one has {sorted(theirs - ours)} where the first has "
            f"{sorted(ours - theirs)}. Give all batches the same columns and types."
        )


class _Output:
    """A sink as the file object that pyarrow wants."""

    closed = False

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.sent_ahead = 0  # Bytes that the sink already has.

    def write(self, data: bytes) -> None:
        skipped = min(self.sent_ahead, len(data))
        self.sent_ahead -= skipped
        if skipped < len(data):
            self._sink.write(memoryview(data).cast("B")[skipped:])


class _IpcWriter(Writer):
    def __init__(self, sink: Sink, outline: Outline) -> None:
        super().__init__(sink, outline)
        self._output = _Output(sink)

    def _options(self, **options: bool) -> pa.ipc.IpcWriteOptions:
        """Only a batch that has been read shows how the origin is compressed."""
        origin = self.outline.origin
        codec = origin.codec if isinstance(origin, ArrowFile) else None
        return pa.ipc.IpcWriteOptions(compression=codec, **options)


class ArrowWriter(_IpcWriter):
    @cached_property
    def _writer(self) -> pa.ipc.RecordBatchStreamWriter:
        return pa.ipc.new_stream(self._output, self.outline.schema, options=self._options())

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)
        # With the next message begun, readers see an error if we stop here, even if we are killed.
        self._output.sent_ahead = self.sink.write(_NEXT)

    def finish(self) -> None:
        self._writer.close()


class FeatherWriter(_IpcWriter):
    """The format allows a column one dictionary, which may only grow."""

    def __init__(self, sink: Sink, outline: Outline) -> None:
        super().__init__(sink, outline)
        self._is_from_feather = outline.origin.format == "feather"
        self._schema = typed.with_types(outline.schema, self._storable)
        kinds = enumerate(() if self._is_from_feather else self._schema.types)
        # For each coded column, a line with the dictionary so far.
        self._coded: dict[int, list[pa.Array]] = {
            i: [] for i, k in kinds if pa.types.is_dictionary(k)
        }

    def _storable(self, kind: pa.DataType) -> pa.DataType:
        """polars cannot read one that grows. Only Feather's and pandas' start out whole."""
        if self._is_from_feather:
            return kind
        kind = typed.without_views(kind)
        is_decoded = pa.types.is_dictionary(kind) and "pandas" not in self.outline.origin.metadata
        return kind.value_type if is_decoded else kind

    @cached_property
    def _writer(self) -> pa.ipc.RecordBatchFileWriter:
        options = self._options(emit_dictionary_deltas=True)
        return pa.ipc.new_file(self._output, self._schema, options=options)

    def write(self, batch: pa.RecordBatch) -> None:
        batch = typed.cast_batch(batch, self._schema)
        for index, earlier in self._coded.items():
            both = pa.chunked_array([*earlier, batch.column(index)])
            column = both.unify_dictionaries().chunks[-1]
            self._coded[index] = [column.slice(0, 1)]
            batch = batch.set_column(index, self._schema.field(index), column)
        self._writer.write_batch(batch)

    def finish(self) -> None:
        self._writer.close()
