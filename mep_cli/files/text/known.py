"""Delimited text whose layout is known, though no header shows it: TREC's runs and qrels,
word2vec's vectors, and lists of names."""

import re
from collections.abc import Iterator, Sequence

from mep_cli.files.file import Column, File
from mep_cli.files.roles import Role
from mep_cli.files.text import header
from mep_cli.files.text.cells import is_value
from mep_cli.files.text.cells_table import Form
from mep_cli.files.text.csv import CsvFile
from mep_cli.files.text.dialect import SPACES, Splitting, TextRecord
from mep_cli.files.text.lines import Lines
from mep_cli.rules.hints import Hints
from mep_cli.rules.qrels import qrels_columns

_QRELS_LINE = re.compile(r"\s*[^\s\"]\S*\s+(?:[qQ]0|[\d.]+)\s+\S+\s+-?\d+\s*")


class RunFile(CsvFile):
    is_run = True

    def __init__(self, lines: Lines, hints: Hints, lead: File | None, role: Role) -> None:
        super().__init__(lines, hints, lead, role)
        self.roles[Column(3)] = "ids"  # The ranks are integers, and no evidence of an order.

    def _only_reading(self, lead: File | None) -> Splitting:
        return Splitting(self.text.sample, SPACES, "none")

    def _top(self, lead: File | None, role: Role) -> header.Top:
        first = next(at for at, line in enumerate(self._reading.records) if line.cells[0][0] != "#")
        self.width = self._reading.width = 6
        return header.Top(first, ["query", "iteration", "document", "rank", "score", "tag"])

    def _records(self, lines: Sequence[str]) -> Iterator[TextRecord]:
        """The tag is the rest of its line."""
        for record in super()._records(lines):
            if len(cells := record.cells) > 6 and cells[0] != "#":
                cells = [*cells[:5], " ".join(cells[5:])]
            yield record._replace(cells=cells, written=cells)

    def _find_form(self, columns: Sequence[Column], role: Role) -> Form:
        """The first documents may be numbers, and later ones not."""
        is_document = list(columns) == [Column(2)] and role == "ids"
        return Form(is_words=True) if is_document else super()._find_form(columns, role)


class QrelsFile(CsvFile):
    def _only_reading(self, lead: File | None) -> Splitting:
        """In TREC's, tabs and spaces may be mixed, and ids may have commas and quotes."""
        while self.text.extend_sample():
            pass
        matches = [_QRELS_LINE.fullmatch(line) for line in self.text.sample if line.strip()]
        if 2 * sum(map(bool, matches)) > len(matches):
            return Splitting(self.text.sample, SPACES, "none")
        return super()._only_reading(lead)

    def _top(self, lead: File | None, role: Role) -> header.Top:
        """The first full line is a row if it has a number, whatever its ids look like."""
        records = self._reading.records
        for at, line in enumerate(records):
            is_full = len(line.cells) == self.width and all(line.cells[1:3])
            if is_full and not self._reading.is_comment(line):
                if not any(map(is_value, line.cells)):
                    return header.Top(at + 1, line.cells, [line.written])
                if at and self._is_over_an_index(above := records[at - 1]):
                    return header.Top(at, ["", *above.cells], [[None, *above.written]])
                return header.Top(at)
        return header.Top(0)

    def _is_over_an_index(self, line: TextRecord) -> bool:
        """Between spaces, the empty name of an index leaves the header a cell short."""
        return len(line.cells) == self.width - 1 and len(qrels_columns(line.cells)) == 3


class VectorsFile(CsvFile):
    """Under a line with their count and width, each has a word, which may be any, and numbers."""

    def _only_reading(self, lead: File | None) -> Splitting:
        return Splitting(self.text.sample, SPACES, "none")

    def _top(self, lead: File | None, role: Role) -> header.Top:
        self.width = self._reading.width = len(self._reading.records[1].cells)
        self.count_line = " ".join(self._reading.records[0].cells)
        return header.Top(1)

    def _refuse_totals(self) -> None:
        """There are none: "mean" is a word like any other."""


class NamesFile(CsvFile):
    """Each line is a name, with its spaces and commas."""

    def _only_reading(self, lead: File | None) -> Splitting:
        return Splitting(self.text.sample, "\t", None)

    def _top(self, lead: File | None, role: Role) -> header.Top:
        return header.Top(0)
