"""Which columns can be meant where none is named. If several sets can, the user is asked."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from mep_cli.files.file import Column, File
from mep_cli.files.roles import ID_ROLES, LABEL_ROLES, Kind, Role

NUMBERS: tuple[Kind, ...] = ("float", "int")
_BESIDES_NUMBERS: dict[Role, Kind] = {"mask": "bool", **dict.fromkeys((*ID_ROLES, "keys"), "text")}
# Such as 50%, $5, <0.01, 1,200.5 and tensor(2.5).
_NEARLY_A_NUMBER = re.compile(
    r"\s*([$€£<>~]\s?-?\d[\d.,]*|-?\d[\d.,]*\s?[%$€£]|-?\d+(,\d{3})+\.\d+|[\w.]+\(-?\d+\.\d.*\))\s*"
)


class Candidates(NamedTuple):
    sets: list[list[Column]]
    doubt: str = ""  # Why even a single set is not taken without asking.
    lists: Sequence[Column] = ()  # The columns that hold lists.
    empty: Sequence[Column] = ()  # Those that were left out for being empty.


def numbered_alike(file: File, columns: Sequence[Column]) -> list[Column]:
    """The most columns whose names differ in their digits alone."""
    families = defaultdict(list)
    for column in columns:
        families[re.sub(r"[0-9]+", "0", file.name_of(column))].append(column)
    return max(families.values(), key=len, default=[])


def _may_be_a_class(file: File, column: Column, kind: Kind, is_between: bool) -> bool:
    """Whether a column that is not of numbers may be a class whose values went wrong."""
    if kind != "text":
        return is_between and kind == "null"
    if file.delimiter:  # There, whatever is not quite a number looks like a word.
        return is_between or bool(_NEARLY_A_NUMBER.fullmatch(file.first_string(column)))
    if not is_between:
        return False
    from mep_cli.files.text.cells import cell_kind

    return cell_kind(file.first_string(column)) == "float"


def _doubtful(file: File, kinds: dict[Column, Kind], numbers: Sequence[Column]) -> list[Column]:
    return [
        column
        for column, kind in kinds.items()
        if _may_be_a_class(file, column, kind, numbers[0] < column < numbers[-1])
    ]


def _starts_empty(file: File, column: Column) -> bool:
    sample = file.sample(column.place)
    return 0 < len(sample) == sample.null_count


def _without_empty_ends(file: File, numbers: list[Column]) -> list[Column]:
    """A column of notes that nobody wrote has no type to tell it from a class."""
    kept = list(numbers)
    for end in (-1, 0):
        while file.has_header and len(kept) > 2 and _starts_empty(file, kept[end]):
            family = numbered_alike(file, kept)
            if len(family) > 1 and kept[end] in family:
                break
            del kept[end]
    return kept


def _class_columns(file: File, kinds: dict[Column, Kind]) -> Candidates:
    every = [column for column, kind in kinds.items() if kind in NUMBERS]
    numbers = _without_empty_ends(file, every)
    floats = [column for column in numbers if kinds[column] == "float"]
    if len(numbers) < 2:
        return Candidates([numbers] if numbers else [])
    if 0 < len(floats) < len(numbers):
        whole = next(file.name_of(column) for column in numbers if kinds[column] == "int")
        doubt = f"column {whole!r} holds integers, so it may be an id"
        if len(floats) == 1:
            alone = f"{file.name_of(floats[0])!r} alone is one class, where a row needs two"
            doubt = f"{doubt}, and {alone}"
        return Candidates([numbers], doubt)
    for column in _doubtful(file, kinds, numbers):
        held = repr(file.first_string(column)[:40]) if kinds[column] == "text" else "nulls alone"
        doubt = (
            f"column {file.name_of(column)!r} holds {held}. If it is a class, write it as plain "
            "numbers; if not, leave it out"
        )
        return Candidates([numbers], doubt)
    return Candidates([numbers], empty=sorted(set(every) - set(numbers)))


def _kinds(file: File, taken: Collection[str]) -> dict[Column, Kind]:
    free = (Column(place) for place, name in enumerate(file.names) if name not in taken)
    return {column: file.kind(column) for column in free}


def _printed(file: File, kinds: dict[Column, Kind]) -> list[Column]:
    return [c for c, kind in kinds.items() if kind == "text" and file.printed_depth(c)]


def every_number(file: File, taken: Collection[str]) -> list[Column]:
    """What * means for scores. A class whose values went wrong is in it, and so is refused."""
    kinds = _kinds(file, taken)
    found = [column for column, kind in kinds.items() if kind in (*NUMBERS, "list")]
    found = sorted(found + _printed(file, kinds))
    return sorted({*found, *_doubtful(file, kinds, found)}) if found else []


def find_candidates(file: File, role: Role, taken: Collection[str]) -> Candidates:
    kinds = _kinds(file, taken)
    lists = [column for column, kind in kinds.items() if kind == "list"]
    scalars = [c for c, kind in kinds.items() if kind in (*NUMBERS, _BESIDES_NUMBERS.get(role))]
    is_one_column = role not in ("scores", "mask")
    of_classes = [c for c in scalars if kinds[c] == ("float" if role == "scores" else "bool")]
    if not (is_one_column or lists or len(of_classes) > 1):
        lists = _printed(file, kinds)

    if role in ("keys", *LABEL_ROLES) or (is_one_column and file.has_header):
        sets = [[column] for column in lists + scalars]
    elif lists:
        sets = [[column] for column in lists] + ([of_classes] if len(of_classes) > 1 else [])
    elif role == "scores":
        return _class_columns(file, kinds)
    else:
        sets = [scalars] if scalars else []
    if not sets and role in LABEL_ROLES:  # They may be the names of classes.
        sets = [[column] for column, kind in kinds.items() if kind in ("text", "bool", "other")]
    return Candidates(sets, lists=lists)
