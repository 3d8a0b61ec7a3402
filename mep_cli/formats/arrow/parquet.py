"""Reads Parquet."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mep_cli.formats.arrow import batching
from mep_cli.formats.arrow.parquet_steps import rows_per_read
from mep_cli.formats.arrow.table import ArrowBatch, ArrowTable, reading_arrow
from mep_cli.formats.arrow.types import storage_of
from mep_cli.formats.arrow.values import leaf_values
from mep_cli.formats.interface import OpenOptions, ReadPlan
from mep_cli.formats.tables.table import Batch, whole_column
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes, check_header_size
from mep_cli.storage.reader import ByteReader

_PEEKED_ROWS = 64
_TIMESTAMPS_AT_ONCE = 2**16


def _leaf_count(kind: pa.DataType) -> int:
    kind = storage_of(kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1


def leaves_of(schema: pa.Schema) -> list[range]:
    """For each field, the numbers of the Parquet columns that store it."""
    leaves: list[range] = []
    for kind in schema.types:
        start = leaves[-1].stop if leaves else 0
        leaves.append(range(start, start + _leaf_count(kind)))
    return leaves


def _check_footer_size(reader: ByteReader) -> None:
    """A footer grows with columns times row groups, so a large file may have a large one."""
    size, last = reader.size or 0, reader.bytes_at(max(0, (reader.size or 0) - 8), 8)
    footer = int.from_bytes(last[:4], "little")
    if last.endswith(b"PAR1") and 2 * footer > size:
        check_header_size(footer, reader.name, "footer")


def _timestamps(array: pa.Array) -> np.ndarray:
    """The integers in an array that has one leaf."""
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return leaf_values(array.view(pa.int64()))[0]


class ParquetFile(ArrowTable):
    format = "parquet"

    def __init__(self, reader: ByteReader, options: OpenOptions) -> None:
        reader.make_seekable()
        _check_footer_size(reader)
        self.reader = reader
        with reading_arrow(reader.name):
            self.footer = footer = pq.read_metadata(reader.raw)
            self._groups = range(footer.num_row_groups)
            self._file = self._open(coerce_int96_timestamp_unit=self._int96_unit())
            schema = self._file.schema_arrow
            # pyarrow leaves out the footer's own metadata if the file also has an Arrow schema.
            noted = {k: v for k, v in (footer.metadata or {}).items() if k != b"ARROW:schema"}
            super().__init__(reader, options, schema.with_metadata(noted | (schema.metadata or {})))
        self.rows = footer.num_rows
        self.leaves = leaves_of(self.schema)

    def _open(self, **options: Any) -> pq.ParquetReader:
        # Both settings are needed to keep one giant row group out of memory. Each column has a
        # buffer of its own.
        buffer = max(2**12, min(2**20, 2**25 // max(1, self.footer.num_columns)))
        # Its reader takes leaves by number. The file would take a dot in a name for a nested field.
        file = pq.ParquetReader()
        file.open(
            self.reader.raw,
            metadata=self.footer,
            pre_buffer=False,
            buffer_size=buffer,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
            **options,
        )
        return file

    def _int96_unit(self) -> str:
        """INT96 has nanoseconds and any year, and a type of Arrow's has one or the other."""
        has_nanoseconds = has_far_years = False
        for leaf, stored in enumerate(self.footer.schema):
            if stored.physical_type != "INT96":
                continue
            micro, nano = (
                self._open(coerce_int96_timestamp_unit=unit).iter_batches(
                    _TIMESTAMPS_AT_ONCE, self._groups, [leaf], use_threads=False
                )
                for unit in ("us", "ns")
            )
            for coarse, fine in zip(micro, nano, strict=True):
                us, ns = _timestamps(coarse.column(0)), _timestamps(fine.column(0))
                has_nanoseconds |= bool((us * 1000 != ns).any())  # Both wrap around alike.
                has_far_years |= bool((np.abs(us) >= 2**63 // 1000).any())
        if has_nanoseconds and has_far_years:
            raise MepError(
                f"{self.reader.name}: its INT96 timestamps have both nanoseconds and years outside "
                "1678 to 2261, and no Arrow type holds both. Save them as microseconds."
            )
        return "ns" if has_nanoseconds else "us"

    def _read_coded(self, group: int, leaf: int, rows: int) -> Iterator[pa.RecordBatch]:
        file = self._open(read_dictionary=[leaf])
        return file.iter_batches(rows, [group], [leaf], use_threads=False)

    def _check_row_lengths(self, leaves: Sequence[int]) -> None:
        """A few bytes can stand for a row that no memory holds."""
        lists = [
            leaf for leaf in leaves if self.footer.schema.column(leaf).max_repetition_level == 1
        ]
        for group in map(self.footer.row_group, self._groups):
            for chunk in map(group.column, lists):
                name = f"{self.name}:{chunk.path_in_schema.split('.')[0]}"
                check_classes(chunk.num_values // max(1, group.num_rows), name)

    def _read(self, leaves: Sequence[int], plan: ReadPlan) -> Iterator[pa.RecordBatch]:
        self._check_row_lengths(leaves)
        for group in self._groups:
            read_coded = partial(self._read_coded, group)
            step = rows_per_read(self.footer.row_group(group), leaves, plan, read_coded)
            yield from self._file.iter_batches(step, [group], leaves, use_threads=False)

    def first_items(self, column: int) -> pa.Array:
        with reading_arrow(self.name):
            for batch in self._read(self.leaves[column], ReadPlan(_PEEKED_ROWS)):
                if batch.column(0).null_count < batch.num_rows:
                    return batch.column(0)
        return pa.nulls(0)

    def batches(self, plan: ReadPlan) -> Iterator[Batch]:
        columns = list(range(len(self.names)))
        if plan.carry(self) == "nothing":
            columns = sorted(set(map(whole_column, self.contents)))
        leaves = [leaf for column in columns for leaf in self.leaves[column]]
        places, seen = {column: place for place, column in enumerate(columns)}, 0
        with reading_arrow(self.name):
            for batch in batching.resized(self._read(leaves, plan), plan):
                seen += batch.num_rows
                yield ArrowBatch(self, batch, places)
        if seen != self.rows:
            raise MepError(
                f"{self.name}: is damaged: it holds {seen:,} rows but claims {self.rows:,}. "
                "Copy or save it again."
            )
