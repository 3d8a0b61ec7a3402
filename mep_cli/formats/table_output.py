"""Which columns an output table has, and its rows as Arrow batches."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from mep_cli.formats import arrow_values as arrow
from mep_cli.formats.arrow_table import ArrowTable
from mep_cli.formats.base import Layout
from mep_cli.formats.blocks import Block
from mep_cli.formats.table import Columns, Table
from mep_cli.rules.dtypes import BFLOAT16, FLOAT32
from mep_cli.rules.errors import MepError


@dataclass(frozen=True)
class Slot:
    """An output column: a carried one, one class of the results, or all of them as a list."""

    name: str
    origin: int | None = None  # The input column that it carries or replaces.
    carried: bool = False
    position: int | None = None  # The class.


def plan(layout: Layout) -> tuple[Table | None, list[Slot]]:
    """The table whose columns are carried, if any, and the output's columns in order."""
    source = layout.source
    if not isinstance(source, Columns):
        return None, [Slot(layout.added_name or "target")]
    table = source.file
    table.carries = True
    slots = [Slot(name, column, carried=True) for column, name in enumerate(table.names)]
    first, *others = source.columns
    if layout.added_name is None and others and layout.like_source:
        for position, column in enumerate(source.columns):
            slots[column] = Slot(table.names[column], column, position=position)
        return table, slots
    if layout.added_name is None and not others:
        slots[first] = Slot(table.names[first], first)
        return table, slots
    added = Slot(layout.added_name or "target")
    if layout.added_name is None:
        replaced = set(source.columns)
        slots = [slot for slot in slots if slot.origin not in replaced]
    if any(slot.name == added.name for slot in slots):
        raise MepError(
            f"{table.name}: already has a column {added.name!r}. Give the results a new name."
        )
    return table, [*slots, added]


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


class ArrowRows:
    """Turns blocks of results into record batches of `schema`."""

    def __init__(
        self, layout: Layout, storable: Callable[[pa.DataType], pa.DataType] = lambda kind: kind
    ) -> None:
        """`storable` gives the type in which the format can carry a column."""
        self.table, self.slots = plan(layout)
        self.notes = []
        self._dtype = layout.dtype
        if layout.dtype == BFLOAT16:
            self._dtype = FLOAT32
            self.notes.append(
                "Arrow has no bfloat16, so the values are stored as float32, exactly. "
                "Verify them with --dtype bfloat16."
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

    def _list_encoding(self, layout: Layout, leaf: pa.DataType) -> arrow.Encoding:
        source = layout.source
        one_column = isinstance(source, Columns) and len(source.columns) == 1
        if isinstance(self.table, ArrowTable) and one_column and layout.like_source:
            assert isinstance(source, Columns)
            return self.table.encoding(source.columns[0]).with_leaf(leaf)
        inner = layout.shape[1:] or layout.shape
        return arrow.Encoding(pa.field("", arrow.nested_type(inner, leaf)), "", inner, flat=False)

    def batch(self, block: Block) -> pa.RecordBatch:
        block = replace(block, values=block.values.astype(self._dtype, copy=False))
        arrays, classes = [], None
        for slot, kind in zip(self.slots, self.schema.types, strict=True):
            if slot.carried:
                column = block.batch.carried(slot.origin)
                if column.type != kind:
                    column = column.cast(arrow.without_views(column.type)).cast(kind)
                arrays.append(column)
            elif slot.position is None:
                arrays.append(self._encoding.encode(block))
            else:
                if classes is None:
                    classes = block.values.reshape(block.records, -1).T.copy()
                null = (
                    None if block.missing is None else block.missing[slot.position :: len(classes)]
                )
                arrays.append(arrow.from_numpy(classes[slot.position], null))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)
