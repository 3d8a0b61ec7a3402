"""Parquet."""

from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq

from mep_cli.formats.arrow.output_batches import OutputBatches
from mep_cli.formats.arrow.table import ArrowBatch, ArrowTable, reading_arrow
from mep_cli.formats.arrow.types import without_views
from mep_cli.formats.blocks import Block
from mep_cli.formats.footer_guard import FooterGuard
from mep_cli.formats.interface import Layout, ReadPlan, Sink, Writer
from mep_cli.formats.tables.table import Batch, Column
from mep_cli.rules.errors import MepError
from mep_cli.storage.reader import ByteReader

_ROW_GROUP_BYTES = 32 * 2**20
_CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}


def _leaves(kind: pa.DataType) -> int:
    """How many Parquet columns store a field of this type."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(i).type) for i in range(kind.num_fields)) or 1


def _whole(column: Column) -> int:
    return column if isinstance(column, int) else column.column


class ParquetFile(ArrowTable):
    format = "parquet"

    def __init__(self, reader: ByteReader) -> None:
        reader.make_seekable()
        with reading_arrow(reader.name):
            metadata = pq.read_metadata(reader.raw)
            # Both settings are needed to keep one giant row group out of memory. Each column has
            # a buffer of its own.
            buffer = max(2**12, min(2**20, 2**25 // max(1, metadata.num_columns)))
            self._file = pq.ParquetFile(
                reader.raw,
                metadata=metadata,
                pre_buffer=False,
                buffer_size=buffer,
                page_checksum_verification=True,
            )
            super().__init__(reader, self._file.schema_arrow)
        self.rows = metadata.num_rows
        self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self._leaves: list[range] = []
        for field in self.schema:
            start = self._leaves[-1].stop if self._leaves else 0
            self._leaves.append(range(start, start + _leaves(field.type)))

    def codec(self) -> str:
        scores = next(column for column, content in self.contents.items() if content == "scores")
        used = (
            self._groups[0].column(self._leaves[_whole(scores)][0]).compression
            if self._groups
            else ""
        )
        return _CODECS.get(used, "snappy")

    def _read(self, leaves: list[int], rows: int) -> Iterator[pa.RecordBatch]:
        # By number, since the public call takes a dot in a name for a nested field.
        return self._file.reader.iter_batches(
            min(rows, 2**31 - 1),
            row_groups=range(len(self._groups)),
            column_indices=leaves,
            use_threads=False,
        )

    def batches(self, plan: ReadPlan) -> Iterator[Batch]:
        columns = list(range(len(self.names)))
        if plan.carry(self) == "nothing":
            columns = sorted(set(map(_whole, self.contents)))
        leaves = [leaf for column in columns for leaf in self._leaves[column]]
        seen = 0
        with reading_arrow(self.name):
            row_bytes = 1.0
            for group in self._groups:
                chunks = map(group.column, leaves)
                total = sum(max(4 * c.num_values, c.total_uncompressed_size) for c in chunks)
                row_bytes = max(row_bytes, total / max(1, group.num_rows))
            stored = self._file.schema
            if any(stored.column(leaf).physical_type == "BYTE_ARRAY" for leaf in leaves):
                # Repeated strings take next to no room in the file, so weigh a few.
                for batch in islice(self._read(leaves, 16), 1):
                    row_bytes = max(
                        row_bytes,
                        sum(c.nbytes for c in batch.columns if not pa.types.is_dictionary(c.type))
                        / 16,
                    )
            for batch in self._read(leaves, plan.items_per_block(row_bytes)):
                seen += batch.num_rows
                if batch.num_rows:
                    yield ArrowBatch(self, dict(zip(columns, batch.columns, strict=True)))
        if seen != self.rows:
            raise MepError(
                f"{self.name}: is damaged: it holds {seen:,} rows but claims {self.rows:,}. "
                "Copy or save it again."
            )


class ParquetWriter(Writer):
    carry = "columns"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self._batches = OutputBatches(layout, without_views)
        self.notes = self._batches.notes
        self._guard = FooterGuard(sink)
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        table = layout.file
        # Dictionaries and statistics only slow the results down.
        carried = [slot.name for slot in self._batches.columns.slots if slot.part is None]
        with self._guard:
            try:
                self._writer = pq.ParquetWriter(
                    self._guard,
                    self._batches.schema,
                    compression=table.codec() if isinstance(table, ParquetFile) else "snappy",
                    use_dictionary=carried,
                    write_statistics=carried,
                )
            except pa.ArrowException as error:
                raise MepError(
                    f"{sink.name}: Parquet cannot hold a column ({error}). Write Arrow instead."
                ) from None

    def write(self, blocks: Sequence[Block]) -> None:
        self._pending.append(self._batches.batch(blocks))
        self._pending_bytes += self._pending[-1].nbytes
        if self._pending_bytes >= _ROW_GROUP_BYTES or len(self._pending) >= 4096:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            with self._guard:
                self._writer.write_table(pa.Table.from_batches(self._pending))
        self._pending, self._pending_bytes = [], 0

    def finish(self) -> None:
        self._flush()
        with self._guard:
            self._writer.close()
