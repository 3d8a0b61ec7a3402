"""Tells the header of delimited text from the titles above it and the rows below it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mep_cli.files.file import Column, File
from mep_cli.files.roles import ID_ROLES, Role
from mep_cli.files.text.cells import cell_kind, is_value
from mep_cli.files.text.dialect import SPACES, Splitting, TextRecord
from mep_cli.rules.errors import MepError
from mep_cli.rules.names import is_id_name

IF_A_ROW = "If it is a row, give it numbers or remove it."
_ROW_OR_NAMES = "is a row or column names. Add --header or --no-header."


class Top(NamedTuple):
    """What stands above the rows."""

    first_row: int  # Among the records.
    names: list[str] | None = None
    # The header's lines, with None for a cell that is left out. Empty if it is a comment.
    written: Sequence[Sequence[str | None]] = ()
    names_line: int = 0  # The one of them that has the names.
    can_be_a_row: bool = False  # Whether --no-header would make it one.
    doubt: str = ""  # What cannot be told without a flag or another file's count of lines.


def counts_from_zero(cells: Sequence[str]) -> bool:
    """Whether the numbers among the cells are 0, 1, 2 and so on, as pandas names its columns."""
    numbers = (cell.strip() for cell in cells if is_value(cell))
    return next(numbers, None) == "0" and all(cell == str(i) for i, cell in enumerate(numbers, 1))


def are_classes(names: set[str], lead: File | None) -> bool:
    """Whether each is a word that names a column of the scores."""
    if not (lead and lead.is_table and names) or any(map(is_value, names)):
        return False
    places = {name: place for place, name in enumerate(lead.names)}
    return all(name in places and lead.kind(Column(places[name])) == "float" for name in names)


def follows_flag(cells: Sequence[str], lead: File | None, role: Role) -> bool:
    """--header speaks of the scores' file, and of other files that start the same way."""
    if not lead or counts_from_zero(cells):
        return not lead or not lead.delimiter or lead.has_header
    if lead.delimiter:
        return lead.has_header and lead.names == list(cells)
    return not (role == "scores" and "float" in map(cell_kind, cells))


def _family(cell: str) -> str:
    """The same for img1 and img22."""
    return re.sub("[0-9]+", "#", cell)


