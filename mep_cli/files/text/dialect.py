"""Splits delimited text line by line, to find its delimiter or where its lines are irregular."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

from mep_cli.files.text.cells import cell_kind, column_kind, is_value
from mep_cli.rules.hints import DELIMITERS, Quote

SPACES = " "  # As a delimiter, any run of white space.
_TELLING = 64  # So many lines, and so many cells at each end of them, decide.
# An atomic group, since Python before 3.11.5 matches a possessive one wrongly.
_INSIDE = r'(?>(?:[^"]++|"")*)'
_QUOTED = re.compile(rf' *"({_INSIDE})" *')
_PART_OF_A_LIST = re.compile(r"\[\s*[-+.0-9eE]*\s*$|^\s*[-+.0-9eE]+\s*\]")


class TextRecord(NamedTuple):
    """A row, a header or a comment. With a quoted line break, it takes several lines."""

    start: int  # The range of the lines that it came from.
    stop: int
    cells: list[str]
    written: list[str]  # The cells with their quotes.
    is_open: bool = False  # Whether the text ends inside its last cell.


def unquoted(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell) if '"' in cell else None
    return quoted[1].replace('""', '"') if quoted else cell


@cache
def _patterns(delimiter: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Of a record, and of each cell in it. A quote that encloses no whole cell is text."""
    end = r" \t" if delimiter == SPACES else re.escape(delimiter)
    padding = "" if delimiter == SPACES else " *"
    cell = rf'{padding}"{_INSIDE}"{padding}(?=[{end}\r\n])|[^{end}\r\n]*'
    opened = rf'{padding}"{_INSIDE}\Z'
    record = rf"(?>(?:(?!{opened})(?>{cell})[{end}])*)(?:({opened})|(?>{cell})(?:\r\n|\r|\n))"
    return re.compile(record), re.compile(rf"({cell})(?:[{end}]|\r\n|\r|\n)")


def plain_cells(line: str, delimiter: str, width: int = 0) -> list[str]:
    if delimiter != SPACES:
        return line.rstrip("\r\n").split(delimiter)
    # A no-break space is part of its cell, unless the row needs it as a separator.
    cells = re.findall(r"\S+", line, re.ASCII)
    return cells if len(cells) == width else line.split()


def leaves_a_quote_open(cells: Sequence[str]) -> bool:
    return any(cell[:1] == '"' and cell.count('"') % 2 for cell in cells)


def _needs_quoting(lines: Sequence[str], start: int, delimiter: str, width: int) -> bool:
    """Whether a cell's quote is left open, and that line or the next is no row by itself."""
    own = plain_cells(lines[start], delimiter)
    if not (width and leaves_a_quote_open(own)):
        return False
    below = next((lines[at] for at in range(start + 1, len(lines)) if lines[at].strip()), None)
    return len(own) != width or (below is not None and below.count(delimiter) + 1 != width)


def records(
    lines: Sequence[str], delimiter: str, quote: Quote | None, width: int = 0
) -> Iterator[TextRecord]:
    """Those that are not empty. If `quote` is None, quotes count only where `width` needs it."""
    text, at, start = "".join(lines), 0, 0
    while start < len(lines):
        line, stop = lines[start], start + 1
        is_remark = line.startswith("# ") and line.count('"') % 2
        has_quotes = '"' in line and quote != "none" and not is_remark
        if has_quotes and (quote or _needs_quoting(lines, start, delimiter, width)):
            record, cell = _patterns(delimiter)
            found = record.match(text, at)
            assert found  # Every line has its ending.
            if found[1]:
                yield TextRecord(start, len(lines), [], [], is_open=True)
                return
            line, stop = found[0], start + len(found[0].encode().splitlines())
            written = [c for c in cell.findall(line) if c or delimiter != SPACES]
        else:
            written = plain_cells(line, delimiter, width)
        cells = list(map(unquoted, written)) if quote != "none" and '"' in line else written
        # pandas writes a null as "" where it is alone on its line.
        if any(map(str.strip, written if len(cells) == 1 else cells)):
            yield TextRecord(start, stop, cells, written)
        at, start = at + len(line), stop


def ends(width: int) -> list[int]:
    return sorted({*range(min(width, _TELLING)), *range(max(0, width - _TELLING), width)})


def has_values(record: TextRecord) -> bool:
    return any(is_value(record.cells[index]) for index in ends(len(record.cells)))


