"""Tells the header of delimited text from the titles above it and the rows below it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from mep_cli.formats.interface import OpenOptions
from mep_cli.formats.text.cell_kinds import cell_kind, is_value
from mep_cli.formats.text.sample import Sample
from mep_cli.formats.text.splitting import SPACES, SplitLine
from mep_cli.rules.errors import MepError
from mep_cli.rules.names import is_id_name

# Which line may have been misjudged, and why.
Doubt = Literal[
    "row may be names",  # The first row is unlike the others.
    "header is one word",  # As in error,error,error.
    "last line may be a row",  # Of a header of several lines.
]


@dataclass(frozen=True)
class Header:
    names: list[str]
    # Its lines as they stand in the file, with None for a cell that is left out. Empty if it is a
    # comment.
    written: Sequence[Sequence[str | None]]
    names_line: int = 0  # The one of them that has the names.
    can_be_a_row: bool = False  # Whether --no-header would make it one.


@dataclass(frozen=True)
class Top:
    """What stands above the rows."""

    header: Header | None
    first_row: int  # Among the sample's items.
    doubt: Doubt | None = None


def counts_from_zero(cells: Sequence[str]) -> bool:
    """Whether the numbers among the cells are 0, 1, 2 and so on, as pandas names its columns."""
    numbers = (cell.strip() for cell in cells if is_value(cell))
    return next(numbers, None) == "0" and all(cell == str(i) for i, cell in enumerate(numbers, 1))


def _is_prose(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _is_padded_title(cells: Sequence[str]) -> bool:
    """A spreadsheet gives a title as many cells as its rows have."""
    return len(cells) > 1 and not any(cells[1:])


def _has_repeats(cells: Sequence[str]) -> bool:
    return len(set(cells)) < len(cells)


class _Search:
    def __init__(self, name: str, sample: Sample, options: OpenOptions) -> None:
        self.name, self.sample, self.options = name, sample, options
        self.items, self.width = sample.items, sample.width

    def top(self) -> Top:
        if found := self._pandas_levels():
            return found
        sample, items = self.sample, self.items
        first = next((i for i, item in enumerate(items) if sample.is_row(item)), None)
        if first is None:
            return self._among_words()
        if self.width == 1 or not counts_from_zero(items[first].cells):
            while first and sample.is_null_row(items[first - 1]):
                first -= 1
        above = self._words_above(first)
        if len(items[first].cells) != self.width:
            return above
        if self._may_be_header(first, above.header) and self._numbers_are_names(first):
            lines = self._lines_up_to(first)
            written = [line.written for line in lines]
            return Top(Header(items[first].cells, written, len(lines) - 1, True), first + 1)
        if self.options.hints.header is None and self._looks_like_names(first, above.header):
            return Top(above.header, first, "row may be names")
        return above

    def _said_header(self, cells: list[str]) -> bool | None:
        """--header speaks of the scores' file, and of other files that start the same way."""
        options, lead = self.options, self.options.lead
        if not options.hints.header or not lead:
            return options.hints.header
        if lead.header_names is None:  # The scores are not text, so it speaks of this file.
            is_alike = not (options.holds_scores and "float" in map(cell_kind, cells))
        else:
            is_alike = lead.header_names == tuple(cells)
        return True if is_alike or counts_from_zero(cells) else None

    # A header of words.

    def _among_words(self) -> Top:
        """For names alone, or words all the way down, such as labels that are names of classes."""
        first = next(i for i, item in enumerate(self.items) if len(item.cells) == self.width)
        item, lead = self.items[first], self.options.lead
        if lead and self.width == 1 and lead.has_floats(item.cells[0].strip()):
            return Top(None, first)
        is_header = self._said_header(item.cells)
        if is_header is None:
            is_header = item.cells not in self.sample.rows_from(first + 1)
        if not is_header:
            return Top(None, first)
        header = self._commented(item) or Header(item.cells, [item.written], can_be_a_row=True)
        return Top(header, first + 1)

    def _words_above(self, first: int) -> Top:
        sample, items = self.sample, self.items
        if not first:
            return Top(None, first)
        # Comments may come between the header and the rows.
        plain = next((i for i in reversed(range(first)) if not sample.is_comment(items[i])), None)
        last = plain if plain is not None and sample.is_whole(items[plain]) else first - 1
        self._check_no_header_is_lost(last)
        item = items[last]
        header = self._commented(item) or self._one_cell_short(item, first)
        names = header.names if header else item.cells
        if len(names) != self.width or _is_padded_title(names):
            return Top(None, first)
        if not self._may_be_a_lower_level(first, names):
            self._check_flag_fits(item, first)
        if header:
            return Top(header, first)
        lines = self._lines_up_to(last)
        return Top(self._header_of(lines), first, self._doubt_of(lines))

    def _check_flag_fits(self, names: SplitLine, first: int) -> None:
        """--no-header is a mistake here, unless it speaks of another file or of a row 0,1,2."""
        if self.options.hints.header is not False or self.options.lead or self._commented(names):
            return
        if not counts_from_zero(self.items[first].cells):
            raise MepError(
                f"{self.name}: line {names.start + 1} holds names, not numbers. Leave out "
                "--no-header or, if it is a row, give it numbers or remove it."
            )

    def _commented(self, item: SplitLine) -> Header | None:
        """As np.savetxt writes a header."""
        start, *others = item.cells
        if start == "#" and self.sample.delimiter == SPACES:
            return Header(others, [])
        return Header([start[2:], *others], []) if start.startswith("# ") else None

    def _one_cell_short(self, item: SplitLine, first: int) -> Header | None:
        """As where the rows end with a delimiter, or where R has not named its row names."""
        if not len(item.cells) == self.width - 1 > 1:
            return None
        rows = self.items[first:]
        if all(row.cells[-1] == "" for row in rows):
            return Header([*item.cells, ""], [[*item.written, ""]])
        counts = [row.cells[0] for row in rows[:2]] in (["0", "1"], ["1", "2"], ["1"])
        is_quoted = all(row.written[0].startswith('"') for row in rows[:2])
        if counts or is_quoted or 0 not in self.sample.numeric:
            return Header(["", *item.cells], [[None, *item.written]])
        return None

    def _check_no_header_is_lost(self, index: int) -> None:
        """A short row between the header and the others would make titles of both."""
        if not index or self.width == 1 or self.sample.delimiter == SPACES:
            return
        above, item = self.items[index - 1], self.items[index]
        has_names = self.sample.is_whole(above) and all(above.cells[1:])
        is_short_row = len(item.cells) != self.width and not self.sample.is_comment(item)
        if has_names and is_short_row and not _is_prose(above.cells):
            raise MepError(
                f"{self.name}: line {item.start + 1} has {len(item.cells)} fields, but the "
                f"others have {self.width}. Mend or remove it."
            )

    # A header of several lines, as for units or for the levels of a pandas MultiIndex.

    def _lines_up_to(self, last: int) -> list[SplitLine]:
        """That item, and those right above it that are as wide and are not titles."""
        lines = [self.items[last]]
        for item in reversed(self.items[:last]):
            is_title = _is_padded_title(item.cells) or (
                _is_prose(item.cells) and not _is_prose(lines[0].cells)
            )
            if is_title or item.stop < lines[0].start or not self.sample.is_whole(item):
                break
            lines.insert(0, item)
        return lines

    def _is_one_word(self, line: SplitLine) -> bool:
        words = [cell.strip() for cell in self.sample.numeric_cells(line) if cell.strip()]
        return len(words) > 1 and len(set(words)) == 1

    def _header_of(self, lines: list[SplitLine]) -> Header:
        """The names are on the last line that is not one word over and over."""
        named = [i for i, line in enumerate(lines) if not self._is_one_word(line)]
        names_line = named[-1] if named else len(lines) - 1
        names = lines[names_line].cells
        for line in reversed(lines[:names_line]):  # pandas names a plain column on the top line.
            pairs = zip(names[1:], line.cells[1:], strict=True)
            names = [names[0], *(name or upper for name, upper in pairs)]
        return Header(names, [line.written for line in lines], names_line)

    def _doubt_of(self, lines: list[SplitLine]) -> Doubt | None:
        if len(lines) == 1:
            return "header is one word" if self._is_one_word(lines[0]) else None
        if self.items[-1].cells[0] and not any(line.cells[0] for line in lines):
            return None  # A row would have a cell in the index, as the others do.
        for line in lines[:-1]:
            names = self.sample.numeric_cells(line)
            if all(names[1:]) and not _has_repeats(names):  # It would do as the header by itself.
                return "last line may be a row"
        return "last line may be a row" if self._is_one_word(lines[-1]) else None

    def _pandas_levels(self) -> Top | None:
        """Under the levels of a MultiIndex, pandas writes a line that only names the index."""

        def is_level(item: SplitLine) -> bool:
            is_named = not self.sample.is_row(item) or counts_from_zero(item.cells)
            return is_named and self.sample.is_whole(item) and bool(item.cells[-1])

        levels = list(takewhile(is_level, self.items[:-1]))
        if len(levels) < 2 or any(map(self.sample.is_null_row, levels)):
            return None
        top, lowest, line = levels[0].cells, levels[-1].cells, self.items[len(levels)]
        is_multi_index = _has_repeats(top) if lowest[0] else not top[0]
        index_names = list(takewhile(lambda cell: cell_kind(cell) == "text", line.cells))
        has_names_alone = index_names and not any(line.cells[len(index_names) :])
        if not (is_multi_index and has_names_alone and self.sample.is_whole(line)):
            return None
        header = self._header_of(levels)
        names = [*index_names, *header.names[len(index_names) :]]
        written = [*header.written, line.written]
        return Top(Header(names, written, header.names_line), len(written))

    # A header of numbers.

    def _lacks_index(self, index: int) -> bool:
        """Whether only that item has no first cell, as a header over an unnamed index has none."""
        rest = self.sample.rows_from(index + 1)
        return not self.items[index].cells[0] and bool(rest) and all(row[0] for row in rest)

    def _may_be_a_lower_level(self, first: int, above: Sequence[str]) -> bool:
        """Of a MultiIndex, as 1,2,3 is under p,p,p."""
        names = [above[column] for column in self.sample.numeric if above[column]]
        if not (_has_repeats(names) and self.sample.is_whole(self.items[first])):
            return False
        return self._lacks_index(first) or self.sample.stands_out(first)

    def _may_be_header(self, first: int, above: Header | None) -> bool:
        """A comment or a title can look like names, above the real ones of pandas."""
        if not above or self._may_be_a_lower_level(first, above.names):
            return True
        may_be_a_title = (
            self.sample.delimiter == SPACES
            or _is_prose(above.names)
            or _has_repeats(above.names)
            or self.options.hints.header is True
        )
        is_overruled = not above.written or (may_be_a_title and self.sample.stands_out(first))
        return is_overruled and counts_from_zero(self.items[first].cells)

    def _numbers_are_names(self, first: int) -> bool:
        cells, rest = self.items[first].cells, self.sample.rows_from(first + 1)
        if self.options.hints.header is not None:
            return bool(self._said_header(cells))
        counts, has_index = counts_from_zero(cells), not cells[0]
        if self.width == 1:  # pandas calls a Series 0, which is also the commonest label.
            return counts and bool(rest) and all(cell_kind(row[0]) == "list" for row in rest)
        if (counts and has_index) or ((counts or has_index) and self.sample.stands_out(first)):
            return True
        if not counts:
            return False
        if not self.options.holds_scores:
            # A line 0,1,2 above rows of 0 and 1 is the header of a mask, which never holds a 2.
            # Any other is taken for a row. If it is not one, the counts of rows will differ.
            return self.width > 2 and bool(rest) and all(set(r) <= {"0", "1"} for r in rest)
        raise MepError(
            f"{self.name}: cannot tell whether its first line ({','.join(cells[:4])}) is a row or "
            "pandas' column names. Add --header or --no-header."
        )

    def _looks_like_names(self, first: int, above: Header | None) -> bool:
        """Whether a row is of integers above floats, or names a column of ids, as id,0.1,0.5."""
        cells, rest = self.items[first].cells, self.sample.rows_from(first + 1)
        if above:
            is_pandas_header = counts_from_zero(cells) and self.sample.stands_out(first)
            return is_pandas_header or self._may_be_a_lower_level(first, above.names)
        starts = [row[0] for row in rest]
        if set(map(cell_kind, starts)) == {"int"}:
            names_ids = not is_value(cells[0]) and "float" in map(cell_kind, rest[0])
        else:
            names_ids = is_id_name(cells[0]) and not any(map(is_id_name, starts))
        return names_ids or self._lacks_index(first) or self.sample.stands_out(first)


def find_top(name: str, sample: Sample, options: OpenOptions) -> Top:
    return _Search(name, sample, options).top()
