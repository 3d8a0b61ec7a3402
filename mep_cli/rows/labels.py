"""What labels mean, in every command: from the values that a file stores to classes.

`LabelReader` gives each row's labels as whole numbers or as words. `KnownClasses` finds those
among classes that have names or ids, and `FoundClasses` makes the classes from them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import numpy as np

from mep_cli.rows import values
from mep_cli.rows.class_ids import UNKNOWN, ClassIds
from mep_cli.rows.values import NO_LABELS, Lists, as_words
from mep_cli.rules import words
from mep_cli.rules.dtypes import is_float
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.hints import LabelsAre
from mep_cli.rules.marks import Terms
from mep_cli.rules.names import by_own_words, words_in
from mep_cli.rules.spelling import listed

Label = int | str

TELLING_ROWS = 1000
_MOST_ALIASES = 2**16  # With more classes, a label has to be spelled as its class is.


def _number_in(label: Label) -> int | None:
    return words.whole_number(label) if isinstance(label, str) else label


def _distinct(labels: np.ndarray) -> tuple[list[Label], np.ndarray]:
    """Each once, and for each label its place among those."""
    if not labels.dtype.hasobject:
        distinct, places = np.unique(labels, return_inverse=True)
        return distinct.tolist(), places
    codes: dict[Label, int] = {}
    found = [codes.setdefault(label, len(codes)) for label in labels.tolist()]
    return list(codes), np.array(found, np.int64)


def _only(given: Lists, kept: np.ndarray) -> Lists:
    if kept.all():
        return replace(given, missing=None)
    lengths = np.bincount(given.owners()[kept], minlength=len(given))
    return Lists(given.values[kept], lengths, given.first_row)


def _split(given: Lists, parts_of: Callable[[str], Sequence[str]]) -> Lists:
    distinct, places = _distinct(given.values)
    parts = [list(parts_of(str(word))) for word in distinct]
    if all(own == [word] for own, word in zip(parts, distinct, strict=True)):
        return given
    sizes = np.array(list(map(len, parts)))[places]
    lengths = np.bincount(given.owners(), sizes, len(given)).astype(np.int64)
    split = np.array(list(chain.from_iterable(parts[at] for at in places.tolist())), object)
    return Lists(split, lengths, given.first_row)


def _joins(word: Label, is_label: Callable[[str], object]) -> bool:
    parts = words.parts_of(str(word))
    return bool(parts) and parts != [str(word).strip()] and all(map(is_label, parts))


@frozen
class LabelRules:
    """What the user, and the labels' own file, have said of them."""

    terms: Terms
    are: LabelsAre | None
    ignored: tuple[Label, ...]
    has_class_label: bool = False
    class_label: tuple[str, ...] = ()  # What its integers stand for, if that counts.


