"""Parquet."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mep_cli.files import lists
from mep_cli.files.bytes import ByteReader
from mep_cli.files.file import BATCH_BYTES, WIDE, File, Outline, Sink, Writer, reading_arrow
from mep_cli.files.output import FooterGuard
from mep_cli.files.tables import batching, typed
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import Hints
from mep_cli.rules.limits import check_classes, check_header_size

ROW_GROUP_BYTES = 32 * 2**20
# What one read may swell to, if its lines are as unlike the average as they can be.
_WORST_READ_BYTES = 32 * 2**20
# Where the metadata puts no such bound on a read, it takes no more lines than this.
_CAUTIOUS_LINES = 512
_PAGE_BYTES = 2**17
_CODECS = {"UNCOMPRESSED": "none", "GZIP": "gzip", "BROTLI": "brotli", "ZSTD": "zstd", "LZ4": "lz4"}


def _leaf_count(kind: pa.DataType) -> int:
    kind = typed.storage_of(kind)
    return sum(_leaf_count(kind.field(i).type) for i in range(kind.num_fields)) or 1


def _leaves_of(schema: pa.Schema) -> list[range]:
    """For each field, the numbers of the Parquet columns that store it."""
    ends = list(accumulate(map(_leaf_count, schema.types)))
    return list(map(range, [0, *ends], ends))


def _innermost(array: pa.Array) -> pa.Array:
    """The values of an array that has one leaf, or their dictionary."""
    if isinstance(array, pa.ExtensionArray):
        return _innermost(array.storage)
    if pa.types.is_dictionary(array.type):
        return array.dictionary
    if array.type.num_fields:
        return _innermost(array.field(0) if pa.types.is_struct(array.type) else array.values)
    return array


def _is_coded(chunk: pq.ColumnChunkMetaData) -> bool:
    return any("DICT" in encoding for encoding in chunk.encodings)


class ParquetFile(File):
    format = "parquet"

    def __init__(self, reader: ByteReader, hints: Hints) -> None:
        super().__init__(reader, hints)
        reader.make_seekable()
        last = reader.bytes_at(max(0, (reader.size or 0) - 8), 8)
        # A footer grows with columns times row groups, so a large file may have a large one.
        size = int.from_bytes(last[:4], "little")
        if last.endswith(b"PAR1") and 2 * size > (reader.size or 0):
            check_header_size(size, self.name, "footer")
        with reading_arrow(self.name):
            self.footer = footer = pq.read_metadata(reader.raw)
            self._groups = range(footer.num_row_groups)
            self._file = self._open(coerce_int96_timestamp_unit=self._int96_unit())
            schema = self._file.schema_arrow
            # pyarrow leaves out the footer's own metadata if the file also has an Arrow schema.
            noted = {k: v for k, v in (footer.metadata or {}).items() if k != b"ARROW:schema"}
            self.schema = schema.with_metadata(noted | (schema.metadata or {}))
            self.names = self.schema.names
        self.lines, self.leaves = footer.num_rows, _leaves_of(self.schema)

    def _open(self, **options: Any) -> pq.ParquetReader:
        """This reader takes leaves by number. pq.ParquetFile takes a dot in a name for a field."""
        file = pq.ParquetReader()
        # Both settings of buffers keep one giant row group out of memory. Each leaf has a buffer.
        file.open(
            self.reader.raw,
            metadata=self.footer,
            pre_buffer=False,
            buffer_size=max(2**12, min(2**20, 2**25 // max(1, self.footer.num_columns))),
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
            **options,
        )
        return file

    def _one_leaf(
        self, leaf: int, groups: Sequence[int], lines: int, **options: Any
    ) -> Iterator[pa.Array]:
        for batch in self._open(**options).iter_batches(lines, groups, [leaf], use_threads=False):
            yield _innermost(batch.column(0))

    def _instants(self, leaf: int, unit: str) -> Iterator[np.ndarray]:
        for array in self._one_leaf(leaf, self._groups, 2**16, coerce_int96_timestamp_unit=unit):
            yield lists.to_numpy(array.view(pa.int64()))

    def _int96_unit(self) -> str:
        """INT96 has nanoseconds and any year, and a type of Arrow's has one or the other."""
        has_nanoseconds = has_far_years = False
        for leaf, stored in enumerate(self.footer.schema):
            if stored.physical_type != "INT96":
                continue
            for us, ns in zip(self._instants(leaf, "us"), self._instants(leaf, "ns"), strict=True):
                has_nanoseconds |= bool((us * 1000 != ns).any())  # Both wrap around alike.
                has_far_years |= bool((np.abs(us) >= 2**63 // 1000).any())
        if has_nanoseconds and has_far_years:
            raise MepError(
                f"{self.name}: its INT96 timestamps have both nanoseconds and years outside "
                "1678 to 2261, and no Arrow type holds both. Save them as microseconds."
            )
        return "ns" if has_nanoseconds else "us"

    def _longest_repeated(self, group: int, leaf: int) -> int | None:
        """The longest string in a leaf's dictionary. None if pyarrow cannot show that."""
        try:
            for words in self._one_leaf(leaf, [group], _CAUTIOUS_LINES, read_dictionary=[leaf]):
                if len(words) > words.null_count:
                    offsets = words.cast(pa.large_binary()).buffers()[1]
                    return int(np.diff(np.frombuffer(offsets, np.int64, len(words) + 1)).max())
        except (pa.ArrowException, OSError):  # Damage is reported when the lines are read.
            return None
        return 0

    def _lines_per_read(self, group: int, leaves: Sequence[int], asked: int | None) -> int:
        """How many can be decoded at once. A few bytes can stand for more than memory holds."""
        metadata = self.footer.row_group(group)
        lines, chunks = max(1, metadata.num_rows), {leaf: metadata.column(leaf) for leaf in leaves}
        sizes = [max(4 * c.num_values, c.total_uncompressed_size) for c in chunks.values()]
        total = sum(sizes)
        # Each leaf is then a page or so, which a read of any of its lines would hold twice over.
        is_short = len(leaves) > WIDE and max(sizes) <= _PAGE_BYTES
        step = lines if is_short else asked or batching.lines_per_batch(total / lines, len(leaves))
        for leaf, chunk in chunks.items():
            values, is_string = chunk.num_values, chunk.physical_type == "BYTE_ARRAY"
            if values > lines and self.footer.schema.column(leaf).max_repetition_level == 1:
                check_classes(values // lines, f"{self.name}:{chunk.path_in_schema.split('.')[0]}")
            if not is_short and total > _WORST_READ_BYTES and (is_string or values % lines):
                step = min(step, _CAUTIOUS_LINES)  # The long lines may all lie together.
            if not is_string or values * chunk.total_uncompressed_size < _WORST_READ_BYTES:
                continue
            # A string that is repeated takes next to no room in the file.
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                step = min(step, _CAUTIOUS_LINES)
            elif chunk.has_dictionary_page or _is_coded(chunk):
                longest = self._longest_repeated(group, leaf)
                worst = max(1, (longest or 0) * values // lines)
                step = min(step, _CAUTIOUS_LINES if longest is None else _WORST_READ_BYTES // worst)
        return max(1, min(step, 2**31 - 1))

    def _read(self, places: Sequence[int], lines: int | None) -> Iterator[pa.RecordBatch]:
        leaves = [leaf for place in places for leaf in self.leaves[place]]
        for group in self._groups:
            step = self._lines_per_read(group, leaves, lines)
            if len(places) > WIDE and step >= self.footer.row_group(group).num_rows:
                yield from self._in_strips(group, places)
            else:
                yield from self._file.iter_batches(step, [group], leaves, use_threads=False)

    def _in_strips(self, group: int, places: Sequence[int]) -> list[pa.RecordBatch]:
        """A whole row group, without pyarrow's buffers for thousands of columns at once."""
        columns = []
        for start in range(0, len(places), WIDE):
            leaves = [leaf for place in places[start:][:WIDE] for leaf in self.leaves[place]]
            columns += self._file.read_row_group(group, leaves, use_threads=False).columns
        schema = pa.schema(map(self.schema.field, places))
        return list(pa.Table.from_arrays(columns, schema=schema).to_batches())

    def sample(self, place: int) -> pa.Array:
        """The first that are not all null, however far down they lie."""
        sample = pa.nulls(0)
        with reading_arrow(self.name):
            for batch in self._read([place], 64):
                if (sample := batch.column(0)).null_count < len(sample):
                    break
        return sample

    def batches(
        self, places: Sequence[int], lines: int | None, axes: int = 1
    ) -> Iterator[pa.RecordBatch]:
        seen = 0
        with reading_arrow(self.name):
            for batch in batching.with_small_ones_joined(self._read(places, lines)):
                seen += batch.num_rows
                yield from batching.split(batch, lines)
        if seen != self.lines:
            raise MepError(
                f"{self.name}: is damaged: it holds {seen:,} rows but claims {self.lines:,}. "
                "Copy or save it again."
            )


def _leaf_paths(schema: pa.Schema) -> list[str]:
    """The names by which the writer's options know each Parquet column, as a.list.element."""
    if not any(typed.storage_of(kind).num_fields for kind in schema.types):
        return list(schema.names)
    empty = pa.BufferOutputStream()
    pq.ParquetWriter(empty, schema, store_schema=False).close()
    return [leaf.path for leaf in pq.read_metadata(pa.BufferReader(empty.getvalue())).schema]


def _storage_options(schema: pa.Schema, outline: Outline) -> dict[str, Any]:
    """A carried column is stored as it was. Results take the codec of their scores, and have no
    dictionary or statistics, which would only slow them down."""
    origin, paths, results = outline.origin, _leaf_paths(schema), set(outline.results)
    carried = {
        place: [paths[leaf] for leaf in leaves]
        for index, (place, leaves) in enumerate(
            zip(outline.places, _leaves_of(schema), strict=True)
        )
        if place is not None and index not in results
    }
    carried_paths = [path for own in carried.values() for path in own]
    if not (isinstance(origin, ParquetFile) and origin.lines):
        return {"use_dictionary": carried_paths, "write_statistics": carried_paths}

    group = origin.footer.row_group(0)
    first = min(origin.roles, key=lambda column: origin.roles[column] != "scores")
    of_scores = group.column(origin.leaves[first.place][0])
    before = {
        path: group.column(leaf)
        for place, own in carried.items()
        for path, leaf in zip(own, origin.leaves[place], strict=True)
    }
    codecs = {path: before.get(path, of_scores).compression for path in paths}
    return {
        "compression": {path: _CODECS.get(codec, "snappy") for path, codec in codecs.items()},
        "use_dictionary": [
            path
            for path, old in before.items()
            if old.physical_type == "BYTE_ARRAY" or _is_coded(old)
        ],
        "write_statistics": carried_paths,
        "write_page_index": of_scores.has_offset_index,
    }


class ParquetWriter(Writer):
    def __init__(self, sink: Sink, outline: Outline) -> None:
        super().__init__(sink, outline)
        self._schema = typed.with_types(outline.schema, typed.without_views)
        self._guard = FooterGuard(sink)
        # A wide table has a few small writes for each column.
        self._buffer = pa.BufferedOutputStream(pa.PythonFile(self._guard, "w"), 2**18)
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        kinds = self._schema.types
        # `nbytes` is slow on thousands of columns, and those of floats need no look.
        self._others = [i for i, kind in enumerate(kinds) if not pa.types.is_floating(kind)]
        self._float_bytes = sum(kind.byte_width for kind in kinds if pa.types.is_floating(kind))
        with self._guard:
            try:
                options = _storage_options(self._schema, outline)
                self._writer = pq.ParquetWriter(self._buffer, self._schema, **options)
            except pa.ArrowException as error:
                raise MepError(
                    f"{sink.name}: Parquet cannot hold a column ({error}). Write Arrow instead."
                ) from None
            self._buffer.flush()  # A stream that failed while it was empty would pass for no rows.

    def write(self, batch: pa.RecordBatch) -> None:
        batch = typed.cast_batch(batch, self._schema)
        self._pending.append(batch)
        self._pending_bytes += batch.select(self._others).nbytes + len(batch) * self._float_bytes
        if self._pending_bytes >= ROW_GROUP_BYTES or len(self._pending) >= 4096:
            self._flush()
        if self._pending_bytes > BATCH_BYTES and self._is_ragged(batch):
            # Such rows free memory in pieces of ever new sizes, which both allocators would keep.
            for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
                pool.release_unused()

    def _is_ragged(self, batch: pa.RecordBatch) -> bool:
        results = (batch.column(index) for index in self.outline.results[:1])
        return any(lists.is_list(a.type) and np.ptp(lists.lengths_of(a)) for a in results)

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
