"""What the writers of text have in common."""

import json
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mep_cli.formats.arrow.table import ArrowTable
from mep_cli.formats.arrow.types import (
    storage_of,
)
from mep_cli.formats.blocks import Block
from mep_cli.formats.interface import Carry, Layout, Sink, Writer
from mep_cli.formats.tables.output_columns import Filled, OutputColumns, Slot
from mep_cli.formats.text.printing import end_to_end, plain
from mep_cli.formats.text.spans import Cells
from mep_cli.rules.dtypes import FLOAT64
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note


class TextWriter(Writer):
    carry: Carry = "columns"
    goes_by_name = True

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self.columns = OutputColumns(layout, self.goes_by_name)
        self.notes += self.columns.notes
        self.table, self.slots = self.columns.table, self.columns.slots
        if isinstance(self.table, ArrowTable) and self.table.has_unstored_index:
            self.notes.append(Note("pandas' RangeIndex is no column, so text leaves it out."))
        if layout.main.dtype != FLOAT64:
            self.notes.append(
                Note(
                    "Text reads back as float64; verify it against scores with "
                    f"--dtype {layout.main.dtype}."
                )
            )

    @abstractmethod
    def pieces(self, filled: Filled) -> pa.Array:
        """Strings that, end to end, are the lines of the items."""

    @abstractmethod
    def values(self, block: Block) -> pa.Array:
        """A cell for each value."""

    @abstractmethod
    def cells(self, filled: Filled, slot: Slot) -> pa.Array:
        """A cell for each item."""

    def all_cells(self, filled: Filled) -> Cells:
        """Those of every slot, item by item.

        They go in one pool, and one index puts them in order: a call for each class would be slow
        on a wide table.
        """
        count, classes = filled.blocks[0].length, self.columns.class_places
        pool = [self.values(filled.blocks[0])] if classes else []
        order = np.empty((count, len(self.slots)), np.int64)
        start = count * len(classes)
        order[:, classes] = np.arange(start).reshape(count, len(classes))
        for index in sorted(set(range(len(self.slots))) - set(classes)):
            pool.append(self.cells(filled, self.slots[index]))
            order[:, index], start = np.arange(start, start + count), start + count
        return Cells(pa.concat_arrays(pool), order.reshape(-1))

    def write(self, blocks: Sequence[Block]) -> None:
        self.sink.write(self.encoded(end_to_end(self.pieces(self.columns.filled(blocks)))))

    def encoded(self, text: memoryview) -> bytes | memoryview:
        """The bytes to write for UTF-8 `text`."""
        return text

    def cells_of(self, column: pa.Array, name: str, as_json: bool) -> Sequence[str | None]:
        """A typed column as text; None for null."""
        kind = storage_of(column.type)
        try:
            if pa.types.is_temporal(kind):
                column = column.cast(pa.string())
            values = column.to_pylist()
            if as_json or pa.types.is_nested(kind):
                return [
                    None if v is None else json.dumps(v, default=plain, ensure_ascii=False)
                    for v in values
                ]
            return [None if value is None else plain(value) for value in values]
        except (ValueError, pa.ArrowException):
            raise MepError(
                f"{self.sink.name}: text cannot hold column {name!r} ({column.type}). "
                "Write Parquet or Arrow instead."
            ) from None
