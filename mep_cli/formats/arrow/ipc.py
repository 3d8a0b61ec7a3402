"""Arrow IPC: the file format (Feather) and the stream format."""

import mmap
from collections.abc import Iterator, Sequence

import pyarrow as pa

from mep_cli.formats.arrow.output_batches import OutputBatches
from mep_cli.formats.arrow.table import ArrowTable, reading_arrow
from mep_cli.formats.arrow.types import without_views
from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Layout, ReadPlan, Sink, Writer
from mep_cli.formats.tables.table import Batch
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_header_size
from mep_cli.storage.reader import ByteReader

_NEXT = b"\xff\xff\xff\xff"  # Starts every message, and the end marker too.
_END = _NEXT + bytes(4)


class _Pipe:
    """A pipe as the file object that Arrow wants, which remembers whether the data ran out."""

    closed = False

    def __init__(self, reader: ByteReader) -> None:
        self._reader = reader
        self.ran_out = False

    def read(self, count: int) -> bytes:
        data = self._reader.read(count)
        self.ran_out |= len(data) < count
        return data


class IpcFile(ArrowTable):
    """A file is mapped, so that one giant uncompressed batch need not be in memory at once."""

    def __init__(self, reader: ByteReader) -> None:
        head = reader.peek(8)
        self.format = "arrow" if head.startswith(_NEXT) else "feather"
        if self.format == "arrow":
            check_header_size(int.from_bytes(head[4:], "little"), reader.name)
        else:
            reader.make_seekable()
        self._map = None
        with reading_arrow(reader.name):
            if reader.can_seek:
                self._map = reader.mapped()
                self._data = pa.BufferReader(pa.py_buffer(self._map))
            else:
                self._data = _Pipe(reader)
            opener = pa.ipc.open_stream if self.format == "arrow" else pa.ipc.open_file
            self._arrow = opener(self._data)
            super().__init__(reader, self._arrow.schema)

    def _check_end(self, last_batch_end: int) -> None:
        """Arrow itself takes a stream that stops between two batches for a whole one."""
        if self._map is None:
            ended, more = not self._data.ran_out, bool(self.reader.peek(1))
        else:
            at = self._data.tell()
            ended, more = (
                at > last_batch_end and self._map[at - 8 : at] == _END,
                at < len(self._map),
            )
        if not ended:
            raise MepError(
                f"{self.name}: is cut short: the Arrow stream has no end marker. Check the command "
                "that wrote it, and that it closes its writer."
            )
        if more:
            raise MepError(
                f"{self.name}: has more data after the end of the Arrow stream. Write one stream, "
                "or save each to its own file in one folder."
            )

    def batches(self, plan: ReadPlan) -> Iterator[Batch]:
        with reading_arrow(self.name):
            is_stream, batches = self.format == "arrow", self._arrow
            if not is_stream:
                batches = map(self._arrow.get_batch, range(self._arrow.num_record_batches))
            position = self._data.tell() if self._map else 0
            for batch in batches:
                position = self._data.tell() if self._map else 0
                batch.validate(full=True)
                for part in self.slices(batch, plan):
                    yield part
                    if self._map:
                        self._map.madvise(mmap.MADV_DONTNEED)
            if is_stream:
                self._check_end(position)


class _Collector:
    """Gathers what Arrow writes for one call, so that the writer can decide what to pass on."""

    closed = False

    def __init__(self) -> None:
        self.parts: list[memoryview] = []

    def write(self, data: bytes) -> None:
        self.parts.append(memoryview(data))


class _IpcWriter(Writer):
    carry = "columns"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._batches = OutputBatches(layout, self._storable)
        self.notes = self._batches.notes
        self._output = _Collector()
        self._writer = self._open(self._batches.schema)
        self._sent_ahead = 0

    def _storable(self, kind: pa.DataType) -> pa.DataType:
        return kind

    def _open(self, schema: pa.Schema) -> pa.ipc.RecordBatchStreamWriter:
        return pa.ipc.new_stream(self._output, schema)

    def _pass_on(self) -> None:
        parts, self._output.parts = self._output.parts, []
        for part in parts:
            skipped = min(self._sent_ahead, len(part))
            self._sent_ahead -= skipped
            self.sink.write(part[skipped:])

    def write(self, blocks: Sequence[Block]) -> None:
        self._writer.write_batch(self._batches.batch(blocks))
        self._pass_on()

    def finish(self) -> None:
        self._writer.close()
        self._pass_on()


class StreamWriter(_IpcWriter):
    def write(self, blocks: Sequence[Block]) -> None:
        super().write(blocks)
        # With the next message begun, readers see an error if we stop here, even if we are killed.
        self._sent_ahead = self.sink.write(_NEXT)


class FileWriter(_IpcWriter):
    """The file format allows a column one dictionary, which may only grow."""

    def _storable(self, kind: pa.DataType) -> pa.DataType:
        """polars cannot read one that grows. Only Feather's and pandas' start out whole."""
        file = self.layout.file
        if file.format == "feather" or not isinstance(file, ArrowTable):
            return kind
        kind = without_views(kind)
        is_whole = "pandas" in file.metadata
        return kind.value_type if pa.types.is_dictionary(kind) and not is_whole else kind

    def _open(self, schema: pa.Schema) -> pa.ipc.RecordBatchStreamWriter:
        self._dictionaries: dict[int, pa.Array] = {}
        options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
        return pa.ipc.new_file(self._output, schema, options=options)

    def write(self, blocks: Sequence[Block]) -> None:
        batch = self._batches.batch(blocks)
        for index, field in enumerate(batch.schema):
            if pa.types.is_dictionary(field.type) and self.layout.file.format != "feather":
                column = batch.column(index)
                if index in self._dictionaries:
                    both = pa.chunked_array([self._dictionaries[index], column])
                    column = both.unify_dictionaries().chunk(1)
                self._dictionaries[index] = column.slice(0, 1)
                batch = batch.set_column(index, field, column)
        self._writer.write_batch(batch)
        self._pass_on()
