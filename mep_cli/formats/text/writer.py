"""What the writers of text have in common."""

import json
from abc import abstractmethod
from collections.abc import Sequence

import pyarrow as pa

from mep_cli.formats.arrow.table import ArrowTable
from mep_cli.formats.arrow.types import (
    storage_of,
)
from mep_cli.formats.blocks import Axis, Block
from mep_cli.formats.interface import Carry, Layout, Sink, Writer
from mep_cli.formats.tables.output_columns import Filled, OutputColumns
from mep_cli.formats.text.printing import glue, join_runs, plain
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
    def lines(self, filled: Filled) -> pa.Array:
        """One for each item, without its ending."""

    def write(self, blocks: Sequence[Block]) -> None:
        lines = self.lines(self.columns.filled(blocks))
        whole = glue(join_runs(lines, Axis(1, len(lines)), "\n"), "\n")[0]
        self.sink.write(self.encoded(whole.as_buffer().to_pybytes()))

    def encoded(self, text: bytes) -> bytes:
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
