"""Writes CSV, TSV and text with spaces."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.blocks import Axis, Block
from mep_cli.formats.interface import Layout, Sink
from mep_cli.formats.tables.output_columns import Filled, Slot
from mep_cli.formats.text.batch import TextBatch
from mep_cli.formats.text.cells import flags, strings
from mep_cli.formats.text.delimited import DelimitedFile
from mep_cli.formats.text.printing import glue, join_runs, list_cells, put, value_cells
from mep_cli.formats.text.splitting import SPACES
from mep_cli.formats.text.writer import TextWriter
from mep_cli.rules.errors import MepError


class _DelimitedWriter(TextWriter):
    format: str
    delimiter: str
    goes_by_name = False

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        table = self.table
        self.columns.refuse_fields()
        self._dialect = table.dialect if isinstance(table, DelimitedFile) else None
        # A CSV keeps its dialect, so that it opens where its input did.
        self._kept = self._dialect if table and table.format == self.format else None
        if self._kept:
            self.delimiter = self._kept.splitter.delimiter
        self._decimal_comma = self._kept and self._kept.decimal == "comma" and self.delimiter != ","
        self._started = False
        self._bare_width: int | None = None  # If set, each row is a line of plain numbers.

    def encoded(self, text: memoryview) -> bytes | memoryview:
        if isinstance(self.table, DelimitedFile):
            return self.table.lines.as_it_was_encoded(text)
        return text

    def _quoted(self, cells: pa.Array) -> pa.Array:
        special = r'^$|[\s"]' if self.delimiter == SPACES else f'["\r\n{re.escape(self.delimiter)}]'
        needs = flags(pc.match_substring_regex(cells, special))
        if not needs.any():
            return cells
        if self._kept and self._kept.splitter.quote == "none":
            raise MepError(
                f"{self.sink.name}: with --quote none, a cell cannot hold "
                f"{cells[int(needs.argmax())].as_py()[:40]!r}. Write another format."
            )
        return put(cells, needs, glue('"', pc.replace_substring(cells, '"', '""'), '"'))

    def _start(self, block: Block | None) -> None:
        self._started = True
        is_added = not all(result.replaces for result in self.layout.results)
        alone = len(self.slots) == 1 and not is_added and self.slots[0].part is not None
        if alone and block and len(block.axes) == 1 and block.axes[0].null is None:
            self._bare_width = block.axes[0].width if (block.axes[0].width or 0) > 1 else None
        named = (
            (alone and self.layout.main.item_shape)
            or is_added
            or self.table is None
            or self.table.has_header
        )
        if named and not self._bare_width and (block or self.table):
            self.sink.write(self.encoded(memoryview(f"{self._header()}\n".encode())))

    def _header(self) -> str:
        old = self._dialect.header if self._dialect else None
        names = [slot.name for slot in self.slots]
        if not (old and old.written and self._kept):
            mark = "# " if old and not old.written else ""
            return mark + self.delimiter.join(self._quoted(strings(names)).to_pylist())
        origins = [slot.origin for slot in self.slots if slot.origin is not None]
        added = self._quoted(strings(names[len(origins) :])).to_pylist()
        lines = []
        for index, written in enumerate(old.written):
            cells = [written[origin] for origin in origins]
            is_blank = index > old.names_line and self.delimiter != SPACES
            cells += [""] * len(added) if is_blank else added
            lines.append(self.delimiter.join(cell for cell in cells if cell is not None))
        return "\n".join(lines)

    def values(self, block: Block) -> pa.Array:
        """A cell for each value. An empty cell would be lost among spaces, or alone on a line."""
        can_be_empty = self.delimiter != SPACES and (len(self.slots) > 1 or bool(block.axes))
        cells = value_cells(block, "" if can_be_empty else "nan", as_json=False)
        if block.values.dtype.kind in "OUS":
            return self._quoted(cells)
        return pc.replace_substring(cells, ".", ",") if self._decimal_comma else cells

    def cells(self, filled: Filled, slot: Slot) -> pa.Array:
        if slot.part:
            block = filled.block(slot.part)
            return self._quoted(list_cells(block)) if block.axes else self.values(block)
        assert slot.origin is not None
        if self._dialect and isinstance(filled.batch, TextBatch):
            if self._kept:
                return filled.batch.as_written(slot.origin)
            return self._quoted(filled.batch.text(slot.origin))
        cells = self.cells_of(filled.batch.carried(slot.origin), slot.name, as_json=False)
        return self._quoted(strings([cell or "" for cell in cells]))

    def pieces(self, filled: Filled) -> pa.Array:
        block = filled.blocks[0]
        if not self._started:
            self._start(block)
        if self._bare_width:
            if block.axes[0].width != self._bare_width:
                raise MepError(
                    f"{self.sink.name}: the rows differ in length, so they cannot be columns. "
                    "Write JSON Lines, or lists in cells with -o FILE:target."
                )
            cells, axis = self.values(block), block.axes[0]
        else:
            cells, axis = self.all_cells(filled).gathered(), Axis(block.length, len(self.slots))
        return glue(join_runs(cells, axis, self.delimiter), "\n")

    def finish(self) -> None:
        if not self._started:
            self._start(None)


class CsvWriter(_DelimitedWriter):
    format, delimiter = "csv", ","


class TsvWriter(_DelimitedWriter):
    format, delimiter = "tsv", "\t"


class SpacedWriter(_DelimitedWriter):
    format, delimiter = "txt", SPACES
