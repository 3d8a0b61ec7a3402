"""Works out how delimited text is laid out, from its first lines."""

import re
from collections import Counter
from dataclasses import dataclass

from mep_cli.formats.interface import TextOptions
from mep_cli.formats.text.cells import Decimal, cell_kind
from mep_cli.formats.text.splitting import SPACES, SplitLine, is_comment, whole_items
from mep_cli.formats.text.table import column_kind
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import check_classes

_DELIMITERS = (",", "\t", ";", "|", SPACES)
_VALUES = {"int", "float", "bool", "list"}
# So many items, and so many cells at each end of them, decide.
_ITEMS = 64
_CELLS = 64
_OPENS_LIST = re.compile(r"\[\s*[-+.0-9eE]+\s*$")
_CLOSES_LIST = re.compile(r"\s*[-+.0-9eE]+\s*\]")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: Decimal
    width: int
    names: list[str] | None
    header_is_comment: bool
    skipped: int  # Lines before the first row.
    titles: int  # Those of them that are neither the header nor blank.
    first_is_number: bool  # If so, a line that starts with # cannot be a row.
    doubtful: bool  # The first row is of integers above floats, so it may be a header after all.


def _ends(width: int) -> list[int]:
    return sorted({*range(min(width, _CELLS)), *range(max(0, width - _CELLS), width)})


def _has_values(item: SplitLine) -> bool:
    cells = item.cells
    return any(cell_kind(cells[i]) in _VALUES for i in _ends(len(cells)))


def _without_comments(lines: list[str]) -> list[str]:
    return [line for line in lines if not line.startswith("# ")] or lines


