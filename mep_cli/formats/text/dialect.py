"""Works out how delimited text is laid out, from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from mep_cli.formats.interface import OpenOptions
from mep_cli.formats.refusals import EmptyFile
from mep_cli.formats.text.cell_kinds import cell_kind, column_kind, is_value
from mep_cli.formats.text.cells import Decimal
from mep_cli.formats.text.delimiters import (
    ITEMS,
    ends,
    fitting_delimiters,
    has_values,
    without_comments,
)
from mep_cli.formats.text.splitting import SPACES, SplitLine, Splitter, is_comment
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import DELIMITERS
from mep_cli.rules.limits import check_classes, check_header_size

_OPENS_LIST = re.compile(r"\[\s*[-+.0-9eE]+\s*$")
_CLOSES_LIST = re.compile(r"\s*[-+.0-9eE]+\s*\]")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


@dataclass(frozen=True)
class Header:
    names: list[str]
    # As they stand in the file, with None for one that is left out. None if they are a comment.
    written: Sequence[str | None] | None


@dataclass(frozen=True)
class Dialect:
    splitter: Splitter
    decimal: Decimal
    width: int
    header: Header | None
    skipped: int  # Lines before the first row.
    titles: int  # Those of them that are neither the header nor blank.
    first_is_number: bool  # If so, a line that starts with "# " cannot be a row.
    doubtful: bool  # The first row is of integers above floats, so it may be a header after all.


def _splitters(lines: list[str], options: OpenOptions) -> list[Splitter]:
    """Those that fit. What the user said binds the scores' file, and others that are like it."""
    hints, lead = options.hints, options.lead.delimiter if options.lead else None
    found = fitting_delimiters(lines, None if lead else hints.quote, hints.delimiter, not lead)
    return [Splitter(d, hints.quote if lead in (None, d) else None) for d in found]


def _splitter(name: str, lines: list[str], options: OpenOptions) -> Splitter:
    found = _splitters(lines, options)
    if len(found) > 1:
        names = {delimiter: name for name, delimiter in DELIMITERS.items()}
        flags = " or ".join(f"--delimiter {names[splitter.delimiter]}" for splitter in found)
        raise MepError(f"{name}: cannot tell what separates its cells. Add {flags}.")
    return found[0]


def _counts_from_zero(cells: list[str]) -> bool:
    """Whether the numbers among the cells are 0, 1, 2 and so on, as pandas names its columns."""
    numbers = (cell.strip() for cell in cells if is_value(cell))
    return next(numbers, None) == "0" and all(cell == str(i) for i, cell in enumerate(numbers, 1))


def _has_spaces_after_commas(item: SplitLine) -> bool:
    return len(item.cells) > 1 and all(cell.startswith(" ") for cell in item.cells[1:])


def is_settled(lines: list[str], options: OpenOptions) -> bool:
    """Whether these first lines of a pipe show a row for certain, so that no more are needed."""
    splitter, *others = _splitters(lines, options)
    found = splitter.first_items(without_comments(lines), ITEMS)
    if others or not found or not has_values(found[-1]) or found[-1].cells[0].startswith("#"):
        return False
    cells = found[-1].cells
    if len(cells) > 1 and _counts_from_zero(cells):
        return False
    all_values = all(is_value(cells[i]) for i in ends(len(cells)))
    return all_values or (len(found) > 1 and len(found[-2].cells) == len(cells))


