"""Results and carried columns as Arrow record batches."""

from collections.abc import Callable, Sequence
from functools import cached_property

import pyarrow as pa

from mep_cli.formats.arrow.encoding import Encoding
from mep_cli.formats.arrow.table import ArrowTable
from mep_cli.formats.arrow.type_notes import with_notes_updated
from mep_cli.formats.arrow.types import (
    nested_type,
    stored_leaf,
    without_views,
)
from mep_cli.formats.arrow.values import from_block
from mep_cli.formats.blocks import Block, transposed
from mep_cli.formats.interface import Layout
from mep_cli.formats.tables.columns import Columns
from mep_cli.formats.tables.output_columns import Filled, OutputColumns, Part
from mep_cli.rules.dtypes import is_bfloat16
from mep_cli.rules.notes import Note


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


class OutputBatches:
    """Turns blocks of results into record batches of `schema`."""

    def __init__(
        self, layout: Layout, storable: Callable[[pa.DataType], pa.DataType] = lambda kind: kind
    ) -> None:
        """`storable` gives the type in which the format can carry a column."""
        self.columns = OutputColumns(layout)
        table, slots = self.columns.table, self.columns.slots
        if not isinstance(table, ArrowTable):
            self.columns.refuse_fields()
        self.notes = list(self.columns.notes)
        if is_bfloat16(layout.main.dtype):
            self.notes.append(
                Note(
                    "Arrow has no bfloat16, so the values are stored as float32, exactly. "
                    "Verify them with --dtype bfloat16."
                )
            )
        self._encodings = {slot.part: self._encoding(slot.part) for slot in slots if slot.part}
        fields, changed_fields = [], self.columns.changed_fields()
        for slot in slots:
            if slot.part:
                fields.append(self._encodings[slot.part].field.with_name(slot.name))
            elif table and slot.origin is not None:
                field = table.carried_field(slot.origin, changed_fields)
                fields.append(field.with_type(storable(field.type)).with_name(slot.name))
        merged = layout.metadata_over(table.metadata if table else {}, self.columns.main_name)
        metadata = {_bytes(key): _bytes(value) for key, value in merged.items()}
        self.schema = pa.schema(fields, metadata)
        if isinstance(table, ArrowTable):
            self.schema = with_notes_updated(self.schema, table.schema)

    def _encoding(self, part: Part) -> Encoding:
        """A result gets the type of the column that it was made from, if there is just one."""
        result = self.columns.results[part.result]
        origin, shape = result.origin, result.item_shape
        is_one_column = part.position is not None or len(origin.keys) == 1
        if isinstance(origin, Columns) and result.is_like_origin and is_one_column:
            position = part.position or 0
            if isinstance(origin.file, ArrowTable):
                return origin.file.result_encoding(origin.columns[position], result.dtype)
            shape = origin.column_shapes[position]
        kind = nested_type(shape, stored_leaf(result.dtype))
        return Encoding(pa.field("", kind), "", shape, flat=False)

    @cached_property
    def _is_one_plain_type(self) -> bool:
        """Whether the targets go back to one column for each class, and those are all alike."""
        kinds = [self.schema.field(place).type for place in self.columns.class_places]
        return (
            bool(kinds) and pa.types.is_floating(kinds[0]) and kinds.count(kinds[0]) == len(kinds)
        )

    def _class_columns(self, block: Block) -> dict[int, pa.Array]:
        """By their places. Slices of one array are much quicker to make than an array each."""
        places, rows = self.columns.class_places, block.length
        if not self._is_one_plain_type or block.missing is not None:
            return {}
        values = transposed(block.values.reshape(rows, len(places))).reshape(-1)
        whole = from_block(Block(values, ()), self.schema.field(places[0]).type)
        return {place: whole.slice(index * rows, rows) for index, place in enumerate(places)}

    def _column(self, filled: Filled, place: int) -> pa.Array:
        slot, kind = self.columns.slots[place], self.schema.field(place).type
        if slot.part:
            return self._encodings[slot.part].encode(filled.block(slot.part))
        assert slot.origin is not None
        column = filled.batch.carried(slot.origin)
        return column if column.type == kind else column.cast(without_views(column.type)).cast(kind)

    def batch(self, blocks: Sequence[Block]) -> pa.RecordBatch:
        filled, classes = self.columns.filled(blocks), self._class_columns(blocks[0])
        arrays = [
            classes[place] if place in classes else self._column(filled, place)
            for place in range(len(self.columns.slots))
        ]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def bytes_in(self, batch: pa.RecordBatch) -> int:
        """As `batch.nbytes`, which is slow on thousands of columns."""
        if not self._is_one_plain_type:
            return int(batch.nbytes)
        classes = self.columns.class_places
        others = batch.select(sorted(set(range(batch.num_columns)) - set(classes)))
        return int(others.nbytes + len(classes) * batch.column(classes[0]).nbytes)