class Splitting:
    """The first lines, as one delimiter splits them."""

    def __init__(self, lines: Sequence[str], delimiter: str, quote: Quote | None) -> None:
        self.delimiter, self.quote = delimiter, quote
        found = islice(records(lines, delimiter, quote), 4 * _TELLING)
        self.records = [record for record in found if not record.is_open]
        plain = [r for r in self.records if not lines[r.start].startswith("# ")]
        self.plain = plain or self.records
        valued = list(filter(has_values, self.plain))
        # Of two widths that are as common, the later one, since titles come first.
        widths = Counter(len(record.cells) for record in reversed(valued or self.plain))
        self.width = widths.most_common(1)[0][0] if widths else 0
        self.rows = [record for record in valued if len(record.cells) == self.width]
        self.lines_in_rows = sum(record.stop - record.start for record in self.rows)
        self.later = valued[len(valued) // 2 :][: _TELLING // 2]
        whole = [record.cells for record in self.later if len(record.cells) == self.width]
        # The columns of numbers or lists, among those at each end.
        self.numeric = [
            i for i in ends(self.width) if whole and column_kind(r[i] for r in whole) != "text"
        ]

    @classmethod
    def of(cls, lines: Sequence[str], delimiter: str, quote: Quote | None) -> "Splitting":
        """Most TSV has no quoting, so there it counts only if the lines need it to be even."""
        if quote or delimiter != "\t":
            return cls(lines, delimiter, quote or "double")
        readings = cls(lines, delimiter, None), cls(lines, delimiter, "double")
        whole = (r for r in readings if r is readings[0] or r.rows)
        return min(whole, key=lambda r: sum(len(each.cells) != r.width for each in r.plain))

    @cached_property
    def cells(self) -> tuple[str, ...]:
        return tuple(r.cells[index].strip() for r in self.later for index in ends(len(r.cells)))

    @cached_property
    def words(self) -> list[str]:
        return [cell for cell in self.cells if cell_kind(cell) == "text"]

    def let_go(self) -> None:
        """Of the cells, which take much memory if there are thousands."""
        self.records = self.plain = self.rows = self.later = []

    def is_comment(self, record: TextRecord) -> bool:
        """A row can start with # too, as an id or a spreadsheet's #N/A does."""
        cells = record.cells
        if not cells[0].startswith("#"):
            return False
        if 0 in self.numeric and (cells[0] == "#" or cells[0].startswith("# ")):
            return True
        return len(cells) != self.width and len(list(islice(filter(is_value, cells), 2))) < 2

    def passes_over(self, rival: str) -> bool:
        """Whether it takes for plain text what may be another reading's delimiter."""
        if rival == SPACES:  # Those belong in text, unless they stand between numbers.
            return any(all(map(is_value, word.split())) for word in self.words)
        return (self.delimiter, rival) == (SPACES, "\t") or any(rival in w for w in self.words)

    def merits(self, readings: list["Splitting"], asked: str | None) -> tuple[bool, ...]:
        """The weightiest first."""
        rivals = [other.delimiter for other in readings if other is not self and other.width > 1]
        above = [r for r in self.plain if self.rows and r.start < self.rows[0].start]
        is_there = any(other.delimiter == asked and other.width > 1 for other in readings)
        return (
            # A delimiter that is not there may have been given to say that spaces are in names.
            is_there or not (asked and self.delimiter == SPACES and self.words),
            2 * self.lines_in_rows >= max(other.lines_in_rows for other in readings),
            len({len(record.cells) for record in self.later}) == 1,
            is_there == (self.delimiter == asked),
            not any(map(self.passes_over, rivals))
            and not any(map(_PART_OF_A_LIST.search, self.words)),
            self.width > 1 and bool(above) and len(above[-1].cells) == self.width,
        )


def best_readings(
    lines: Sequence[str], quote: Quote | None, asked: str | None, is_binding: bool
) -> list[Splitting]:
    """One, unless there is doubt. If `asked` is not binding, it only settles doubt."""
    text = "".join(line for line in lines[: 2 * _TELLING] if not line.startswith("# "))
    # One column has no delimiter, and if it holds lists, their commas and spaces are none.
    tried = [d for d in DELIMITERS.values() if d in text or d == "," or (d == "\t" and "[" in text)]
    readings = [Splitting.of(lines, d, quote) for d in dict.fromkeys([asked, *tried]) if d]
    if len(readings) == 1 or (asked and is_binding and readings[0].width > 1 and readings[0].rows):
        return readings[:1]
    if not any(reading.rows for reading in readings):  # Words alone.
        widest = max(readings, key=lambda r: (r.delimiter != SPACES, r.width, r.delimiter == ","))
        return [readings[0] if asked else widest]
    merits = [reading.merits(readings, asked) for reading in readings]
    best = [reading for reading, own in zip(readings, merits, strict=True) if own == max(merits)]
    distinct: dict[tuple[str, ...], Splitting] = {}
    for reading in sorted(best, key=lambda r: r.width == 1 and r.delimiter != ","):
        distinct.setdefault(reading.cells if reading.width > 1 else (), reading)
    return list(distinct.values())