class _Sample:
    def __init__(self, name: str, lines: list[str], options: OpenOptions) -> None:
        self.name, self.options, self.said_header = name, options, options.hints.header
        # If the scores are in another text, the names in its header.
        self.lead_names = options.lead.header_names if options.lead else None
        self.splitter = _splitter(name, lines, options)
        self.delimiter = self.splitter.delimiter
        self.found = self.splitter.first_items(lines, 4 * ITEMS)
        if not any(line.strip(' \t\r\n"') for line in lines):
            raise EmptyFile(f"{name}: has no rows. Check the command that wrote it.")
        if not self.found:
            raise MepError(
                f"{name}: has no rows, or a quote that never closes. Check the file or, if its "
                "quotes are part of the text, add --quote none."
            )
        plain = [r for r in self.found if not lines[r.start].startswith("# ")] or self.found
        valued = [item for item in plain if has_values(item)]
        # Of two widths that are as common, the later one, since titles come first.
        self.width = Counter(len(r.cells) for r in reversed(valued or plain)).most_common(1)[0][0]
        check_classes(self.width, name)
        rows = [item.cells for item in valued if len(item.cells) == self.width]
        rows = rows[-ITEMS:][min(len(rows), ITEMS) // 2 :]
        self.numeric = [
            i for i in ends(self.width) if rows and column_kind(r[i] for r in rows) != "text"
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
        return bool(kinds - {"empty"}) and not self._is_comment(index)

    def _is_whole(self, index: int) -> bool:
        return len(self.found[index].cells) == self.width and not self._is_comment(index)

    def _is_null_row(self, index: int) -> bool:
        cells = self.found[index].cells
        return self._is_whole(index) and all(cell_kind(cells[i]) == "empty" for i in self.numeric)

    def first_row(self) -> int:
        """The index of the first item that can be a row."""
        first = next(filter(self._is_row, range(len(self.found))), None)
        if first is not None:
            may_be_names = self.width > 1 and _counts_from_zero(self.found[first].cells)
            while first and not may_be_names and self._is_null_row(first - 1):
                first -= 1
            return first
        # Names alone, or words all the way down.
        first = next(i for i, item in enumerate(self.found) if len(item.cells) == self.width)
        repeats = any(item.cells == self.found[first].cells for item in self.found[first + 1 :])
        is_header = not repeats if self.said_header is None else self.said_header
        return first + 1 if is_header else first

    def _check_one_header(self, index: int) -> None:
        """Of two whole lines of words, the first may be a title, or the second a failed row."""
        above, below = self.found[index - 1], self.found[index]
        if not index or above.stop < below.start or not self._is_whole(index - 1):
            return
        is_prose = _has_spaces_after_commas(above) and not _has_spaces_after_commas(below)
        is_padded = self.width > 1 and not any(above.cells[1:])
        shows_in_counts = self.width == 1 and not self.options.holds_scores
        if not (is_prose or is_padded or shows_in_counts):
            raise MepError(
                f"{self.name}: cannot tell whether line {above.start + 1} or line "
                f"{below.start + 1} is its header. If the first is a title, remove it. If the "
                "second is a row, give it numbers or remove it."
            )

    def _check_no_header_is_lost(self, index: int) -> None:
        """A short row between the header and the others would make titles of both."""
        above, below = self.found[index - 1], self.found[index]
        is_plain = self.delimiter != SPACES and not _has_spaces_after_commas(above)
        is_header = index and is_plain and self._is_whole(index - 1) and all(above.cells[1:])
        if (
            is_header
            and self.width > 1
            and len(below.cells) != self.width
            and not self._is_comment(index)
        ):
            raise MepError(
                f"{self.name}: line {below.start + 1} has {len(below.cells)} fields, but the "
                f"others have {self.width}. Mend or remove it."
            )

    def _rows_end_with_delimiter(self, first: int) -> bool:
        return {item.cells[-1] for item in self.found[first:]} == {""}

    def _has_row_names(self, first: int) -> bool:
        """R gives its column of row names no name, which leaves the header one cell short."""
        rows = self.found[first : first + 2]
        counts = [item.cells[0] for item in rows] in (["0", "1"], ["1", "2"], ["1"])
        is_quoted = all(item.written[0].startswith('"') for item in rows)
        return counts or is_quoted or 0 not in self.numeric

    def header_above(self, first: int) -> Header | None:
        """The item before the first row, if it has a name for each column."""
        if not first:
            return None
        plain = next((i for i in reversed(range(first)) if not self._is_comment(i)), None)
        # Comments may come between the header and the rows.
        index = plain if plain is not None and self._is_whole(plain) else first - 1
        item = self.found[index]
        names, header = item.cells, Header(item.cells, item.written)
        if names[0].startswith("# ") or (names[0] == "#" and self.delimiter == SPACES):
            header = Header(names[1:] if names[0] == "#" else [names[0][2:], *names[1:]], None)
        elif len(names) == self.width - 1 > 1 and self._rows_end_with_delimiter(first):
            header = Header([*names, ""], [*item.written, ""])
        elif len(names) == self.width - 1 > 1 and self._has_row_names(first):
            header = Header(["", *names], [None, *item.written])
        is_padded_title = self.width > 1 and not any(header.names[1:])
        if len(header.names) != self.width or is_padded_title:
            self._check_no_header_is_lost(index)
            return None
        if header.written and self.said_header is False and self.lead_names is None:
            raise MepError(
                f"{self.name}: line {item.start + 1} holds names, not numbers. "
                "Leave out --no-header."
            )
        if header.written:
            self._check_one_header(index)
        return header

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
        return spaced or len(set(names)) < len(names) or self.said_header is True

    def numbers_are_names(self, first: int) -> bool:
        """Judge a first line that could be a row."""
        cells, options, rest = self.found[first].cells, self.options, self._rows_after(first)
        counting = _counts_from_zero(cells)
        if self.said_header is not None:
            # The flag speaks of the scores' file, and of other files that start the same way.
            is_targets = options.lead and options.holds_scores and "float" in map(cell_kind, cells)
            alike = self.lead_names == tuple(cells) or counting
            alike |= self.lead_names is None and not is_targets
            return self.said_header and alike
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


def sniff(name: str, lines: list[str], options: OpenOptions) -> Dialect:
    sample = _Sample(name, lines, options)
    first = sample.first_row()
    header, doubtful = sample.header_above(first), False
    if first < len(sample.found) and len(cells := sample.found[first].cells) == sample.width:
        stands_out = sample.stands_out(first)
        # A comment or a title can look like names, above the real ones.
        is_overruled = header and (
            not header.written or (stands_out and sample.may_be_a_title(header.names))
        )
        may_be_header = not header or (is_overruled and _counts_from_zero(cells))
        if may_be_header and sample.numbers_are_names(first):
            header, first = Header(cells, sample.found[first].written), first + 1
        elif stands_out and options.hints.header is None:
            doubtful = not header or _counts_from_zero(cells)
    sample.check_no_list_is_split(first)
    if header:
        check_header_size(sum(map(len, header.names)) + sample.width, name)
    return Dialect(
        splitter=sample.splitter,
        decimal=sample.decimal(first),
        width=sample.width,
        header=header and Header([cell.strip() for cell in header.names], header.written),
        skipped=sample.found[first - 1].stop if first else 0,
        titles=first - 1 if header else first,
        first_is_number=0 in sample.numeric,
        doubtful=doubtful,
    )