class LabelReader:
    """Refuses what is a mask, or a number that can name no class."""

    def __init__(self, rules: LabelRules) -> None:
        self.terms, self.ignored, self.class_label = rules.terms, rules.ignored, rules.class_label
        self._are_names, self._are_lists = rules.are == "names", rules.are == "lists"
        self._like_a_mask: int | None = None if self._are_lists else 0  # Rows, until one is not.
        self._marks: set[Label] = set()  # The values in those rows.
        self.has_class_label = rules.has_class_label

    def _mask_error(self, why: str) -> MepError:
        return MepError(
            f"{self.terms.name}: {why}, as a mask does. Give it to {self.terms.mask}, with 0 or 1 "
            "for each class."
        )

    def _watch_for_mask(self, given: Lists, classes: int | np.ndarray | None) -> None:
        """Lists are a mask if all are as long as their rows, or all have only 0 and 1, in more
        places than two classes need. Where labels make the classes, any two values count as
        those. The first rows decide."""
        if self._like_a_mask is None:
            return
        zero, one = ("0", "1") if given.values.dtype.hasobject else (0, 1)
        flags = (given.values == zero) | (given.values == one)
        if classes is None:
            self._marks.update(given.values[: 2**16].tolist())
            flags |= len(self._marks) == 2
        are_flags = np.bincount(given.owners(), flags, len(given)) == given.lengths
        alike = are_flags & (given.lengths > (1 if classes is None else 2))
        alike |= are_flags & (given.lengths > 1) & (given.lengths == classes)
        alike = alike[given.lengths > 0][: TELLING_ROWS - self._like_a_mask]
        self._like_a_mask = self._like_a_mask + len(alike) if alike.all() else None
        if self._like_a_mask == TELLING_ROWS:
            self.check_end()

    def check_end(self) -> None:
        if self._like_a_mask:
            marks = sorted(str(mark)[:20] for mark in self._marks)
            one, other = marks if len(marks) == 2 else "01"
            error = self._mask_error(f"has lists of only {one} and {other}")
            lists = self.terms.spelling.option("labels_are", "lists")
            raise MepError(f"{error} If they are labels, add {lists}.")

    def _of_floats(self, given: Lists) -> Lists:
        numbers = given.values.astype(np.float64)
        is_broken = np.isfinite(numbers) & (numbers != np.floor(numbers))
        if self._are_names and is_broken.any():
            shown = [str(number).removesuffix(".0") for number in given.values]
            return _only(replace(given, values=np.array(shown, object)), ~np.isnan(numbers))
        for at in np.flatnonzero(is_broken | np.isinf(numbers))[:1]:
            if given.lengths[given.owners()[at]] > 1:
                raise self._mask_error("has several floats a row")
            raise self.no_class(numbers[at], given.row_of(at))
        given = values.as_integers(given, self.terms)
        return given if given.missing is None else _only(given, ~given.missing)

    def no_class(self, number: object, place: str) -> MepError:
        names = self.terms.spelling.option("labels_are", "names")
        return MepError(
            f"{self.terms.name}: {number} in {place} is not a class id. Use whole numbers or, if "
            f"such numbers name the classes, add {names}."
        )

    def _parts_of(self, word: str) -> Sequence[str]:
        if (printed := words.printed_words(word)) is not None:
            return printed
        if self._are_lists:
            return words.parts_of(word)
        return [word] if word.strip() not in ("", "[]") else []

    def _of_words(self, given: Lists) -> Lists:
        given = replace(given, values=as_words(given.values))
        given = _split(_only(given, values.has_id(given.values)), self._parts_of)
        if self._are_lists or self._are_names or given.lengths.max(initial=0) < 2:
            return given
        several = set(given.values[(given.lengths > 1).repeat(given.lengths)].tolist())
        if {word.lower() for word in several} <= {"true", "false"}:
            raise self._mask_error("has several booleans a row")
        fractions = set(filter(words.is_fraction, several))
        if fractions and None not in map(words.whole_number, several - fractions):
            raise self._mask_error("has several floats a row")
        return given

    def read(self, given: Lists, classes: int | np.ndarray | None = None) -> Lists:
        """Integers or Python's strings, without the nulls. `classes` are the rows' lengths."""
        given = given if given.missing is None else _only(given, ~given.missing)
        if given.values.dtype == bool and given.lengths.max(initial=0) > 1:
            raise self._mask_error("has several booleans a row")
        if is_float(given.values.dtype):
            given = self._of_floats(given)
        elif given.values.dtype.kind not in "iu":
            given = self._of_words(given)
        self._watch_for_mask(given, classes)
        return given

    def named(self, given: Lists) -> Lists:
        """With the names of a `ClassLabel` in the place of its numbers."""
        numbers = values.as_ids(given, self.ignored, self.terms).values
        for at in np.flatnonzero(numbers >= len(self.class_label))[:1]:
            raise MepError(
                f"{self.terms.name}: has {numbers[at]} in {given.row_of(at)}, but its ClassLabel "
                f"has only {len(self.class_label):,} names. Save it with the right ones."
            )
        names = np.array(self.class_label, object)[numbers]
        return _only(replace(given, values=names), numbers >= 0)

    def as_numbers(self, given: Lists) -> Lists:
        """Words as the integers that they spell, if all do but for nulls."""
        if not given.values.dtype.hasobject:
            return given
        distinct, places = _distinct(given.values)
        is_none = [words.is_null(str(word)) or word in self.ignored for word in distinct]
        numbers = [words.whole_number(str(word)) for word in distinct]
        if any(number is None and not none for number, none in zip(numbers, is_none, strict=True)):
            return given
        spelled = np.array([number or 0 for number in numbers], np.int64)[places]
        is_number = np.array([number is not None for number in numbers], bool)[places]
        return _only(replace(given, values=spelled), is_number)

    def means_none(self, label: Label) -> bool:
        """Unless it is the name of a class."""
        return label in self.ignored or _number_in(label) in (*NO_LABELS, *self.ignored)

    def refuse_joined(self, labels: Iterable[Label], is_label: Callable[[str], object]) -> None:
        option = self.terms.spelling.option
        for label in () if self._are_names else labels:
            if isinstance(label, str) and _joins(label, is_label):
                raise MepError(
                    f"{self.terms.name}: cannot tell whether {label[:60]!r} is one label or "
                    f"several. Add {option('labels_are', 'lists')} for several, or "
                    f"{option('labels_are', 'names')} for one."
                )


