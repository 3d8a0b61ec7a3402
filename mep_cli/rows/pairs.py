"""Columns and lines of two inputs are paired by position only while nothing disagrees."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import combinations, compress, pairwise

import numpy as np

from mep_cli.files.columns import Columns, spare_axes
from mep_cli.files.file import File
from mep_cli.rows.implied import find, ranges_of
from mep_cli.rows.read import Aligned
from mep_cli.rows.sources import Source, Sources
from mep_cli.rows.values import Lists
from mep_cli.rules.errors import MepError
from mep_cli.rules.names import numbers_in, own_letters, own_words
from mep_cli.rules.notes import Note
from mep_cli.rules.spelling import Spelling
from mep_cli.rules.words import is_null

# The column of a pandas index that has no name: in CSV, in CSV that was saved twice, and in Arrow.
_INDEX_NAMES = ("", "unnamed: 0", "__index_level_0__")


def names_classes(columns: Columns) -> bool:
    return len(columns.keys) > 1 and columns.file.has_header


def put_in_order(columns: Columns, source: Source, sources: Sources) -> None:
    """Numbers from 0 name the classes, unless the columns are listed. Tools sort them as text.

    A shard's follow those of the first, so that results without names are in one order.
    """
    has_partner = sources.mask or sources.where or sources.ids or sources.against
    if not names_classes(columns) or (sources.hints.pair_by_position and has_partner):
        return
    numbers, file, settled = numbers_in(columns.keys), columns.file, sources.settled_columns or ()
    is_free = not source.is_listed and sources.labels_are != "positions"
    if is_free and numbers != sorted(numbers) == list(range(len(numbers))):
        columns.reorder(sorted(range(len(numbers)), key=numbers.__getitem__))
        file.notes.append(Note(f"{file.name}: its columns were put in the order of their numbers."))
    is_scores = source is sources.first or source is sources.targets
    if is_scores and columns.keys != settled and sorted(columns.keys) == sorted(settled):
        places = {key: place for place, key in enumerate(columns.keys)}
        columns.reorder([places[key] for key in settled])


def _counting_numbers(names: Sequence[str]) -> list[int]:
    """Those of names such as 0_cat and 1_dog, if they count the names from 0 or from 1."""
    found = [[word for word in words if isinstance(word, int)] for words in own_words(names)]
    numbers = [own[0] for own in found if len(own) == 1]
    counts = (list(range(start, start + len(names))) for start in (0, 1))
    return numbers if sorted(numbers) in counts else []


def check_order(columns: Columns, source: Source, sources: Sources, overrule: str) -> None:
    """Of columns that are paired with positions. Other numbers may or may not give their order."""
    keys = columns.keys if names_classes(columns) and not source.is_listed else ()
    numbers = numbers_in(keys) or _counting_numbers(keys)
    if numbers == sorted(numbers) or sources.labels_are or sources.hints.pair_by_position:
        return
    at = next(at for at, (a, b) in enumerate(pairwise(numbers)) if a > b)
    raise MepError(
        f"{columns.file.name}: has {columns.keys[at]!r} before {columns.keys[at + 1]!r}, so a "
        f"position may mean either. If positions follow the file, add {overrule}. If they follow "
        "the numbers, list the columns in that order, as FILE:a,b,c."
    )


def order_by_name(ours: Sequence[str], theirs: Sequence[str]) -> list[int] | None:
    """For each of our names, its place among theirs: as they are, or else without affixes."""
    for spell in (list, own_letters, own_words):
        places = {name: place for place, name in enumerate(spell(theirs))}
        if len(places) == len(ours) and places.keys() == set(spelled := spell(ours)):
            return [places[name] for name in spelled]
    return None


def match_columns(scores: Columns, other: Columns, source: Source, sources: Sources) -> None:
    """Puts the columns of `other`, which is read from `source`, in the order of the scores."""
    overrule = sources.spelling.option("pair_by_position", True)
    have_names = names_classes(scores) and names_classes(other)
    if have_names and len(other.keys) != len(scores.keys):
        return  # Their shapes will be refused.
    order = order_by_name(scores.keys, other.keys) if have_names else None
    if order and order != sorted(order):
        other.reorder(order)
        matched = f"{other.name}: its columns were matched with those of the scores by name."
        other.file.notes.append(Note(matched))
    if order or sources.hints.pair_by_position:
        return
    if have_names and not (sources.first.is_listed or numbers_in(other.keys)):
        own = set(scores.keys)
        in_file = tuple(name for name in scores.file.names if name in own)
        if numbers_in(in_file) and in_file != scores.keys:
            raise MepError(
                f"{other.name}: cannot tell whether its columns follow those of {scores.name} or "
                f"their numbers. If they follow the file, add {overrule}. If they follow the "
                "numbers, list the scores' columns in that order, as FILE:a,b,c."
            )
    if source.is_listed:
        return
    if source is not sources.targets:  # Those are in the order that their scores had.
        check_order(scores, sources.first, sources, overrule)
        check_order(other, source, sources, overrule)
    if not have_names or numbers_in(scores.keys) or numbers_in(other.keys):
        return  # Names that are only numbered, as m0 is, say nothing against others.
    for at, (a, b) in enumerate(zip(own_words(scores.keys), own_words(other.keys), strict=True)):
        if a != b:
            raise MepError(
                f"{other.name}: has {other.keys[at]!r} where {scores.name} has "
                f"{scores.keys[at]!r}. Give both the same names, or list the columns in the order "
                f"of the scores (FILE:a,b,c). If they are in that order, add {overrule}."
            )


def _plain(value: object) -> object:
    """What is left of a value in any format: 7 for "007" and 7.0, and None for an empty cell."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = " ".join(text.split())
    if is_null(text):
        return None
    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite():
            return number
    return text


