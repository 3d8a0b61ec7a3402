"""Strings, and lists of them, from cells of text: ids, keys and the names of classes."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from mep_cli.formats.blocks import Axis, Block
from mep_cli.formats.text.cells import Complaint

# An integer that int64 holds, and that is written back as it was read. 007 is a string.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.0+)?|-?[0-9]\.[0-9]+e\+[0-9]+|NA|nan|NaN|")
_NEGATIVE = re.compile(r"-[1-9][0-9]{0,17}")


def value_in(cell: str, is_json: bool) -> Any:
    """None, a string, an integer, or nested lists of those. Other numbers stay text."""
    cell = cell.strip()
    if is_json or cell.startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell or "null", parse_float=str, parse_constant=str)
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            # As Python prints a list. NumPy's ['a' 'b'] would be taken for ['ab'].
            if repr(value := ast.literal_eval(cell)) == cell:
                return value
    return int(cell) if _NEGATIVE.fullmatch(cell) else cell or None


def depth_of(value: Any) -> int:
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


def is_integers(value: Any) -> bool:
    """Whether what `value_in` gave is better read as numbers."""
    if isinstance(value, list):
        return all(map(is_integers, value))
    if isinstance(value, str) and value.startswith("["):  # As NumPy prints a list.
        return all(map(is_integers, re.split(r"[\[\],\s]+", value)))
    text = "" if value is None else str(value)
    return bool(_INTEGER.fullmatch(text)) and (not text.isdigit() or int(text) < 2**63)


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [] if value is None else [value]


def parse_words(cells: Sequence[str], depth: int, is_json: bool, complain: Complaint) -> Block:
    values = [value_in(cell, is_json) for cell in cells]
    if not depth and not is_json:  # A name may have brackets around it, as [CLS] has.
        values = [
            c.strip() if isinstance(v, list) else v for c, v in zip(cells, values, strict=True)
        ]
    origins, axes = np.arange(len(values)), []
    for _ in range(depth):
        null = np.array([value is None for value in values], bool)
        # One label may stand without brackets among lists of several.
        lists = [_as_list(value) for value in values]
        lengths = np.array([len(elements) for elements in lists], np.int64)
        axes.append(Axis(len(lists), lengths, null if null.any() else None))
        origins, values = origins.repeat(lengths), [value for each in lists for value in each]
    for origin, value in zip(origins, values, strict=True):
        if not isinstance(value, str | int | None):
            raise complain(int(origin), f"{str(value)[:40]!r} is not a string or a whole number")
    missing = np.array([value is None for value in values], bool)
    return Block(np.array(values, object), tuple(axes), missing if missing.any() else None)