@dataclass
class Unseen:
    """The labels that a head has no class for."""

    labels: Counter[Label] = field(default_factory=Counter)
    rows: int = 0


class KnownClasses:
    """Finds labels among the ids of the classes, or among the names of their columns."""

    def __init__(self, ids: ClassIds, reader: LabelReader, may_lack: bool = False) -> None:
        """If they `may_lack` a class, its label must not pass for a short form of another."""
        self.ids, self._reader, self._may_lack = ids, reader, may_lack
        self.are_numbers = ids.ids.dtype.kind in "iu"
        self._is_spelled_alike = False  # If some label is, the others are not short forms.

    @cached_property
    def _names(self) -> list[str]:
        is_apt = not self.are_numbers and len(self.ids.ids) <= _MOST_ALIASES
        return self.ids.at(slice(None)).tolist() if is_apt else []

    @cached_property
    def _aliases(self) -> dict[tuple[str, ...], int]:
        """So that cat finds the column prob_cat."""
        return by_own_words(self._names)

    @cached_property
    def _by_number(self) -> dict[int | None, int]:
        """So that 1 finds the class 1.0."""
        return {words.whole_number(name): at for at, name in enumerate(self._names)}

    def _exactly(self, label: Label) -> int:
        labels = np.array([label], object if isinstance(label, str) else None)
        return int(self.ids.positions(labels)[0])

    def has_all(self, names: Collection[str]) -> bool:
        return all(words_in(n) in self._aliases or self._exactly(n) >= 0 for n in names)

    def has_any(self, names: Collection[str]) -> bool:
        return not self.are_numbers and any(self.has_all([name]) for name in names)

    def _otherwise(self, label: Label) -> int:
        """The position of a label that is spelled like no class; -1 for none, or `UNKNOWN`."""
        if (number := _number_in(label)) is not None:
            found = max(self._exactly(number), self._by_number.get(number, UNKNOWN))
            if found >= 0 and number not in self._reader.ignored:
                return found
        if isinstance(label, str):
            if not self._is_spelled_alike and words_in(label) in self._aliases:
                return self._aliases[words_in(label)]
            if words.is_null(label) if self.are_numbers else label in words.PRINTED_NULLS:
                return -1
        return -1 if self._reader.means_none(label) else UNKNOWN

    def positions(self, given: Lists) -> np.ndarray:
        """With -1 for none, and `UNKNOWN`. A class may have the id -1, unless that is ignored."""
        found = self.ids.positions(given.values)
        self._is_spelled_alike |= self._may_lack and bool((found >= 0).any())
        if len(rest := np.flatnonzero(found == UNKNOWN)):
            distinct, places = _distinct(given.values[rest])
            others = list(map(self._otherwise, distinct))
            unknown = (label for label, at in zip(distinct, others, strict=True) if at == UNKNOWN)
            self._reader.refuse_joined(unknown, lambda part: self._otherwise_or_exactly(part) >= 0)
            found[rest] = np.array(others)[places]
        for label in self._reader.ignored:
            if given.values.dtype.hasobject or isinstance(label, int):
                found[given.values == (str(label) if given.values.dtype.hasobject else label)] = -1
        return found

    def _otherwise_or_exactly(self, label: Label) -> int:
        return max(self._exactly(label), self._otherwise(label))


