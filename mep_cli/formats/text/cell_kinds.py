"""What a cell of text holds, and what a column of them does."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

CellKind = Literal["empty", "int", "float", "bool", "list", "text"]
ColumnKind = Literal["int", "float", "bool", "list", "text"]

NULLS = ("", "null", "none", "na", "n/a", "#n/a", "<na>", "-", "?")
MINUS = "\N{MINUS SIGN}"
INTEGER = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)")
_LIST = re.compile(r"\[[\[\]\s,]*($|[-+.0-9]|np\.|(null|none|nan|inf|infinity|true|false)\b)")
_SEVERAL_LISTS = re.compile(r"\[(?!\s*(null|None))[^\[\]]*\].*\[")
# Numbers as accountants write them. They are refused by name rather than carried as words.
_ODD_NUMBER = re.compile(r"\s*(\([0-9.,]+\)|[0-9]+[.,][0-9]+ ?-|[-+]?[0-9]+[.,][0-9]+ ?%)\s*")


def cell_kind(cell: str) -> CellKind:
    cell = cell.strip()
    if cell.startswith("["):
        is_list = cell.endswith("]") and _LIST.match(cell[:4096].lower())
        return "list" if is_list and not _SEVERAL_LISTS.match(cell) else "text"
    cell = cell.lower().replace(MINUS, "-")
    if cell in NULLS:
        return "empty"
    if INTEGER.fullmatch(cell):
        return "int"
    if _FLOAT.fullmatch(cell) and not cell.startswith(",") and not cell.endswith(","):
        return "float"
    return "bool" if cell in ("true", "false") else "text"


def list_depth(cell: str) -> int:
    depth = deepest = 0
    for bracket in re.finditer(r"[\[\]]", cell):
        depth += 1 if bracket[0] == "[" else -1
        deepest = max(deepest, depth)
    return deepest


def is_value(cell: str) -> bool:
    return cell_kind(cell) not in ("empty", "text")


def column_kind(cells: Iterable[str]) -> ColumnKind | None:
    """What most of the cells are; None if all are empty. One typo does not make a column text."""
    kinds: Counter[str] = Counter()
    for cell in cells:
        kinds["float" if _ODD_NUMBER.fullmatch(cell) else cell_kind(cell)] += 1
        if kinds["float"] > 8 and not kinds["text"]:
            break
    filled = kinds.total() - kinds["empty"]
    if not filled:
        return None
    if 2 * kinds["text"] > filled and 5 * kinds["float"] < filled:
        return "text"
    broadest_first: tuple[ColumnKind, ...] = ("list", "float", "int")
    return next((kind for kind in broadest_first if kinds[kind]), "bool")