def _is_prose(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _is_padded_title(cells: Sequence[str]) -> bool:
    """A spreadsheet gives a title as many cells as its rows have."""
    return len(cells) > 1 and not any(cells[1:])


class Search:
    def __init__(
        self, name: str, reading: Splitting, said: bool | None, lead: File | None, role: Role
    ) -> None:
        self.name, self.reading, self.said, self.lead, self.role = name, reading, said, lead, role
        self.records, self.width = reading.records, reading.width

    def top(self) -> Top:
        first = next((i for i, record in enumerate(self.records) if self._is_row(record)), None)
        if first is None:
            return self._among_words()
        record = self.records[first]
        if self.width == 1 or not counts_from_zero(record.cells):
            while first and self._is_null_row(first - 1):
                first -= 1
        above, record = self._words_above(first), self.records[first]
        if len(record.cells) != self.width:
            return above
        if self._may_be_header(first, above) and self._numbers_are_names(first):
            lines = [line.written for line in self._lines_up_to(first)]
            return self._with_index_names(Top(first + 1, record.cells, lines, len(lines) - 1, True))
        if self.said is None and self._looks_like_names(first, above):
            return above._replace(doubt=f"line {record.start + 1} {_ROW_OR_NAMES}")
        return self._with_index_names(above)

    def _is_whole(self, record: TextRecord) -> bool:
        return len(record.cells) == self.width and not self.reading.is_comment(record)

    def _numeric_cells(self, record: TextRecord) -> list[str]:
        return [record.cells[i].strip() for i in self.reading.numeric if i < len(record.cells)]

    def _is_row(self, record: TextRecord) -> bool:
        cells = self._numeric_cells(record)
        kinds = set(map(cell_kind, cells))
        if "text" in kinds:  # A row with a typo must not pass for a header.
            sure = (cell_kind(cell) in ("float", "list") and not cell.isalpha() for cell in cells)
            return self._is_whole(record) and any(sure)
        return bool(kinds - {"empty"}) and not self.reading.is_comment(record)

    def _is_null_row(self, index: int) -> bool:
        """Under a line that is full, a first cell alone is an id, and no title."""
        record, above = self.records[index], self.records[max(0, index - 1)]
        is_id = _is_padded_title(record.cells) and self._is_whole(above) and above.cells[-1]
        kinds = set(map(cell_kind, self._numeric_cells(record)))
        return self._is_whole(record) and bool(is_id or kinds <= {"empty"})

    def _rows_from(self, index: int) -> list[list[str]]:
        return [record.cells for record in self.records[index:] if len(record.cells) == self.width]

    def _said_of(self, cells: list[str]) -> bool | None:
        return self.said and (follows_flag(cells, self.lead, self.role) or None)

    # A header of words.

    def _among_words(self) -> Top:
        """For names alone, or words all the way down, such as labels that are names of classes."""
        first = next(i for i, record in enumerate(self.records) if len(record.cells) == self.width)
        record = self.records[first]
        if self.width == 1 and are_classes({record.cells[0].strip()}, self.lead):
            return Top(first)
        if (is_header := self._said_of(record.cells)) is None:
            is_list = self.width == 1 and self.role in (*ID_ROLES, "keys")
            is_id = is_list and any(map(str.isdigit, record.cells[0]))  # As q1 and MED-10 are.
            is_header = not is_id and record.cells not in self._rows_from(first + 1)
        if not is_header:
            return Top(first)
        commented = self._commented(record, first + 1)
        return commented or Top(first + 1, record.cells, [record.written], can_be_a_row=True)

    def _words_above(self, first: int) -> Top:
        if not first:
            return Top(0)
        # Comments may come between the header and the rows.
        plain = [i for i in range(first) if not self.reading.is_comment(self.records[i])]
        last = plain[-1] if plain and self._is_whole(self.records[plain[-1]]) else first - 1
        self._check_no_header_is_lost(last)
        record = self.records[last]
        top = self._commented(record, first) or self._one_cell_short(record, first)
        names = top.names if top and top.names else record.cells
        if len(names) != self.width or _is_padded_title(names):
            return Top(first)
        is_meant = self.lead or (top and not top.written) or self._may_be_a_level(first, names)
        if self.said is False and not (is_meant or counts_from_zero(self.records[first].cells)):
            raise MepError(
                f"{self.name}: line {record.start + 1} holds names, not numbers. Leave out "
                "--no-header or, if it is a row, give it numbers or remove it."
            )
        return top or self._header_of(self._lines_up_to(last), first)

    def _commented(self, record: TextRecord, first: int) -> Top | None:
        """As np.savetxt writes a header."""
        start, *others = record.cells
        if start == "#" and self.reading.delimiter == SPACES:
            return Top(first, others)
        return Top(first, [start[2:], *others]) if start.startswith("# ") else None

    def _one_cell_short(self, record: TextRecord, first: int) -> Top | None:
        """As where the rows end with a delimiter, or where R has not named its row names."""
        if not len(record.cells) == self.width - 1 > 1:
            return None
        rows = self.records[first:]
        if all(row.cells[-1] == "" for row in rows):
            return Top(first, [*record.cells, ""], [[*record.written, ""]])
        counts = [row.cells[0] for row in rows[:2]] in (["0", "1"], ["1", "2"], ["1"])
        is_quoted = all(row.written[0].startswith('"') for row in rows[:2])
        if counts or is_quoted or 0 not in self.reading.numeric:
            return Top(first, ["", *record.cells], [[None, *record.written]])
        return None

    def _check_no_header_is_lost(self, index: int) -> None:
        """A short row between the header and the others would make titles of both."""
        if not index or self.width == 1 or self.reading.delimiter == SPACES:
            return
        above, record = self.records[index - 1], self.records[index]
        has_names = self._is_whole(above) and all(above.cells[1:]) and not _is_prose(above.cells)
        if has_names and len(record.cells) != self.width and not self.reading.is_comment(record):
            raise MepError(
                f"{self.name}: line {record.start + 1} has {len(record.cells)} fields, but the "
                f"others have {self.width}. Mend or remove it."
            )

    # A header of several lines, as for units or for the levels of a pandas MultiIndex.

    def _lines_up_to(self, last: int) -> list[TextRecord]:
        """That record, and those right above it that are as wide and are not titles."""
        lines = [self.records[last]]
        for record in reversed(self.records[:last]):
            is_prose = _is_prose(record.cells) and not _is_prose(lines[0].cells)
            is_apart = record.stop < lines[0].start or not self._is_whole(record)
            if is_prose or is_apart or _is_padded_title(record.cells):
                break
            lines.insert(0, record)
        return lines

    def _is_one_word(self, line: TextRecord) -> bool:
        words = list(filter(None, self._numeric_cells(line)))
        return len(words) > 1 and len(set(words)) == 1

    def _is_like_the_ids(self, cell: str, first: int) -> bool:
        """Whether the rows from `first` on all start with words that are numbered as it is."""
        families = {_family(row[0]) for row in self._rows_from(first)}
        return 0 not in self.reading.numeric and families == {_family(cell)}

    def _header_of(self, lines: list[TextRecord], first: int) -> Top:
        """The names are on the last line that is not one word over and over."""
        named = [index for index, line in enumerate(lines) if not self._is_one_word(line)]
        names_line = named[-1] if named else len(lines) - 1
        names = lines[names_line].cells
        for line in reversed(lines[:names_line]):  # pandas names a plain column on the top line.
            pairs = zip(names[1:], line.cells[1:], strict=True)
            names = [names[0], *(name or upper for name, upper in pairs)]
        doubt = ""
        # A row would have a cell in the index, as the others do.
        is_over_index = self.records[-1].cells[0] and not any(line.cells[0] for line in lines)
        is_numbered = len(lines) == 1 and _family(names[0]) != names[0]
        if is_numbered and self._is_like_the_ids(names[0], first):
            number = lines[0].start + 1
            doubt = f"line {number} is a row or the header. {IF_A_ROW} If not, add --header."
        if named != [len(lines) - 1] and not is_over_index:
            doubt = (
                f"line {lines[-1].start + 1} is a row or part of the header. {IF_A_ROW} If not, "
                "add --header."
            )
        return Top(first, names, [line.written for line in lines], names_line, doubt=doubt)

    def _with_index_names(self, top: Top) -> Top:
        """Under the levels of a MultiIndex, pandas writes a line that only names the index."""
        if not (top.names and len(top.written) > 1 and top.first_row < len(self.records)):
            return top
        line = self.records[top.first_row]
        index = list(filter(None, line.cells))
        is_alone = index and line.cells[: len(index)] == index and self._is_null_row(top.first_row)
        if not (is_alone and set(map(cell_kind, index)) == {"text"}):
            return top
        names, written = [*index, *top.names[len(index) :]], [*top.written, line.written]
        return top._replace(first_row=top.first_row + 1, names=names, written=written)

    # A header of numbers.

    def _stands_out(self, index: int) -> bool:
        """Whether a record is of integers, above rows that have none in those columns."""
        cells = self.records[index].cells
        kinds = {i: cell_kind(cells[i]) for i in self.reading.numeric if cells[i] or i}
        below = {cell_kind(row[i]) for row in self._rows_from(index + 1) for i in kinds}
        return set(kinds.values()) == {"int"} and bool(below - {"empty"}) and "int" not in below

    def _lacks_index(self, index: int) -> bool:
        """Whether only that record has no first cell, as a header over an unnamed index has."""
        rest = self._rows_from(index + 1)
        return not self.records[index].cells[0] and bool(rest) and all(row[0] for row in rest)

    def _may_be_a_level(self, first: int, above: Sequence[str]) -> bool:
        """Of a MultiIndex, as 1,2,3 is under p,p,p."""
        names = [above[column] for column in self.reading.numeric if above[column]]
        if len(set(names)) == len(names) or not self._is_whole(self.records[first]):
            return False
        return self._lacks_index(first) or self._stands_out(first)

    def _may_be_header(self, first: int, above: Top) -> bool:
        """A comment or a title can look like names, above the real ones of pandas."""
        if not above.names or self._may_be_a_level(first, above.names):
            return True
        may_be_a_title = self.reading.delimiter == SPACES or _is_prose(above.names) or self.said
        is_overruled = not above.written or (may_be_a_title and self._stands_out(first))
        return bool(is_overruled) and counts_from_zero(self.records[first].cells)

    def _numbers_are_names(self, first: int) -> bool:
        cells, rest = self.records[first].cells, self._rows_from(first + 1)
        if self.said is not None:
            return bool(self._said_of(cells))
        counts, has_index = counts_from_zero(cells), not cells[0]
        if self.width == 1:  # pandas calls a Series 0, which is also the commonest label.
            return counts and bool(rest) and all(cell_kind(row[0]) == "list" for row in rest)
        if (counts and has_index) or ((counts or has_index) and self._stands_out(first)):
            return True
        if counts and self.role == "scores":
            raise MepError(
                f"{self.name}: cannot tell whether its first line ({','.join(cells[:4])}) is a row "
                "or pandas' column names. Add --header or --no-header."
            )
        # A line 0,1,2 above rows of 0 and 1 is the header of a mask, which never holds a 2.
        # Any other is taken for a row. If it is not one, the counts of rows will differ.
        return counts and self.width > 2 and bool(rest) and all(set(r) <= {"0", "1"} for r in rest)

    def _looks_like_names(self, first: int, above: Top) -> bool:
        """Whether a row is of integers above floats, or names a column of ids, as id,0.1,0.5."""
        cells, rest = self.records[first].cells, self._rows_from(first + 1)
        if above.names:
            is_pandas_header = counts_from_zero(cells) and self._stands_out(first)
            return is_pandas_header or self._may_be_a_level(first, above.names)
        starts = [row[0] for row in rest]
        if set(map(cell_kind, starts)) == {"int"}:
            names_ids = not is_value(cells[0]) and "float" in map(cell_kind, rest[0])
        else:
            names_ids = is_id_name(cells[0]) and not any(map(is_id_name, starts))
            are_numbered = len(set(starts)) > 2 and self._is_like_the_ids(starts[0], first + 1)
            names_ids |= are_numbered and _family(cells[0]) == cells[0]
        return names_ids or self._lacks_index(first) or self._stands_out(first)
