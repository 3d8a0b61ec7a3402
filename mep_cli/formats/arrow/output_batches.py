"""Results and carried columns as Arrow record batches."""

import json
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from mep_cli.formats.arrow.encoding import Encoding
from mep_cli.formats.arrow.table import ArrowTable
from mep_cli.formats.arrow.types import (
    nested_type,
    without_views,
)
from mep_cli.formats.arrow.values import from_numpy
from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Layout
from mep_cli.formats.tables.output_columns import output_columns
from mep_cli.formats.tables.table import Columns
from mep_cli.rules.dtypes import BFLOAT16, FLOAT32
from mep_cli.rules.notes import Note


def _without_stale_types(
    metadata: dict[bytes, bytes], changed: set[str], renamed: bool
) -> dict[bytes, bytes]:
    """pandas and Hugging Face note each column's type, and would cast ours back to it."""
    metadata = {key: value for key, value in metadata.items() if key != b"huggingface"}
    metadata.pop(b"org.apache.spark.sql.parquet.row.metadata", None)
    try:
        notes = json.loads(metadata.pop(b"pandas"))
        notes["columns"] = [c for c in notes["columns"] if c.get("field_name") not in changed]
        if renamed:  # A new name need not be an integer or a tuple, as the old ones may be.
            notes["column_indexes"] = []
    except (KeyError, ValueError, TypeError, AttributeError):
        return metadata
    return {**metadata, b"pandas": json.dumps(notes).encode()}


class OutputBatches:
    """Turns blocks of results into record batches of `schema`."""

    def __init__(
        self, layout: Layout, storable: Callable[[pa.DataType], pa.DataType] = lambda kind: kind
    ) -> None:
        """`storable` gives the type in which the format can carry a column."""
        self.table, self.slots = output_columns(layout)
        self.notes: list[Note] = []
        self._dtype = layout.dtype
        if layout.dtype == BFLOAT16:
            self._dtype = FLOAT32
            self.notes.append(
                Note(
                    "Arrow has no bfloat16, so the values are stored as float32, exactly. "
                    "Verify them with --dtype bfloat16."
                )
            )
        leaf = pa.from_numpy_dtype(self._dtype)
        self._encoding = self._list_encoding(layout, leaf)
        fields = []
        for slot in self.slots:
            if self.table and slot.carried and slot.origin is not None:
                field = self.table.carried_field(slot.origin)
                fields.append(field.with_type(storable(field.type)))
            elif slot.position is None:
                fields.append(self._encoding.field.with_name(slot.name))
            else:
                fields.append(pa.field(slot.name, leaf))
        metadata = self.table.schema_metadata() if self.table else {}
        if isinstance(self.table, ArrowTable):
            before, after = ({f.name: f.type for f in side} for side in (self.table.schema, fields))
            if changed := {n for n in before | after if before.get(n) != after.get(n)}:
                metadata = _without_stale_types(
                    metadata, changed, not after.keys() <= before.keys()
                )
        ours = {key.encode(): value.encode() for key, value in layout.metadata.items()}
        self.schema = pa.schema(fields, metadata | ours or None)

    def _list_encoding(self, layout: Layout, leaf: pa.DataType) -> Encoding:
        scores = layout.scores
        one_column = isinstance(scores, Columns) and len(scores.columns) == 1
        if isinstance(self.table, ArrowTable) and one_column and layout.like_scores:
            assert isinstance(scores, Columns)
            return self.table.encoding(scores.columns[0]).with_leaf(leaf)
        inner = layout.shape[1:] or layout.shape
        return Encoding(pa.field("", nested_type(inner, leaf)), "", inner, flat=False)

    def batch(self, block: Block) -> pa.RecordBatch:
        block = replace(block, values=block.values.astype(self._dtype, copy=False))
        arrays, classes = [], None
        for slot, kind in zip(self.slots, self.schema.types, strict=True):
            if slot.carried:
                column = block.batch.carried(slot.origin)
                if column.type != kind:
                    column = column.cast(without_views(column.type)).cast(kind)
                arrays.append(column)
            elif slot.position is None:
                arrays.append(self._encoding.encode(block))
            else:
                if classes is None:
                    classes = block.values.reshape(block.length, -1).T.copy()
                null = (
                    None if block.missing is None else block.missing[slot.position :: len(classes)]
                )
                arrays.append(from_numpy(classes[slot.position], null))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)