def _is_whole(plain: object) -> bool:
    """Whether it is a null, or an integer that a float holds exactly."""
    return plain is None or (isinstance(plain, Decimal) and abs(plain) < 2**53 and plain % 1 == 0)


def _with_nulls(given: Lists) -> np.ndarray:
    values = given.values if given.values.dtype.kind in "iuO" else given.values.astype(object)
    return values if given.missing is None else np.where(given.missing, np.array(None), values)


class Shared:
    """A column or an array of integers or strings, and its like in another file."""

    def __init__(
        self,
        ours: Columns,
        theirs: Columns,
        are_floats: Sequence[object],
        is_index: bool,
        spelling: Spelling,
    ) -> None:
        self.inputs = {f"{theirs.name} in {each.file.name}": each for each in (ours, theirs)}
        self._are_floats, self._is_index, self._spelling = are_floats, is_index, spelling
        self._is_measure = False
        self._seen = 0
        self._postponed: MepError | None = None
        self._balance = 0  # It is 0 if both have had the same values, in any order.

    def _refusal(self, row: int, ours: object, theirs: object) -> MepError:
        here, there = (
            f"the index of {each.file.name}" if self._is_index else each.name
            for each in self.inputs.values()
        )
        return MepError(
            f"row {row} has {str(ours)[:60]!r} in {here}, but {str(theirs)[:60]!r} in {there}. Put "
            "both files in the same order or, if their rows do belong together as they stand, add "
            f"{self._spelling.option('pair_by_position', True)}."
        )

    def compare(self, batch: Aligned) -> None:
        """An index that only counts its rows is often beside one that kept the ids of a larger
        table. So it is only held against an index that has the same numbers in another order."""
        a, b = (Lists.of(batch.values.column(k), each.dtype) for k, each in self.inputs.items())
        first, self._seen = self._seen, self._seen + len(a)
        if self._is_measure or not np.array_equal(a.lengths, b.lengths):
            return  # Lists that are padded or cut in other ways say nothing of the order.
        ours, theirs = _with_nulls(a), _with_nulls(b)
        places = np.flatnonzero(False if self._postponed else ours != theirs)
        for at, x, y in zip(places, ours[places].tolist(), theirs[places].tolist(), strict=True):
            if str(x) != str(y) and _plain(x) != _plain(y):
                floats = compress((ours, theirs), self._are_floats)
                if not all(_is_whole(_plain(value)) for each in floats for value in each.tolist()):
                    self._is_measure = True
                    return
                row = first + int(a.owners()[at])
                self._postponed = self._refusal(row, x, y)
                if not (self._is_index and {row, row + 1} & {_plain(x), _plain(y)}):
                    raise self._postponed
                break
        if self._postponed:
            sums = [sum(hash(str(value)) for value in each.tolist()) for each in (ours, theirs)]
            self._balance += sums[0] - sums[1]

    def check_end(self) -> None:
        if self._postponed and not self._balance:
            raise self._postponed


