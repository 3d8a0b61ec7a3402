"""CSV, TSV and the text of np.savetxt."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats import arrow_values as arrow
from mep_cli.formats import dialect
from mep_cli.formats.base import Layout, Sink, TextOptions
from mep_cli.formats.blocks import Axis, Block
from mep_cli.formats.cells import flags, strings
from mep_cli.formats.lines import SAMPLE_LINES, Lines, Run
from mep_cli.formats.records import SPACES, OpenQuote, Record, is_comment, records, whole_records
from mep_cli.formats.table import Kind
from mep_cli.formats.text_output import TextWriter, digits, glue, join_runs, list_cells, put
from mep_cli.formats.text_table import TextBatch, TextTable, column_kind
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_LINE_BYTES


class DelimitedFile(TextTable):
    def __init__(self, lines: Lines, options: TextOptions) -> None:
        super().__init__(lines)
        while (
            lines.source.can_seek or not dialect.is_settled(lines.sample)
        ) and lines.extend_sample():
            pass
        self.dialect = found = dialect.sniff(self.name, lines.sample, options)
        self.format = {"\t": "tsv", SPACES: "txt"}.get(found.delimiter, "csv")
        self.decimal = found.decimal
        self.has_header = found.names is not None
        self.names = found.names or [str(column) for column in range(found.width)]
        self.header_names = tuple(found.names or ())
        if options.header is None:
            flag = "is a row, add --no-header" if self.has_header else "is a header, add --header"
            self.count_hint = f" If the first line of {self.name} {flag}."
        elif self.has_header:
            self.count_hint = f" The first line of {self.name} was taken for a header."
        self.first_row_is_doubtful = found.doubtful
        if found.titles:
            self.notes.append(
                f"{self.name}: {found.titles} title or comment line(s) were passed over."
            )
        if self.has_header and "0" in self.names and options.header is None:
            self.notes.append(f"{self.name}: its first line was read as pandas' column names.")

    def _is_comment(self, record: Record) -> bool:
        return is_comment(record.cells, self.dialect.width, self.dialect.first_is_number)

    def sample_records(self) -> list[list[str]]:
        lines = self.lines.sample[self.dialect.skipped :]
        found = whole_records(lines, self.dialect.delimiter, SAMPLE_LINES)
        return [
            r.cells for r in found if len(r.cells) == self.dialect.width and not self._is_comment(r)
        ]

    def is_index(self, column: int) -> bool:
        name = self.names[column]
        return (column == 0 and not name) or super().is_index(column)

    def _ends_with_delimiter(self) -> bool:
        last = len(self.names) - 1
        unnamed = not self.has_header or not self.names[last]
        return last > 0 and unnamed and set(self.sample(last)) == {""}

    def kind(self, column: int) -> Kind:
        last = len(self.names) - 1
        if column == last and self._ends_with_delimiter():
            return "other"
        kind = super().kind(column)
        if kind == "text" and not self.has_header and 0 < column < last:
            # With no name to say otherwise, a word among numbers is a mistake in a score.
            beside = (column_kind(self.sample(c)) for c in (column - 1, column + 1))
            return "float" if set(beside) == {"float"} else kind
        return kind

    def _check_last_is_empty(self, batch: TextBatch) -> None:
        """A last column that was empty in the sample was not read, so it must stay empty."""
        last = len(self.names) - 1
        filled = arrow.leaf_values(pc.binary_length(batch.text(last)))[0] > 0
        if filled.any():
            raise batch.complaint(int(filled.argmax()), last, "a value in a column that was empty")

    def _split_plain(self, run: Run) -> TextBatch | None:
        """The fast way, for lines with no quote, comment or blank and the right number of cells."""
        lines, delimiter = strings(run.lines), self.dialect.delimiter
        if any(flags(pc.match_substring(lines, sign)).any() for sign in '"#'):
            return None
        if delimiter == SPACES:
            lines = pc.ascii_trim_whitespace(lines)
            cells = pc.ascii_split_whitespace(lines)
        else:
            cells = pc.split_pattern(pc.ascii_rtrim(lines, "\r\n"), delimiter)
        widths = arrow.leaf_values(cells.value_lengths())[0]
        if (widths != self.dialect.width).any() or not all(map(str.strip, run.lines)):
            return None
        return TextBatch(
            self, cells.flatten(), self.dialect.width, range(run.first, run.first + len(lines))
        )

    def _split(self, run: Run) -> tuple[TextBatch, int]:
        """The run's whole records, and how many lines they took."""
        cells, numbers, used = [], [], len(run.lines)
        try:
            for record in records(run.lines, self.dialect.delimiter):
                if self._is_comment(record):
                    continue
                if len(record.cells) != self.dialect.width:
                    raise MepError(
                        f"{self.name}: line {run.first + record.start} has {len(record.cells)} "
                        f"fields, but the others have {self.dialect.width}. Mend it; rows of "
                        "unlike lengths need JSON Lines or lists in cells."
                    )
                cells += record.cells
                numbers.append(run.first + record.start)
        except OpenQuote as quote:
            used = quote.start
        return TextBatch(self, strings(cells), self.dialect.width, numbers), used

    def pieces(self) -> Iterator[TextBatch]:
        last = len(self.names) - 1
        unread_last = last not in self.roles and self._ends_with_delimiter()
        held = Run(0, [])  # Lines of a record whose quote is still open.
        held_size = 0
        for run in self.lines.runs(self.dialect.skipped):
            if held.lines:
                held.lines.extend(run.lines)
                held_size += sum(map(len, run.lines))
                if held_size > MAX_LINE_BYTES:
                    break
                if not any('"' in line for line in run.lines):
                    continue
                run = held
            batch, used = self._split_plain(run), len(run.lines)
            if batch is None:
                batch, used = self._split(run)
            held = Run(run.first + used, run.lines[used:])
            held_size = sum(map(len, held.lines))
            if unread_last:
                self._check_last_is_empty(batch)
            yield batch
        if held.lines:
            raise MepError(
                f"{self.name}: a quote on line {held.first} never closes. The file may be cut "
                "short; save it again."
            )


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
        count, pool = block.records, []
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
        cells = pa.concat_arrays(pool).take(arrow.from_numpy(order.reshape(-1)))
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
