"""Results and carried columns as cells of text."""

import json
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.table import ArrowTable
from mep_cli.formats.arrow.types import (
    storage_of,
)
from mep_cli.formats.arrow.values import from_numpy, leaf_values
from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.formats.interface import Carry, Layout, Sink, Writer
from mep_cli.formats.tables.output_columns import output_columns
from mep_cli.formats.text.cells import strings
from mep_cli.rules.dtypes import FLOAT64, cast
from mep_cli.rules.errors import MepError
from mep_cli.rules.notes import Note


def text(value: str) -> pa.Scalar:
    return strings([value])[0]


def glue(*parts: pa.Array | str, between: str = "") -> pa.Array:
    arrays = (text(part) if isinstance(part, str) else part for part in parts)
    return pc.binary_join_element_wise(*arrays, text(between), null_handling="skip")


def put(cells: pa.Array, where: np.ndarray | None, value: str | pa.Array) -> pa.Array:
    if where is None or not where.any():
        return cells
    return pc.if_else(from_numpy(where), text(value) if isinstance(value, str) else value, cells)


def digits(block: Block, null: str, as_json: bool) -> pa.Array:
    """Each value's float64 digits. The shorter ones of a float32 could break the margin."""
    values = cast(block.values, FLOAT64)
    cells = from_numpy(values).cast(pa.large_string())
    with np.errstate(invalid="ignore"):
        whole = np.isfinite(values) & (values == np.floor(values))
    if whole.any():  # Without a point, a reader would take the column for integers.
        cells = put(
            cells, whole & ~leaf_values(pc.match_substring(cells, "e"))[0], glue(cells, ".0")
        )
    if as_json:
        cells = put(put(cells, values == np.inf, "Infinity"), values == -np.inf, "-Infinity")
        cells = put(cells, np.isnan(values), "NaN")
    return put(cells, block.missing, null)


def join_runs(cells: pa.Array, axis: Axis, between: str) -> pa.Array:
    """One text for each list of the axis."""
    offsets = from_numpy(offsets_of(axis.lengths))
    return pc.binary_join(pa.LargeListArray.from_arrays(offsets, cells), text(between))


def list_cells(block: Block) -> pa.Array:
    """Each item as a JSON list."""
    cells = digits(block, "null", as_json=True)
    for axis in reversed(block.axes):
        cells = put(glue("[", join_runs(cells, axis, ", "), "]"), axis.null, "null")
    return cells


def _plain(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


class TextWriter(Writer):
    carry: Carry = "columns"

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        self.table, self.slots = output_columns(layout)
        if isinstance(self.table, ArrowTable) and self.table.has_unstored_index:
            self.notes.append(Note("pandas' RangeIndex is no column, so text leaves it out."))
        if layout.dtype != FLOAT64:
            self.notes.append(
                Note(
                    "Text reads back as float64; verify it against scores with "
                    f"--dtype {layout.dtype}."
                )
            )

    @abstractmethod
    def lines(self, block: Block) -> pa.Array:
        """One for each item, without its ending."""

    def write(self, block: Block) -> None:
        lines = self.lines(block)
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
                    None if v is None else json.dumps(v, default=_plain, ensure_ascii=False)
                    for v in values
                ]
            return [None if value is None else _plain(value) for value in values]
        except (ValueError, pa.ArrowException):
            raise MepError(
                f"{self.sink.name}: text cannot hold column {name!r} ({column.type}). "
                "Write Parquet or Arrow instead."
            ) from None
