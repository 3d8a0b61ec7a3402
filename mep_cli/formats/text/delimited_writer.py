"""Writes CSV, TSV and text with spaces."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import from_numpy
from mep_cli.formats.blocks import Axis, Block
from mep_cli.formats.interface import Layout, Sink
from mep_cli.formats.text.cells import flags, strings
from mep_cli.formats.text.delimited import DelimitedFile
from mep_cli.formats.text.splitting import (
    SPACES,
)
from mep_cli.formats.text.writer import TextWriter, digits, glue, join_runs, list_cells, put
from mep_cli.rules.errors import MepError


class _DelimitedWriter(TextWriter):
    format: str
    delimiter: str

    def __init__(self, sink: Sink, layout: Layout) -> None:
        super().__init__(sink, layout)
        table = self.table
        self._dialect = table.dialect if isinstance(table, DelimitedFile) else None
        self._decimal_comma = False
        # A CSV keeps its dialect, so that it opens where its input did.
        if self._dialect and table and table.format == self.format:
            self.delimiter = self._dialect.delimiter
            self._decimal_comma = self._dialect.decimal == "comma" and self.delimiter != ","
        self._started = False
        self._bare_width: int | None = None  # If set, each row is a line of plain numbers.

    def encoded(self, text: bytes) -> bytes:
        if isinstance(self.table, DelimitedFile):
            return self.table.lines.as_it_was_encoded(text)
        return text

    def _quoted(self, cells: pa.Array) -> pa.Array:
        special = r'^$|[\s"]' if self.delimiter == SPACES else f'["\r\n{self.delimiter}]'
        needs = flags(pc.match_substring_regex(cells, special))
        if not needs.any():
            return cells
        return put(cells, needs, glue('"', pc.replace_substring(cells, '"', '""'), '"'))

    def _start(self, block: Block | None) -> None:
        self._started = True
        alone = len(self.slots) == 1 and self.layout.added_name is None
        if alone and block and len(block.axes) == 1 and block.axes[0].null is None:
            self._bare_width = block.axes[0].width if (block.axes[0].width or 0) > 1 else None
        named = alone or self.layout.added_name or self.table is None or self.table.has_header
        if named and not self._bare_width and (block or self.table):
            names = self._quoted(strings([slot.name for slot in self.slots])).to_pylist()
            mark = "# " if self._dialect and self._dialect.header_is_comment else ""
            self.sink.write(self.encoded(f"{mark}{self.delimiter.join(names)}\n".encode()))

    def _numbers(self, block: Block) -> pa.Array:
        cells = digits(block, "nan" if self.delimiter == SPACES else "", as_json=False)
        return pc.replace_substring(cells, ".", ",") if self._decimal_comma else cells

    def _carried(self, block: Block, column: int, name: str) -> pa.Array:
        if self._dialect:
            return block.batch.text(column)
        return strings(
            [cell or "" for cell in self.cells_of(block.batch.carried(column), name, False)]
        )

    def lines(self, block: Block) -> pa.Array:
        if not self._started:
            self._start(block)
        if self._bare_width:
            if block.axes[0].width != self._bare_width:
                raise MepError(
                    f"{self.sink.name}: the rows differ in length, so they cannot be columns. "
                    "Write JSON Lines, or lists in cells with -o FILE:target."
                )
            return join_runs(self._numbers(block), block.axes[0], self.delimiter)

        # All cells go in one pool, and one index puts them in order: a call for each column would
        # be slow on a wide table.
        count, pool = block.length, []
        order = np.empty((count, len(self.slots)), np.int64)
        classes = [
            (i, slot.position) for i, slot in enumerate(self.slots) if slot.position is not None
        ]
        if classes:
            pool.append(self._numbers(block))
            places, positions = np.array(classes).T
            order[:, places] = np.arange(count)[:, None] * len(classes) + positions
        start = count * len(classes)
        for i, slot in enumerate(self.slots):
            if slot.position is None:
                carried = slot.carried and slot.origin is not None
                cells = (
                    self._carried(block, slot.origin or 0, slot.name)
                    if carried
                    else list_cells(block)
                )
                pool.append(self._quoted(cells))
                order[:, i], start = np.arange(start, start + count), start + count
        cells = pa.concat_arrays(pool).take(from_numpy(order.reshape(-1)))
        return join_runs(cells, Axis(count, len(self.slots)), self.delimiter)

    def finish(self) -> None:
        if not self._started:
            self._start(None)


class CsvWriter(_DelimitedWriter):
    format, delimiter = "csv", ","


class TsvWriter(_DelimitedWriter):
    format, delimiter = "tsv", "\t"


class SpacedWriter(_DelimitedWriter):
    format, delimiter = "txt", SPACES
