"""Splits lines of delimited text into items of cells."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from mep_cli.formats.text.cell_kinds import cell_kind, is_value
from mep_cli.rules.hints import Quote

SPACES = " "  # As a delimiter, any run of white space.

_INSIDE_QUOTES = r'(?:[^"]++|"")*+'
_OPEN = re.compile(rf' *"{_INSIDE_QUOTES}')
_CLOSED = re.compile(rf' *"({_INSIDE_QUOTES})" *')
_STAYS_OPEN = re.compile(_INSIDE_QUOTES)
_BETWEEN_ASCII_SPACES = re.compile(r"\S+", re.ASCII)


@dataclass(frozen=True)
class SplitLine:
    """An item, a header or a comment. With a quoted line break, it takes several lines."""

    start: int  # The range of the given lines that it came from.
    stop: int
    cells: list[str]
    written: list[str]  # The cells with their quotes.
    has_stray_quote: bool = False  # One that would have opened a cell, and was taken for text.


class OpenQuote(Exception):
    """The lines end inside a quoted cell, or text follows the end of one that has several."""

    def __init__(self, start: int) -> None:
        self.start = start


def _unquoted(cell: str) -> str:
    closed = _CLOSED.fullmatch(cell) if '"' in cell else None
    return closed[1].replace('""', '"') if closed else cell


def _are_rows_alike(first: list[str], second: list[str]) -> bool:
    """Whether they have as many cells, with values in the same places."""
    if len(first) != len(second):
        return False
    below = [cell_kind(b) for a, b in zip(first, second, strict=True) if is_value(a)]
    return "text" not in below and bool(set(below) - {"empty"})


@dataclass(frozen=True)
class Splitter:
    delimiter: str
    quote: Quote | None = None  # If None, a quote that would swallow a whole row is text.
    width: int | None = None  # The cells of a row, once that is known.

    @cached_property
    def _cell(self) -> re.Pattern[str]:
        """A quoted cell, one whose quote stays open, or a plain one; and the delimiter after it."""
        if self.delimiter == SPACES:
            return re.compile(rf'("{_INSIDE_QUOTES}"(?=\s)|"{_INSIDE_QUOTES}\Z|\S+)')
        end = re.escape(self.delimiter)
        quoted = rf' *"{_INSIDE_QUOTES}(?:" *(?={end})|\Z)'
        return re.compile(rf"(?!\Z)({quoted}|[^{end}]*)(?:{end}|\Z)")

    def _plain_cells(self, line: str) -> list[str]:
        if self.delimiter == SPACES:
            # A no-break space is part of its cell, unless the row needs it as a separator.
            cells = _BETWEEN_ASCII_SPACES.findall(line)
            return cells if len(cells) == self.width else line.split()
        return line.rstrip("\r\n").split(self.delimiter)

    def _written_cells(self, text: str) -> list[str]:
        return self._cell.findall(text.rstrip("\r\n") + self.delimiter)

    def _is_blank(self, line: str) -> bool:
        return not line.strip(" \r\n" if self.delimiter == "\t" else None)

    def _has_quoting(self, line: str) -> bool:
        is_comment = line.startswith("# ") and line.count('"') % 2
        return '"' in line and self.quote != "none" and not is_comment

    def _would_swallow_a_row(self, lines: list[str], start: int) -> bool:
        rest = (lines[index] for index in range(start + 1, len(lines)))
        below = next((line for line in rest if not self._is_blank(line)), "")
        return _are_rows_alike(self._plain_cells(lines[start]), self._plain_cells(below))

    def _quoted_item(self, lines: list[str], start: int) -> SplitLine:
        written, stop = self._written_cells(lines[start]), start + 1
        if (
            _OPEN.fullmatch(written[-1])
            and not self.quote
            and self._would_swallow_a_row(lines, start)
        ):
            cells = self._plain_cells(lines[start])
            return SplitLine(start, stop, cells, cells, has_stray_quote=True)
        opened_on = start
        while _OPEN.fullmatch(written[-1]):
            while stop < len(lines) and _STAYS_OPEN.fullmatch(lines[stop]):
                stop += 1
            if stop == len(lines):
                raise OpenQuote(start)
            ending = lines[opened_on][len(lines[opened_on].rstrip("\r\n")) :]
            head = written.pop()[: -len(self.delimiter)] + ending
            rest = self._written_cells("".join([head, *lines[opened_on + 1 : stop + 1]]))
            if not _CLOSED.fullmatch(rest[0]):
                raise OpenQuote(start)
            written, opened_on, stop = written + rest, stop, stop + 1
        return SplitLine(start, stop, list(map(_unquoted, written)), written)

    def items(self, lines: list[str]) -> Iterator[SplitLine]:
        """Those that are not blank."""
        start = 0
        while start < len(lines):
            line = lines[start]
            if self._has_quoting(line):
                item = self._quoted_item(lines, start)
                yield item
                start = item.stop
                continue
            if not self._is_blank(line):
                cells = self._plain_cells(line)
                yield SplitLine(start, start + 1, cells, cells)
            start += 1

    def first_items(self, lines: list[str], limit: int) -> list[SplitLine]:
        """Up to any whose quote is still open."""
        found: list[SplitLine] = []
        with suppress(OpenQuote):
            for item in islice(self.items(lines), limit):
                found.append(item)
        return found


def is_comment(cells: list[str], width: int, first_is_number: bool) -> bool:
    """A row can start with # too, as an id or a spreadsheet's #N/A does."""
    if not cells[0].startswith("#"):
        return False
    if first_is_number and (cells[0] == "#" or cells[0].startswith("# ")):
        return True
    return len(cells) != width and len(list(islice(filter(is_value, cells), 2))) < 2
