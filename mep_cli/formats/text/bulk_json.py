"""Takes a whole run of JSON Lines apart at once, if each line is an object of known keys.

Anything else is left to `json_text.py`, which goes line by line and gives the errors. The reader of
pyarrow is slower than this, and does not keep a value's text, which the output carries.
"""

import json
from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mep_cli.formats.arrow.values import leaf_values
from mep_cli.formats.text import spans
from mep_cli.formats.text.cells import are_filled, flags, strings
from mep_cli.formats.text.spans import QUOTE, Cells

# Of the lists and objects in a member. Each level makes the pattern four times as long.
_DEEPEST = 3
_SPACE = r"[ \t]*"
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_SCALAR = f"{_STRING}|{_NUMBER}|true|false|null|NaN|-?Infinity"

_COLON, _BLANK = b": "
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


def _several(element: str) -> str:
    return f"{element}(?:,{element})*"


def _members(value: str) -> str:
    return _several(f"{_SPACE}{_STRING}{_SPACE}:{value}")


@cache
def _value(depth: int) -> str:
    """The pattern of a JSON value that nests at most so deep, with the spaces around it."""
    choices = _SCALAR
    if depth:
        inner = _value(depth - 1)
        choices += rf"|\[(?:{_several(inner)}|{_SPACE})\]|\{{(?:{_members(inner)}|{_SPACE})\}}"
    return f"{_SPACE}(?:{choices}){_SPACE}"


def _separators(data: bytes) -> tuple[np.ndarray, np.ndarray, int]:
    """The places of the signs of each line's own object; those signs; and the deepest nesting."""
    if b"\\" in data:  # So that every quote that is left starts or ends a string.
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places, signs = spans.find_signs(data, b'"{}[],:')
    kept = np.flatnonzero(~(spans.are_in_quotes(signs) | (signs == QUOTE)))
    places, signs = places.take(kept), signs.take(kept)
    changes = _DEPTH_CHANGES.take(signs)
    after = np.cumsum(changes, dtype=np.int32)
    kept = np.flatnonzero(np.maximum(after, after - changes) == 1)
    return places.take(kept), signs.take(kept), int(after.max(initial=1)) - 1


def _trimmed(data: bytes, starts: np.ndarray, ends: np.ndarray) -> Cells:
    """The spans without the spaces around them."""
    if b" " not in data and b"\t" not in data:
        return Cells.between(data, starts, ends)
    values = np.frombuffer(data, np.uint8)
    starts = starts + (values.take(starts) <= _BLANK)  # Nearly always, one space is all there is.
    cells = Cells.between(data, starts, ends)
    if (values.take(starts) > _BLANK).all() and (values.take(ends - 1) > _BLANK).all():
        return cells
    return Cells(pc.ascii_trim_whitespace(cells.pool), cells.places)


class Splitter:
    def __init__(self, names: Sequence[str]) -> None:
        self._width = len(names) + 1
        # Each key has two spellings, since some writers escape all that is not ASCII.
        spellings = [
            json.dumps(name, ensure_ascii=escaped)
            for name in names
            for escaped in (True, not name.isprintable())
        ]
        self._keys = strings(spellings)

    def split(self, data: bytes) -> Cells | None:
        """For each line, the text of each member and then an empty cell; an absent one's is empty.

        `data` is from `Run.plain_bytes`.
        """
        places, signs, depth = _separators(data)
        if depth > _DEEPEST:
            return None
        lines, line = spans.lines_of(data), rf"^{_SPACE}\{{{_members(_value(depth))}\}}{_SPACE}\n"
        if not flags(pc.match_substring_regex(lines, line)).all():
            return None

        colons = np.flatnonzero(signs == _COLON)
        before, at, after = (places.take(colons + step) for step in (-1, 0, 1))
        keys, values = _trimmed(data, before + 1, at), _trimmed(data, at + 1, after)
        spelling, unknown = leaf_values(pc.index_in(keys.gathered(), value_set=self._keys))
        if unknown is not None:
            return None

        line_ends = leaf_values(pc.binary_length(lines))[0].cumsum()
        members = np.diff(np.searchsorted(at, line_ends), prepend=0)
        firsts = np.arange(0, len(lines) * self._width, self._width)
        empty = len(values.pool) - 1
        order = np.full(len(lines) * self._width, empty)
        order[firsts.repeat(members) + spelling // 2] = values.places
        has_repeated_key = np.count_nonzero(order != empty) < len(values)
        return None if has_repeated_key else Cells(values.pool, order)


def bare_values(data: bytes) -> Cells | None:
    """As `Splitter.split`, for lines that hold one value with no key. None if any is blank."""
    values = pc.utf8_trim_whitespace(spans.lines_of(data))
    if not are_filled(values).all():
        return None
    order = np.full(2 * len(values), len(values))
    order[::2] = np.arange(len(values))
    return Cells(pa.concat_arrays([values, strings([""])]), order)
