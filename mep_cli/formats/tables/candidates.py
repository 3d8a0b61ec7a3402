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
# Such as 50%, $5, <0.01, 1,200.5 and tensor(2.5).
_NEARLY_A_NUMBER = re.compile(
    r"\s*([$€£<>~]\s?-?\d[\d.,]*|-?\d[\d.,]*\s?[%$€£]|-?\d+(,\d{3})+\.\d+|[\w.]+\(-?\d+\.\d.*\))\s*"
)
_SCORE_WORD = re.compile(
    r"(p|y|proba?|probability|pred|prediction|logit|score|class)s?[_. ]?", re.I
)
# What is often stored beside the classes, and is seldom one.
_SUMMARY_WORD = re.compile(
    r"((max|top|top1|pred|prediction|sample)[_. ]?)?"
    r"(conf|confidence|entropy|uncertainty|margin|weight|score|proba?|probability|logit)",
    re.I,
)


@dataclass
class Candidates:
    sets: list[list[int]]
    doubt: str = ""  # Why even a single set is not taken without asking.
    lists: list[int] = field(default_factory=list)  # The columns that hold lists.


def holds_printed_lists(table: Table, column: int) -> bool:
    return cell_kind(table.first_string(column)) == "list"


def _family(table: Table, columns: Sequence[int]) -> list[int]:
    """The columns that are named alike, as p0 and p1 are, or p_cat and p_dog; else all of them.

    Classes can be named alike too, as sea_lion and sea_otter are, so a pair needs more to show.
    """
    families = defaultdict(list)
    for column in columns:
        name = table.names[column]
        first, *others = re.split(r"[_. ]", name)
        if (stem := name.rstrip("0123456789")) != name:
            families["numbered", stem].append(column)
        if others:
            families["starts", first].append(column)
            families["ends", others[-1]].append(column)

    def is_telling(how: str, shared: str) -> bool:
        members = families[how, shared]
        is_large = len(members) > 2 and (how == "numbered" or 2 * len(members) > len(columns))
        counts_from_zero = table.names[members[0]] == f"{shared}0"
        return len(members) > 1 and (
            is_large or counts_from_zero or bool(_SCORE_WORD.fullmatch(shared))
        )

    return max(
        (families[key] for key in families if is_telling(*key)), key=len, default=list(columns)
    )


def _may_be_a_class(table: Table, column: int, kind: Kind, is_between: bool) -> bool:
    """Whether a column that is not of numbers may be a class whose values went wrong."""
    if kind != "text":
        return is_between and kind == "null"
    cell = table.first_string(column)
    if table.delimiter:  # There, whatever is not quite a number looks like a word.
        return is_between or bool(_NEARLY_A_NUMBER.fullmatch(cell))
    return is_between and cell_kind(cell) == "float"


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
    classes = [column for column in numbers if not _SUMMARY_WORD.fullmatch(table.names[column])]
    if 1 < len(classes) < len(numbers):
        other = table.names[min(set(numbers) - set(classes))]
        return Candidates([classes, numbers], f"column {other!r} is not named like a class")
    for column, kind in kinds.items():
        if _may_be_a_class(table, column, kind, numbers[0] < column < numbers[-1]):
            held = repr(table.first_string(column)[:40]) if kind == "text" else "nulls alone"
            doubt = (
                f"column {table.names[column]!r} holds {held}. If it is a class, write it as "
                "plain numbers; if not, leave it out"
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
