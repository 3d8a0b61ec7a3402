"""Writes Arrow IPC: the file format (Feather) and the stream format."""

from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa

from mep_cli.formats.arrow.ipc import IpcFile
from mep_cli.formats.arrow.ipc_headers import NEXT
from mep_cli.formats.arrow.output_batches import OutputBatches
from mep_cli.formats.arrow.table import ArrowTable
from mep_cli.formats.arrow.types import without_views
from mep_cli.formats.blocks import Block
from mep_cli.formats.file_objects import Collector
from mep_cli.formats.interface import Layout, Sink, Writer


class _IpcWriter(Writer):
    carry = "columns"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._batches = OutputBatches(layout, self._storable)
        self.notes = self._batches.notes
        self._output = Collector()
        self._sent_ahead = 0

    def _storable(self, kind: pa.DataType) -> pa.DataType:
        return kind

    def _open(self, codec: str | None) -> pa.ipc.RecordBatchStreamWriter:
        options = pa.ipc.IpcWriteOptions(compression=codec)
        return pa.ipc.new_stream(self._output, self._batches.schema, options=options)

    @cached_property
    def _writer(self) -> pa.ipc.RecordBatchStreamWriter:
        """Not opened before a batch has been read, which shows how the input is compressed."""
        file = self.layout.file
        return self._open(file.codec if isinstance(file, IpcFile) else None)

    def _pass_on(self) -> None:
        for part in self._output.take():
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
        self._sent_ahead = self.sink.write(NEXT)


class FileWriter(_IpcWriter):
    """The file format allows a column one dictionary, which may only grow."""

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._dictionaries: dict[int, pa.Array] = {}

    def _storable(self, kind: pa.DataType) -> pa.DataType:
        """polars cannot read one that grows. Only Feather's and pandas' start out whole."""
        file = self.layout.file
        if file.format == "feather" or not isinstance(file, ArrowTable):
            return kind
        kind = without_views(kind)
        is_whole = "pandas" in file.metadata
        return kind.value_type if pa.types.is_dictionary(kind) and not is_whole else kind

    def _open(self, codec: str | None) -> pa.ipc.RecordBatchStreamWriter:
        options = pa.ipc.IpcWriteOptions(compression=codec, emit_dictionary_deltas=True)
        return pa.ipc.new_file(self._output, self._batches.schema, options=options)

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
