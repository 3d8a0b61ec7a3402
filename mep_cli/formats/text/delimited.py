"""Reads CSV, TSV and the text of np.savetxt."""

from collections.abc import Iterator

import pyarrow.compute as pc

from mep_cli.formats.arrow.values import leaf_values
from mep_cli.formats.interface import ReadPlan, TextOptions
from mep_cli.formats.tables.table import Column, Kind
from mep_cli.formats.text import dialect
from mep_cli.formats.text.batch import TextBatch
from mep_cli.formats.text.cells import flags, strings
from mep_cli.formats.text.lines import SAMPLE_LINES, Lines, Run
from mep_cli.formats.text.splitting import (
    SPACES,
    OpenQuote,
    SplitLine,
    is_comment,
    split_items,
    whole_items,
)
from mep_cli.formats.text.table import TextTable, column_kind
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_LINE_BYTES
from mep_cli.rules.notes import Note


class DelimitedFile(TextTable):
    def __init__(self, lines: Lines, options: TextOptions) -> None:
        super().__init__(lines)
        while (
            lines.reader.can_seek or not dialect.is_settled(lines.sample)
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
                Note(f"{self.name}: {found.titles} title or comment line(s) were passed over.")
            )
        if self.has_header and "0" in self.names and options.header is None:
            self.notes.append(
                Note(f"{self.name}: its first line was read as pandas' column names.")
            )

    def _is_comment(self, item: SplitLine) -> bool:
        return is_comment(item.cells, self.dialect.width, self.dialect.first_is_number)

    def sample_items(self) -> list[list[str]]:
        lines = self.lines.sample[self.dialect.skipped :]
        found = whole_items(lines, self.dialect.delimiter, SAMPLE_LINES)
        return [
            r.cells for r in found if len(r.cells) == self.dialect.width and not self._is_comment(r)
        ]

    def is_index(self, column: Column) -> bool:
        name = self.name_of(column)
        return (column == 0 and not name) or super().is_index(column)

    def _ends_with_delimiter(self) -> bool:
        last = len(self.names) - 1
        unnamed = not self.has_header or not self.names[last]
        return last > 0 and unnamed and set(self.sample(last)) == {""}

    def kind(self, column: Column) -> Kind:
        assert isinstance(column, int)  # Delimited text has no structs.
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
        filled = leaf_values(pc.binary_length(batch.text(last)))[0] > 0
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
        widths = leaf_values(cells.value_lengths())[0]
        if (widths != self.dialect.width).any() or not all(map(str.strip, run.lines)):
            return None
        return TextBatch(
            self, cells.flatten(), self.dialect.width, range(run.first, run.first + len(lines))
        )

    def _split(self, run: Run) -> tuple[TextBatch, int]:
        """The run's whole items, and how many lines they took."""
        cells, numbers, used = [], [], len(run.lines)
        try:
            for item in split_items(run.lines, self.dialect.delimiter):
                if self._is_comment(item):
                    continue
                if len(item.cells) != self.dialect.width:
                    raise MepError(
                        f"{self.name}: line {run.first + item.start} has {len(item.cells)} "
                        f"fields, but the others have {self.dialect.width}. Mend it; rows of "
                        "unlike lengths need JSON Lines or lists in cells."
                    )
                cells += item.cells
                numbers.append(run.first + item.start)
        except OpenQuote as quote:
            used = quote.start
        return TextBatch(self, strings(cells), self.dialect.width, numbers), used

    def batches(self, plan: ReadPlan) -> Iterator[TextBatch]:
        last = len(self.names) - 1
        unread_last = last not in self.contents and self._ends_with_delimiter()
        held = Run(0, [])  # Lines of an item whose quote is still open.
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
            yield from batch.chunked(plan)
        if held.lines:
            raise MepError(
                f"{self.name}: a quote on line {held.first} never closes. The file may be cut "
                "short; save it again."
            )
