"""Finds the delimiter from the first lines of a text. If two fit, the user is asked."""

import re
from collections import Counter
from collections.abc import Callable

from mep_cli.formats.text.cell_kinds import cell_kind, is_value
from mep_cli.formats.text.splitting import SPACES, SplitLine, Splitter
from mep_cli.rules.hints import DELIMITERS, Quote

# So many items, and so many cells at each end of them, decide.
ITEMS = 64
_CELLS = 64
_PART_OF_A_LIST = re.compile(r"\[\s*[-+.0-9eE]*\s*$|^\s*[-+.0-9eE]+\s*\]")


def ends(width: int) -> list[int]:
    return sorted({*range(min(width, _CELLS)), *range(max(0, width - _CELLS), width)})


def has_values(item: SplitLine) -> bool:
    return any(is_value(item.cells[i]) for i in ends(len(item.cells)))


def without_comments(lines: list[str]) -> list[str]:
    return [line for line in lines if not line.startswith("# ")] or lines


class _Reading:
    """The first lines, as one delimiter splits them."""

    def __init__(self, lines: list[str], splitter: Splitter) -> None:
        self.delimiter = splitter.delimiter
        items = splitter.first_items(lines, ITEMS)
        valued = [item for item in items if has_values(item)]
        widths = Counter(len(item.cells) for item in reversed(valued or items))
        self.width = widths.most_common(1)[0][0] if widths else 0
        self.rows = [item for item in valued if len(item.cells) == self.width]
        later = valued[len(valued) // 2 :]  # Titles and headers come first.
        self.is_even = len({len(item.cells) for item in later}) == 1
        above = [item for item in items if self.rows and item.start < self.rows[0].start]
        self.has_header = bool(above) and len(above[-1].cells) == self.width
        self.cells = [item.cells[i].strip() for item in later for i in ends(len(item.cells))]
        self.words = [cell for cell in self.cells if cell_kind(cell) == "text"]

    def passes_over(self, rival: str) -> bool:
        """Whether it takes for plain text what may be another reading's delimiter."""
        if self.delimiter == SPACES and rival == "\t":
            return True
        if rival == SPACES:  # Those belong in text, unless they stand between numbers.
            return any(all(map(is_value, word.split())) for word in self.words)
        return any(rival in word for word in self.words)

    def is_clean(self, readings: list["_Reading"]) -> bool:
        rivals = (other.delimiter for other in readings if other is not self and other.width > 1)
        return not any(map(self.passes_over, rivals)) and not any(
            map(_PART_OF_A_LIST.search, self.words)
        )


def _narrowed(readings: list[_Reading], test: Callable[[_Reading], bool]) -> list[_Reading]:
    return list(filter(test, readings)) or readings


def fitting_delimiters(
    lines: list[str], quote: Quote | None, asked: str | None, is_binding: bool
) -> list[str]:
    """One, unless there is doubt. If `asked` is not binding, it only settles doubt."""
    lines = without_comments(lines)
    signs = {
        d for d in (*DELIMITERS.values(), "[") if any(d in line for line in lines[: 2 * ITEMS])
    }
    # One column has no delimiter, and if it holds lists, their commas and spaces are none.
    tried = [
        d for d in DELIMITERS.values() if d in signs or d == "," or (d == "\t" and "[" in signs)
    ]
    tried = list(dict.fromkeys([asked, *tried] if asked else tried))
    if len(tried) == 1:
        return tried
    readings = [_Reading(lines, Splitter(delimiter, quote)) for delimiter in tried]
    is_there = bool(asked) and readings[0].width > 1
    if asked and is_there and is_binding and readings[0].rows:
        return [asked]
    if asked and not is_there:  # It may be there to say that spaces are part of names.
        readings = _narrowed(readings, lambda r: r.delimiter != SPACES or not r.words)

    most = max(len(reading.rows) for reading in readings)
    if not most:  # Words alone.
        widest = max(readings, key=lambda r: (r.delimiter != SPACES, r.width, r.delimiter == ","))
        return [asked or widest.delimiter]
    readings = _narrowed(readings, lambda r: 2 * len(r.rows) >= most)
    readings = _narrowed(readings, lambda r: r.is_even)
    readings = _narrowed(readings, lambda r: (r.delimiter == asked) == is_there)
    distinct: dict[tuple[str, ...], _Reading] = {}
    for reading in sorted(readings, key=lambda r: r.width == 1 and r.delimiter != ","):
        # Readings of one column are the same, whatever they make of the titles.
        distinct.setdefault(tuple(reading.cells) if reading.width > 1 else (), reading)
    rivals = list(distinct.values())
    readings = _narrowed(rivals, lambda r: r.is_clean(rivals))
    return [reading.delimiter for reading in _narrowed(readings, lambda r: r.has_header)]
