"""Works out how delimited text is laid out, from its first lines."""

import re
from dataclasses import dataclass, replace

from mep_cli.formats.interface import OpenOptions
from mep_cli.formats.refusals import EmptyFile
from mep_cli.formats.text.cell_kinds import cell_kind, is_value
from mep_cli.formats.text.cells import Decimal
from mep_cli.formats.text.delimiters import (
    ITEMS,
    ends,
    fitting_delimiters,
    has_values,
    without_comments,
)
from mep_cli.formats.text.header import Doubt, Header, counts_from_zero, find_top
from mep_cli.formats.text.sample import Sample
from mep_cli.formats.text.splitting import SplitLine, Splitter
from mep_cli.rules.errors import MepError
from mep_cli.rules.hints import DELIMITERS
from mep_cli.rules.limits import check_classes, check_header_size

_OPENS_LIST = re.compile(r"\[\s*[-+.0-9eE]+\s*$")
_CLOSES_LIST = re.compile(r"\s*[-+.0-9eE]+\s*\]")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")


@dataclass(frozen=True)
class Dialect:
    splitter: Splitter
    decimal: Decimal
    width: int
    header: Header | None
    doubt: Doubt | None
    skipped: int  # Lines before the first row.
    titles: int  # Those of them that are neither the header nor blank.
    first_is_number: bool  # If so, a line that starts with "# " cannot be a row.


def _are_class_names(lines: list[str], options: OpenOptions) -> bool:
    """Whether each line, below a header if there is one, names a column of the scores."""
    names, lead = set(filter(None, map(str.strip, lines[1:ITEMS] or lines))), options.lead
    return bool(lead and names and all(not is_value(n) and lead.has_floats(n) for n in names))


def _splitters(lines: list[str], options: OpenOptions) -> list[Splitter]:
    """Those that fit. What the user said binds the scores' file, and others that are like it."""
    if _are_class_names(lines, options):  # Their spaces and commas separate nothing.
        return [Splitter("\t")]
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


def is_settled(lines: list[str], options: OpenOptions) -> bool:
    """Whether these first lines of a pipe show a row for certain, so that no more are needed."""
    splitter, *others = _splitters(lines, options)
    found = splitter.first_items(without_comments(lines), ITEMS)
    if others or not found or not has_values(found[-1]) or found[-1].cells[0].startswith("#"):
        return False
    cells = found[-1].cells
    if len(cells) > 1 and counts_from_zero(cells):
        return False
    all_values = all(is_value(cells[i]) for i in ends(len(cells)))
    return all_values or (len(found) > 1 and len(found[-2].cells) == len(cells))


def _check_no_list_is_split(name: str, row: SplitLine) -> None:
    """Its inner values would pass for columns, and its first and last for words."""
    if any(map(_OPENS_LIST.search, row.cells)) and any(map(_CLOSES_LIST.match, row.cells)):
        raise MepError(
            f"{name}: line {row.start + 1} has a list without quotes around it. "
            "Quote it or, if this is JSON Lines, remove the lines above the first row."
        )


def _decimal(sample: Sample, first_row: int) -> Decimal:
    numbers = (row[i] for row in sample.rows_from(first_row) for i in sample.numeric)
    cells = [cell for cell in numbers if cell_kind(cell) == "float"]
    floats = "".join(cells)
    if sample.delimiter != ";" and all(_THOUSANDS.fullmatch(cell.strip()) for cell in cells):
        return "point"  # 1,200 could mean either, so it is refused as no number.
    if "." in floats or sample.width == 1:
        return "point"
    if "," in floats:
        return "comma"
    return "either" if sample.delimiter == ";" else "point"


def sniff(name: str, lines: list[str], options: OpenOptions) -> Dialect:
    if not any(line.strip(' \t\r\n"') for line in lines):
        raise EmptyFile(f"{name}: has no rows. Check the command that wrote it.")
    splitter = _splitter(name, lines, options)
    if not splitter.first_items(lines, 1):
        raise MepError(
            f"{name}: has no rows, or a quote that never closes. Check the file or, if its "
            "quotes are part of the text, add --quote none."
        )
    sample = Sample(lines, splitter)
    check_classes(sample.width, name)
    top = find_top(name, sample, options)
    header, first = top.header, top.first_row
    if first < len(sample.items):
        _check_no_list_is_split(name, sample.items[first])
    if header:
        check_header_size(sum(map(len, header.names)) + sample.width, name)
    return Dialect(
        splitter=splitter,
        decimal=_decimal(sample, first),
        width=sample.width,
        header=header and replace(header, names=[cell.strip() for cell in header.names]),
        doubt=top.doubt,
        skipped=sample.items[first - 1].stop if first else 0,
        titles=first - max(1, len(header.written)) if header else first,
        first_is_number=0 in sample.numeric,
    )