def _misfit(lines: list[str], delimiter: str) -> tuple[bool, bool, float]:
    """How badly a delimiter fits: it yields no values, rows of unlike widths, or much text."""
    found = whole_items(lines, delimiter, _ITEMS)
    rows = [item for item in found if _has_values(item)]
    if not rows:
        return True, delimiter == SPACES, -max((len(item.cells) for item in found), default=0)
    rows = rows[len(rows) // 2 :]  # Titles and headers come first.
    cells = [
        item.cells[i]
        for item in found
        if item.start >= rows[0].start
        for i in _ends(len(item.cells))
    ]
    text = sum(len(cell) for cell in cells if cell_kind(cell) == "text")
    return False, len({len(item.cells) for item in rows}) > 1, text / sum(map(len, cells))


def _delimiter(lines: list[str]) -> str:
    lines = _without_comments(lines)
    signs = {d for d in (*_DELIMITERS, "[") if any(d in line for line in lines[: 2 * _ITEMS])}
    # One column has no delimiter, and if it holds lists, their commas and spaces are none.
    present = [d for d in _DELIMITERS if d in signs or d == "," or (d == "\t" and "[" in signs)]
    return present[0] if len(present) == 1 else min(present, key=lambda d: _misfit(lines, d))


def _counts_from_zero(cells: list[str]) -> bool:
    """Whether the numbers among the cells are 0, 1, 2 and so on, as pandas names its columns."""
    numbers = (cell.strip() for cell in cells if cell_kind(cell) in _VALUES)
    return next(numbers, None) == "0" and all(cell == str(i) for i, cell in enumerate(numbers, 1))


def is_settled(lines: list[str]) -> bool:
    """Whether these first lines of a pipe show a row for certain, so that no more are needed."""
    found = whole_items(_without_comments(lines), _delimiter(lines), _ITEMS)
    if not found or not _has_values(found[-1]) or found[-1].cells[0].startswith("#"):
        return False
    cells = found[-1].cells
    if len(cells) > 1 and _counts_from_zero(cells):
        return False
    all_values = all(cell_kind(cells[i]) in _VALUES for i in _ends(len(cells)))
    return all_values or (len(found) > 1 and len(found[-2].cells) == len(cells))


class _Sample:
    def __init__(self, name: str, lines: list[str], options: TextOptions) -> None:
        self.name, self.options = name, options
        self.delimiter = _delimiter(lines)
        self.found = whole_items(lines, self.delimiter, 4 * _ITEMS)
        if not self.found:
            raise MepError(f"{name}: has no rows, or a quote that never closes. Check the file.")
        plain = [r for r in self.found if not lines[r.start].startswith("# ")] or self.found
        valued = [item for item in plain if _has_values(item)]
        # Of two widths that are as common, the later one, since titles come first.
        self.width = Counter(len(r.cells) for r in reversed(valued or plain)).most_common(1)[0][0]
        check_classes(self.width, name)
        rows = [item.cells for item in valued if len(item.cells) == self.width]
        rows = rows[-_ITEMS:][min(len(rows), _ITEMS) // 2 :]
        self.numeric = [
            i for i in _ends(self.width) if rows and column_kind(r[i] for r in rows) != "text"
        ]

    def _is_comment(self, index: int) -> bool:
        return is_comment(self.found[index].cells, self.width, 0 in self.numeric)

    def _is_row(self, index: int) -> bool:
        cells = self.found[index].cells
        numeric = [cells[i] for i in self.numeric if i < len(cells)]
        kinds = {cell_kind(cell) for cell in numeric}
        if "text" in kinds:  # A row with a typo must not pass for a header.
            sure = (cell_kind(c) in ("float", "list") and not c.isalpha() for c in numeric)
            return len(cells) == self.width and any(sure) and not self._is_comment(index)
        return bool(kinds & _VALUES) and not self._is_comment(index)

    def _is_failed_row(self, index: int) -> bool:
        """One of nulls, or of the same word over and over, which no header is."""
        cells = self.found[index].cells
        if len(cells) != self.width or self._is_comment(index):
            return False
        words = [cells[i] for i in self.numeric if cell_kind(cells[i]) == "text"]
        has_header = index > 0 and len(self.found[index - 1].cells) == self.width
        repeated = len(words) > 1 and len(set(words)) == 1 and has_header
        return repeated or all(cell_kind(cells[i]) == "empty" for i in self.numeric)

    def first_row(self) -> int:
        """The index of the first item that can be a row."""
        first = next(filter(self._is_row, range(len(self.found))), None)
        if first is not None:
            may_be_names = self.width > 1 and _counts_from_zero(self.found[first].cells)
            while first and not may_be_names and self._is_failed_row(first - 1):
                first -= 1
            return first
        # Names alone, or words all the way down.
        first = next(i for i, item in enumerate(self.found) if len(item.cells) == self.width)
        repeats = any(item.cells == self.found[first].cells for item in self.found[first + 1 :])
        is_header = not repeats if self.options.header is None else self.options.header
        return first + 1 if is_header else first

    def names_above(self, first: int) -> tuple[list[str] | None, bool]:
        """The names in the item before the first row, and whether that is a comment."""
        if not first:
            return None, False
        plain = next((i for i in reversed(range(first)) if not self._is_comment(i)), None)
        names = self.found[first - 1].cells
        if plain is not None and len(self.found[plain].cells) == self.width:
            names = self.found[plain].cells  # Comments may come between the header and the rows.
        comment = names[0].startswith("# ") or (names[0] == "#" and self.delimiter == SPACES)
        if comment:
            names = names[1:] if names[0] == "#" else [names[0][2:], *names[1:]]
        elif len(names) == self.width - 1 > 1 and self.delimiter != SPACES:
            starts = [item.cells[0] for item in self.found[first : first + 2]]
            if starts in (["0", "1"], ["1", "2"]) or 0 not in self.numeric:
                names = ["", *names]  # R gives its column of row names no name.
        padded_title = self.width > 1 and not any(names[1:])
        if len(names) != self.width or padded_title:
            return None, False
        if self.options.header is False and not comment and self.options.first_header is None:
            raise MepError(
                f"{self.name}: line {self.found[first - 1].start + 1} holds names, not numbers. "
                "Leave out --no-header."
            )
        return names, comment

    def _rows_after(self, first: int) -> list[list[str]]:
        return [r.cells for r in self.found[first + 1 :] if len(r.cells) == self.width]

    def stands_out(self, first: int) -> bool:
        """Whether an item is of integers, above rows that have none in those columns."""
        cells, rest = self.found[first].cells, self._rows_after(first)
        kinds = {i: cell_kind(cells[i]) for i in self.numeric if cells[i] or i}
        below = {cell_kind(row[i]) for row in rest for i in kinds}
        return set(kinds.values()) == {"int"} and bool(below - {"empty"}) and "int" not in below

    def may_be_a_title(self, names: list[str]) -> bool:
        spaced = self.delimiter == SPACES or all(name.startswith(" ") for name in names[1:])
        return spaced or len(set(names)) < len(names) or self.options.header is True

    def numbers_are_names(self, first: int) -> bool:
        """Judge a first line that could be a row."""
        cells, options, rest = self.found[first].cells, self.options, self._rows_after(first)
        counting = _counts_from_zero(cells)
        if options.header is not None:
            # The flag speaks of the first argument, and of other files that start the same way.
            alike = options.first_header in (None, tuple(cells)) or counting
            return options.header and alike
        if self.width == 1:  # pandas calls a Series 0, which is also the commonest label.
            return counting and bool(rest) and all(cell_kind(row[0]) == "list" for row in rest)
        if (counting and not cells[0]) or ((counting or not cells[0]) and self.stands_out(first)):
            return True
        if not counting:
            return False
        if not options.holds_scores:
            # A line 0,1,2 above rows of 0 and 1 is the header of a mask, which never holds a 2.
            # Any other is taken for a row. If it is not one, the counts of rows will differ.
            return self.width > 2 and bool(rest) and all(set(r) <= {"0", "1"} for r in rest)
        raise MepError(
            f"{self.name}: cannot tell whether its first line ({','.join(cells[:4])}) is a row or "
            "pandas' column names. Add --header or --no-header."
        )

    def check_no_list_is_split(self, first: int) -> None:
        """Its inner values would pass for columns, and its first and last for words."""
        for item in self.found[first : first + 1]:
            if any(map(_OPENS_LIST.search, item.cells)) and any(
                map(_CLOSES_LIST.match, item.cells)
            ):
                raise MepError(
                    f"{self.name}: line {item.start + 1} has a list without quotes around it. "
                    "Quote it or, if this is JSON Lines, remove the lines above the first row."
                )

    def decimal(self, first: int) -> Decimal:
        rows = [item.cells for item in self.found[first:] if len(item.cells) == self.width]
        cells = [r[i] for r in rows for i in self.numeric if cell_kind(r[i]) == "float"]
        floats = "".join(cells)
        if self.delimiter != ";" and all(_THOUSANDS.fullmatch(cell.strip()) for cell in cells):
            return "point"  # 1,200 could mean either, so it is refused as no number.
        if "." in floats or self.width == 1 or ("," not in floats and self.delimiter != ";"):
            return "point"
        return "comma" if "," in floats else "either"


def sniff(name: str, lines: list[str], options: TextOptions) -> Dialect:
    sample = _Sample(name, lines, options)
    first = sample.first_row()
    names, comment = sample.names_above(first)
    doubtful = False
    if first < len(sample.found) and len(cells := sample.found[first].cells) == sample.width:
        stands_out = sample.stands_out(first)
        # A comment or a title can look like names, above the real ones.
        overruled = names is not None and (comment or (stands_out and sample.may_be_a_title(names)))
        may_be_header = names is None or (overruled and _counts_from_zero(cells))
        if may_be_header and sample.numbers_are_names(first):
            names, comment, first = cells, False, first + 1
        elif stands_out and options.header is None:
            doubtful = names is None or _counts_from_zero(cells)
    sample.check_no_list_is_split(first)
    return Dialect(
        delimiter=sample.delimiter,
        decimal=sample.decimal(first),
        width=sample.width,
        names=None if names is None else [cell.strip() for cell in names],
        header_is_comment=comment,
        skipped=sample.found[first - 1].stop if first else 0,
        titles=first if names is None else first - 1,
        first_is_number=0 in sample.numeric,
        doubtful=doubtful,
    )
