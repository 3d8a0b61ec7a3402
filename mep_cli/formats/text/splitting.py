"""Splits lines of delimited text into items of cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from mep_cli.rules.limits import MAX_LINE_BYTES

SPACES = " "  # As a delimiter, any run of white space.
_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class SplitLine:
    """An item, a header or a comment. With a quoted line break, it takes several lines."""

    start: int  # The range of the given lines that it came from.
    stop: int
    cells: list[str]


class OpenQuote(Exception):
    """The lines end inside a quoted cell."""

    def __init__(self, start: int) -> None:
        self.start = start


def _split(line: str, delimiter: str) -> list[str]:
    return line.split() if delimiter == SPACES else line.rstrip("\r\n").split(delimiter)


def is_comment(cells: list[str], width: int, first_is_number: bool) -> bool:
    """A row can start with # too, as an id or a spreadsheet's #N/A does."""
    spaced = cells[0] == "#" or cells[0].startswith("# ")
    return (spaced and first_is_number) or (cells[0].startswith("#") and len(cells) != width)


def split_items(lines: Iterable[str], delimiter: str) -> Iterator[SplitLine]:
    """The items that are not blank. A quoted cell may span lines."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    numbered = enumerate(lines)

    def lines_from(start: int, line: str) -> Iterator[str]:
        yield line.strip() + "\n" if delimiter == SPACES else line
        for _, more in numbered:
            yield more
        raise OpenQuote(start)

    for start, line in numbered:
        if not line.strip(" \r\n" if delimiter == "\t" else None):
            continue
        if '"' not in line or (line.startswith("# ") and line.count('"') % 2):
            yield SplitLine(start, start + 1, _split(line, delimiter))
        else:
            # A space between a delimiter and a quote counts only outside other quotes.
            spaced = delimiter == SPACES or f'{delimiter} "' in _QUOTED.sub('"', line)
            rest = lines_from(start, line)
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=spaced, strict=True)
            try:
                cells = next(reader)
            except csv.Error:  # Text follows a closing quote, so the quotes are part of the text.
                if reader.line_num > 1:
                    raise OpenQuote(start) from None
                cells = _split(line, delimiter)
            yield SplitLine(start, start + reader.line_num, cells)


def whole_items(lines: Iterable[str], delimiter: str, limit: int) -> list[SplitLine]:
    """The first items, up to any whose quote is still open."""
    found: list[SplitLine] = []
    with suppress(OpenQuote):
        for item in islice(split_items(lines, delimiter), limit):
            found.append(item)
    return found
