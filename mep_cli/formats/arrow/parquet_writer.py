"""Writes Parquet."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mep_cli.formats.arrow.output_batches import OutputBatches
from mep_cli.formats.arrow.parquet import ParquetFile, leaves_of
from mep_cli.formats.arrow.types import without_views
from mep_cli.formats.blocks import Block
from mep_cli.formats.file_objects import FooterGuard
from mep_cli.formats.interface import CHUNK_BYTES, Layout, Sink, Writer
from mep_cli.formats.tables.columns import Columns
from mep_cli.formats.tables.table import whole_column
from mep_cli.rules.errors import MepError

_ROW_GROUP_BYTES = 32 * 2**20
_BUFFER_BYTES = 2**18
_CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}


def _leaf_paths(schema: pa.Schema) -> list[str]:
    """The names by which the writer's options know each Parquet column, as a.list.element."""
    if not any(kind.num_fields or isinstance(kind, pa.BaseExtensionType) for kind in schema.types):
        return list(schema.names)
    empty = pa.BufferOutputStream()
    pq.ParquetWriter(empty, schema, store_schema=False).close()
    return [leaf.path for leaf in pq.read_metadata(pa.BufferReader(empty.getvalue())).schema]


def _storage_options(batches: OutputBatches, layout: Layout) -> dict[str, Any]:
    """A carried column is stored as it was. Results take the codec of their scores, and have no
    dictionary or statistics, which would only slow them down."""
    file, scores, paths = layout.file, layout.main.origin, _leaf_paths(batches.schema)
    carried = [
        (slot.origin, leaves)
        for slot, leaves in zip(batches.columns.slots, leaves_of(batches.schema), strict=True)
        if slot.part is None and slot.origin is not None
    ]
    carried_paths = [paths[leaf] for _, leaves in carried for leaf in leaves]
    if not (isinstance(file, ParquetFile) and isinstance(scores, Columns) and file.rows):
        return {"use_dictionary": carried_paths, "write_statistics": carried_paths}

    group = file.footer.row_group(0)
    of_scores = group.column(file.leaves[whole_column(scores.columns[0])][0])
    before = {
        paths[leaf]: group.column(old)
        for origin, leaves in carried
        for leaf, old in zip(leaves, file.leaves[origin], strict=True)
    }
    codecs = {path: before.get(path, of_scores).compression for path in paths}
    return {
        "compression": {path: _CODECS.get(codec, "snappy") for path, codec in codecs.items()},
        "use_dictionary": [
            path
            for path, chunk in before.items()
            if chunk.physical_type == "BYTE_ARRAY" or any("DICT" in e for e in chunk.encodings)
        ],
        "write_statistics": carried_paths,
        "write_page_index": of_scores.has_offset_index,
    }


class ParquetWriter(Writer):
    carry = "columns"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._batches = OutputBatches(layout, without_views)
        self.notes = self._batches.notes
        self._guard = FooterGuard(sink)
        # A wide table has a few small writes for each column.
        self._buffer = pa.BufferedOutputStream(pa.PythonFile(self._guard, "w"), _BUFFER_BYTES)
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        with self._guard:
            try:
                options = _storage_options(self._batches, layout)
                self._writer = pq.ParquetWriter(self._buffer, self._batches.schema, **options)
            except pa.ArrowException as error:
                raise MepError(
                    f"{sink.name}: Parquet cannot hold a column ({error}). Write Arrow instead."
                ) from None
            self._buffer.flush()  # A stream that failed while it was empty would pass for no rows.

    def write(self, blocks: Sequence[Block]) -> None:
        self._pending.append(self._batches.batch(blocks))
        self._pending_bytes += self._batches.bytes_in(self._pending[-1])
        if self._pending_bytes >= _ROW_GROUP_BYTES or len(self._pending) >= 4096:
            self._flush()
        if (
            blocks[0].axes
            and blocks[0].axes[-1].width is None
            and self._pending_bytes > CHUNK_BYTES
        ):
            # Ragged rows free blocks of ever new sizes, which both allocators would keep.
            for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
                pool.release_unused()

    def _flush(self) -> None:
        if self._pending:
            with self._guard:
                self._writer.write_table(pa.Table.from_batches(self._pending))
                self._buffer.flush()
        self._pending, self._pending_bytes = [], 0

    def finish(self) -> None:
        self._flush()
        with self._guard:
            self._writer.close()
            self._buffer.flush()
