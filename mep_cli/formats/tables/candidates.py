"""Which columns can be meant where none is named. If several sets can, the user is asked."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from mep_cli.formats.contents import Content
from mep_cli.formats.tables.table import Kind, Table
from mep_cli.formats.text.cell_kinds import cell_kind

NUMBERS: tuple[Kind, ...] = ("float", "int")
# Any column may be read as these too. Text keeps the type of its other use.
ONLY_COMPARED = ("groups", "keys")

_SCALARS: dict[Content, tuple[Kind, ...]] = {
    "scores": NUMBERS,
    "numbers": NUMBERS,
    "mask": (*NUMBERS, "bool"),
    "labels": NUMBERS,
    "ids": (*NUMBERS, "text"),
    "groups": (*NUMBERS, "text"),
    "keys": (*NUMBERS, "text"),
}
_NUMBER_WITH_UNIT = re.compile(r"\s*([$€£]\s?[-+]?[0-9][0-9.,]*|[-+]?[0-9][0-9.,]*\s?[%$€£])\s*")


@dataclass
class Candidates:
    sets: list[list[int]]
    doubt: str = ""  # Why even a single set is not taken without asking.
    lists: list[int] = field(default_factory=list)  # The columns that hold lists.


def holds_printed_lists(table: Table, column: int) -> bool:
    return cell_kind(table.first_string(column)) == "list"


def _family(table: Table, columns: Sequence[int]) -> list[int]:
    """The columns that are named alike: p0 and p1 or, if they are the most, p_cat and p_dog."""
    numbered, prefixed = defaultdict(list), defaultdict(list)
    for column in columns:
        name = table.names[column]
        if (stem := name.rstrip("0123456789")) != name:
            numbered[stem].append(column)
        if "_" in name:
            prefixed[name.partition("_")[0]].append(column)
    most = max(prefixed.values(), key=len, default=[])
    family = most if 2 * len(most) > len(columns) else max(numbered.values(), key=len, default=[])
    return family if len(family) > 1 else list(columns)


def _class_columns(table: Table, kinds: dict[int, Kind]) -> Candidates:
    numbers = [column for column, kind in kinds.items() if kind in NUMBERS]
    floats = [column for column in numbers if kinds[column] == "float"]
    if len(numbers) < 2:
        return Candidates([numbers] if numbers else [])
    if 0 < len(floats) < len(numbers):
        whole = next(table.names[column] for column in numbers if kinds[column] == "int")
        sets = [_family(table, floats), floats, numbers] if len(floats) > 1 else [numbers]
        return Candidates(sets, f"column {whole!r} holds integers, so it may be an id")
    if table.has_header and len(family := _family(table, numbers)) < len(numbers):
        other = table.names[min(set(numbers) - set(family))]
        doubt = f"column {other!r} is not named like {table.names[family[0]]!r}"
        return Candidates([family, numbers], doubt)
    # In delimited text, a class whose cells are not quite numbers looks like words.
    for column in (c for c, kind in kinds.items() if kind == "text" and table.delimiter):
        cell = table.first_string(column)
        if numbers[0] < column < numbers[-1] or _NUMBER_WITH_UNIT.fullmatch(cell):
            doubt = (
                f"column {table.names[column]!r} holds {cell[:40]!r}. If it is a class, write it "
                "as plain numbers; if not, leave it out"
            )
            return Candidates([numbers], doubt)
    return Candidates([numbers])


def find_candidates(table: Table, content: Content, taken: Collection[str]) -> Candidates:
    kinds = {i: table.kind(i) for i, name in enumerate(table.names) if name not in taken}
    lists = [column for column, kind in kinds.items() if kind == "list"]
    scalars = [column for column, kind in kinds.items() if kind in _SCALARS[content]]
    is_one_column = content not in ("scores", "mask")
    of_classes = [i for i in scalars if kinds[i] == ("float" if content == "scores" else "bool")]
    if not (is_one_column or lists or len(of_classes) > 1):
        lists = [column for column in kinds if holds_printed_lists(table, column)]

    if content in ONLY_COMPARED or (is_one_column and table.has_header):
        sets = [[column] for column in lists + scalars]
    elif lists:
        sets = [[column] for column in lists] + ([of_classes] if len(of_classes) > 1 else [])
    elif content == "scores":
        return _class_columns(table, kinds)
    else:
        sets = [scalars] if scalars else []
    if not sets and content == "labels":  # They may be the names of classes.
        sets = [[column] for column, kind in kinds.items() if kind == "text"]
    return Candidates(sets, lists=lists)