def _spare(file: File, name: str, lines: int | None) -> tuple[int | None, bool]:
    """Its axes, if it may hold ids; and whether it has floats, as R and pandas can make of them."""
    if name not in file.names:
        return 1, False
    column, *others = file.columns_by_name[name]
    if file.is_table and not others and column not in file.roles and file.kind(column) == "float":
        return 1, True
    return spare_axes(file, name, lines), False


def shared_columns(
    lines: Mapping[File, int | None], used: Collection[tuple[File, str]], sources: Sources
) -> Iterator[Shared]:
    """`lines` has the files whose lines are paired, and how many each has if that is known."""

    def by_plain_name(file: File) -> dict[str, str]:
        own = file.names[:-1] if file.is_run else file.names  # Its tag only names the system.
        names = reversed([*own, *ranges_of(file)])
        plain = {name: name.strip().casefold() for name in names if (file, name) not in used}
        return {"" if key in _INDEX_NAMES else key: name for name, key in plain.items()}

    named = [file for file in lines if file.has_header]
    if len(named) < 2 or sources.hints.pair_by_position:
        return
    names = {file: by_plain_name(file) for file in named}
    for a, b in combinations(names, 2):
        for key in sorted(names[a].keys() & names[b].keys(), key=lambda key: (len(key), key)):
            ours, theirs = names[a][key], names[b][key]
            axes, floats = zip(_spare(a, ours, lines[a]), _spare(b, theirs, lines[b]), strict=True)
            if axes[0] and axes[0] == axes[1] and not all(floats):
                pair = find(a, Source("", ours), "keys"), find(b, Source("", theirs), "keys")
                yield Shared(*pair, floats, not key, sources.spelling)


def shared_ids(
    streamed: Mapping[str, Columns], used: Collection[tuple[File, str]], sources: Sources
) -> Iterator[Shared]:
    """Another file may say which entries its values are for, and results which query's they are."""

    def among(uses: Sequence[str], name: str, ours: Columns) -> Iterator[Shared]:
        for file in dict.fromkeys(streamed[use].file for use in uses if use in streamed):
            is_spare = file is not ours.file and (file, name) not in used
            if is_spare and file.has_header and name in file.names:
                theirs = find(file, Source("", name), ours.role)
                if len(ours.shape) == len(theirs.shape):
                    yield Shared(ours, theirs, (False, False), False, sources.spelling)

    if sources.hints.pair_by_position or sources.axis is not None:
        return
    if (ids := streamed.get("ids")) and len(ids.keys) == 1 and ids.file.has_header:
        yield from among(("mask", "where"), ids.keys[0], ids)
    if (ids := streamed.get("query_ids")) and "query_id" not in streamed["first"].file.names:
        yield from among(("targets", "levels", "sparse_targets"), "query_id", ids)


def inputs_of(shared: Iterable[Shared]) -> dict[str, Columns]:
    return {name: columns for each in shared for name, columns in each.inputs.items()}


def compared(batches: Iterable[Aligned], shared: Sequence[Shared]) -> Iterator[Aligned]:
    for batch in batches:
        for each in shared:
            each.compare(batch)
        yield batch
    for each in shared:
        each.check_end()