class FoundClasses:
    """Makes the classes from the labels, or from the columns of a mask. All are seen first."""

    def __init__(self, labels_are: LabelsAre | None) -> None:
        self._labels_are, self._are_names = labels_are, labels_are == "names"
        self._codes: dict[Label, int] = {}  # In the order in which they came.
        self._rows: Counter[Label] = Counter()
        self._first_place: dict[Label, str] = {}
        self._stated: dict[Label, None] = {}  # The classes that a file lists, in its order.
        self._has_minus_one = False
        self._numberings: set[tuple[str, ...] | None] = set()  # The shards' ClassLabel, or None.
        self._reader: LabelReader | None = None

    def _coded(self, given: Lists, kept: Callable[[Label], bool]) -> Lists:
        distinct, places = _distinct(given.values)
        firsts, counts = np.unique(places, return_index=True, return_counts=True)[1:]
        codes, owners = np.full(len(distinct), -1, np.int32), given.first_row + given.owners()
        for at, label in enumerate(distinct):
            if kept(label):
                codes[at] = self._codes.setdefault(label, len(self._codes))
                self._rows[label] += int(counts[at])
                self._first_place.setdefault(label, f"row {owners[firsts[at]]}")
        return replace(given, values=codes[places])

    def of_labels(self, given: Lists, reader: LabelReader) -> Lists:
        """A code for each label, or -1 for none."""
        self._reader, given = reader, reader.read(given)
        self._numberings.add(tuple(reader.class_label) if reader.has_class_label else None)
        if reader.class_label:
            self._stated |= dict.fromkeys(reader.class_label)
            return self._coded(reader.named(given), lambda label: label not in reader.ignored)

        def is_kept(label: Label) -> bool:
            number = _number_in(label)
            self._has_minus_one |= number == -1 and -1 not in reader.ignored
            is_ignored = label in reader.ignored or number in reader.ignored
            return not (is_ignored if self._are_names else reader.means_none(label))

        return self._coded(given, is_kept)

    def of_mask(self, mask: Lists, names: Sequence[str]) -> Lists:
        """Without `names`, the classes are the columns' positions. One that no row has counts."""
        numbers = list(map(words.whole_number, names)) or range(mask.lengths.max(initial=0))
        classes: Sequence[Label] = names if None in numbers else [n or 0 for n in numbers]
        self._stated |= dict.fromkeys(classes)
        codes = np.array([self._codes.setdefault(c, len(self._codes)) for c in classes], np.int32)
        columns = np.arange(len(mask.values)) - (np.cumsum(mask.lengths) - mask.lengths).repeat(
            mask.lengths
        )
        return _only(replace(mask, values=codes[columns]), mask.values)

    def _as_integers(self, reader: LabelReader, numbers: dict[Label, int]) -> dict[Label, Label]:
        name, option = reader.terms.name, reader.terms.spelling.option
        names = option("labels_are", "names")
        for label, number in () if self._are_names else numbers.items():
            if number < 0:
                error = values.below_zero(number, self._first_place[label], reader.terms)
                raise MepError(f"{error} If it is a class, add {names}.")
        if self._has_minus_one and not self._are_names and set(numbers.values()) <= {0, 1}:
            raise MepError(
                f"{name}: cannot tell whether -1 is a class or means no label. Add {names} for a "
                f"class, or {option('ignore_label', -1)}."
            )
        return dict(numbers)

    def _check_words(self, reader: LabelReader, labels: Sequence[str]) -> None:
        """Refuses those that may not be classes of their own."""
        name, option = reader.terms.name, reader.terms.spelling.option
        if_a_class = f"If it is a class, add {option('labels_are', 'names')}."
        parts = Counter(part for label in labels for part in set(words.parts_of(label)))
        # In a name such as "Salem, OR", each part has a place of its own, and none stands alone.
        places = {(part, at) for label in labels for at, part in enumerate(words.parts_of(label))}
        if len(places) > len(parts) or not parts.keys().isdisjoint(labels):
            reader.refuse_joined(labels, lambda part: parts[part] > 1)
        rows = Counter[str]()
        for label, count in self._rows.items():
            rows[str(label)] += count
        digits = {word for word in labels if word.strip().lstrip("+-").isdecimal()}
        digits |= {word for word in labels if words.whole_number(word) is not None}
        is_among_numbers = 2 * sum(rows[word] for word in digits) > rows.total()
        for word in labels:
            place = self._first_place.get(word, "")
            if words.is_fraction(word) and all(w in digits or words.is_fraction(w) for w in labels):
                raise reader.no_class(word, place)
            if word in words.PRINTED_NULLS or (is_among_numbers and word not in digits):
                among = " among integers" * is_among_numbers
                raise MepError(
                    f"{name}: has {word[:60]!r}{among}, in {place}. If it means no label, give it "
                    f"to {option('ignore_label')}. {if_a_class}"
                )
        alike: dict[str, str] = {}
        for word in labels:
            key = words.folded(word).lstrip("0") if word in digits else words.folded(word)
            if (other := alike.setdefault(key, word)) != word:
                raise MepError(
                    f"{name}: {other[:60]!a} and {word[:60]!a} differ only in how they are "
                    f"written. Write them alike or, if they are two classes, add "
                    f"{option('labels_are', 'names')}."
                )

    def _meanings(self) -> dict[Label, Label]:
        """The class of each label that has one."""
        reader = self._reader
        if not reader or self._codes.keys() <= self._stated.keys():
            return {label: label for label in self._codes}
        spelled = {k: _number_in(k) for k in self._codes}
        numbers = {label: number for label, number in spelled.items() if number is not None}
        if numbers and self._stated:
            as_numbers = reader.terms.spelling.option("labels_are", "positions")
            raise MepError(
                f"{reader.terms.name}: some shards have a ClassLabel, and others plain numbers. To "
                f"take the numbers of all, add {as_numbers}."
            )
        if numbers and all(words.is_null(str(k)) for k in self._codes.keys() - numbers.keys()):
            return self._as_integers(reader, numbers)
        if self._labels_are == "positions":
            option = reader.terms.spelling.option("labels_are")
            raise MepError(
                f"{reader.terms.name}: holds strings, not positions. Leave out {option}."
            )
        if not self._are_names:
            self._check_words(reader, list(dict.fromkeys(map(str, self._codes))))
        return {label: str(label) for label in self._codes}

    @property
    def are_numbered(self) -> bool:
        """Whether the integers of a ClassLabel count the classes."""
        return len(self._numberings) == 1 and None not in self._numberings

    def sorted(self, name: str) -> tuple[list[int] | list[str], np.ndarray]:
        """The classes, and for each code its position among them, or -1."""
        meanings = self._meanings()
        found = set(meanings.values())
        classes: list = [*self._stated, *sorted(found - {*self._stated})]
        if len(found) < 2:
            few = f"only the class {listed(list(map(str, found)))}" if found else "no label"
            raise MepError(f"{name}: has {few}. A head needs two classes or more.")
        if len(set(map(type, classes))) > 1:
            raise MepError(f"{name}: its shards have other columns. Give them the same names.")
        for word in map(str, classes):
            if word.encode(errors="replace").decode() != word:
                raise MepError(f"{name}: the label {word[:60]!r} is not UTF-8. Store it as text.")
        places = {class_: place for place, class_ in enumerate(classes)}
        return classes, np.array([places.get(meanings.get(k), -1) for k in self._codes], np.int64)
