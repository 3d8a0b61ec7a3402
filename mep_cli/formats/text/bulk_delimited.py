"""Splits a whole run of delimited text at once, if each of its lines is a regular row.

Anything else is left to `splitting.py`, which goes line by line and gives the errors. pyarrow's CSV
reader is no faster here, and it does not tell which cells had quotes, which the output keeps.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import leaf_values
from mep_cli.formats.text import spans
from mep_cli.formats.text.cells import are_filled, flags
from mep_cli.formats.text.spans import LINE_FEED, QUOTE, Cells
from mep_cli.formats.text.splitting import SPACES, Splitter


class Split(NamedTuple):
    """The cells, item by item."""

    values: Cells
    written: Cells | None = None  # With their quotes, if any has some.


def _split_at_spaces(data: bytes, width: int) -> Split | None:
    if QUOTE in data:
        return None
    cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(spans.lines_of(data)))
    is_regular = (leaf_values(cells.value_lengths())[0] == width).all()
    return Split(Cells.of(cells.flatten())) if is_regular else None


def _quotes_enclose_cells(data: np.ndarray, quotes: np.ndarray, delimiter: int) -> bool:
    """A doubled quote counts as one that closes and one that opens again."""
    neighbours = np.concatenate([data[quotes[::2] - 1], data[quotes[1::2] + 1]])
    return bool(np.isin(neighbours, [delimiter, LINE_FEED, QUOTE], kind="sort").all())


def _unquoted(written: Cells, are_quoted: np.ndarray) -> Cells:
    quoted = np.flatnonzero(are_quoted)
    inside = pc.binary_slice(written[quoted].gathered().view(pa.large_binary()), 1, -1)
    return written.replaced(quoted, pc.replace_substring(inside, '""', '"').view(pa.large_string()))


def _split_at(data: bytes, delimiter: int, has_quoting: bool, width: int) -> Split | None:
    values = np.frombuffer(data, np.uint8)
    ends, signs = spans.find_signs(data, bytes([delimiter, LINE_FEED, *[QUOTE] * has_quoting]))
    if has_quoting:
        is_quote, is_inside = signs == QUOTE, spans.are_in_quotes(signs)
        if (is_inside & (signs == LINE_FEED)).any():
            return None
        if not _quotes_enclose_cells(values, ends[is_quote], delimiter):
            return None
        separates = ~(is_quote | is_inside)
        ends, signs = ends[separates], signs[separates]
    ends_line = signs == LINE_FEED
    if np.count_nonzero(ends_line) * width != len(ends) or not ends_line[width - 1 :: width].all():
        return None
    starts = spans.starts_after(ends)
    written = Cells.between(data, starts, ends)
    if not has_quoting:
        return Split(written)
    return Split(_unquoted(written, values.take(starts) == QUOTE), written)


def _may_hold_other_lines(data: bytes, cells: Cells, width: int) -> bool:
    """Comments, or blank lines."""
    if b"#" in data and flags(pc.starts_with(cells[::width].gathered(), "#")).any():
        return True
    return width == 1 and not are_filled(pc.utf8_trim_whitespace(cells.gathered())).all()


def split(data: bytes, splitter: Splitter, width: int) -> Split | None:
    """`data` is from `Run.plain_bytes`."""
    delimiter, found = splitter.delimiter, None
    if delimiter == SPACES:
        found = _split_at_spaces(data, width)
    elif delimiter == "\t" or (delimiter.isascii() and not delimiter.isspace()):
        found = _split_at(data, ord(delimiter), splitter.quote != "none" and QUOTE in data, width)
    return None if not found or _may_hold_other_lines(data, found.values, width) else found
