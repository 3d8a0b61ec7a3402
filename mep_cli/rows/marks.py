"""From labels, positions, groups or ranks to the marks that tell a kernel the positives."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from mep_cli.files.lists import offsets_of
from mep_cli.rows import advice, values
from mep_cli.rows.class_ids import UNKNOWN, ClassIds
from mep_cli.rows.evidence import Doubts, names_or_positions
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.labels import TELLING_ROWS, KnownClasses, LabelReader, Unseen
from mep_cli.rows.values import Lists
from mep_cli.rules import marks
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_CLASSES
from mep_cli.rules.spelling import listed
from mep_cli.rules.top import top_mask
from mep_cli.rules.words import whole_number

_SORTED_WIDTH = 256  # Up to here, NumPy sorts a row as fast as it partitions it.


class Labels:
    """Turns labels, which are positions, names or ids of classes, into positions."""

    def __init__(self, inputs: Inputs, doubts: Doubts | None, unseen: Unseen | None = None) -> None:
        self._unseen = unseen if inputs.sources.head else None
        self._inputs, self._doubts, self._terms = inputs, doubts, inputs.terms("labels")
        self._reader = reader = LabelReader(inputs.sides["labels"], inputs.sources)
        self._numbers = numbers = inputs.class_numbers
        ids, said = inputs.class_ids, inputs.sources.labels_are
        self._as_long: int | None = None if ids or inputs.sources.label_lists else 0
        self._by_id = self._by_name = ids and KnownClasses(ids, reader, may_lack=True)
        if not ids and inputs.numbers_name_classes and numbers != list(range(len(numbers))):
            self._by_id = KnownClasses(ClassIds(inputs.first.name, np.array(numbers)), reader)
        if not ids and inputs.class_names and not inputs.first.is_joined:
            names = np.array(inputs.class_names, object)
            self._by_name = KnownClasses(ClassIds(inputs.first.name, names), reader)
        if said == "positions":
            self._by_id = self._by_name = None
        known, noted = self._by_name, reader.class_label
        # Columns may be named in any way, so there all the names of a ClassLabel have to fit.
        self._is_named = bool(known and noted and (known.has_any if ids else known.has_all)(noted))
        self._weigh_class_label()
        are_words = self._is_named or inputs.sides["labels"].dtype.kind in "OUS"
        if said == "names" and not (ids or numbers or are_words):
            raise self._not_as_said("holds numbers, and no columns are numbered")

    def _weigh_class_label(self) -> None:
        """An export of a ClassLabel has its integers. If its names are numbers too, then plain
        integers, in the labels or in the head, may be either."""
        sources, ids, noted = self._inputs.sources, self._inputs.class_ids, self._reader.class_label
        head, said, option = sources.head, sources.labels_are, self._inputs.spelling.option
        if not (ids and head and head.classes) or head.class_label is None:
            return
        are_plain = not noted and self._inputs.sides["labels"].dtype.kind not in "OUS"
        if head.class_label and are_plain and isinstance(head.classes[0], str):
            names, self._by_id = head.classes, self._by_id if said == "names" else None
        elif noted and not head.class_label and isinstance(head.classes[0], int):
            names, self._is_named = noted, said == "names"
        else:
            return
        if not said and any(whole_number(str(n)) not in (None, at) for at, n in enumerate(names)):
            raise MepError(
                f"{self._terms.name}: cannot tell whether the labels are the integers of a "
                f"ClassLabel or its names, {listed(list(map(str, names)))}. Add "
                f"{option('labels_are', 'positions')} or {option('labels_are', 'names')}."
            )

    def _not_as_said(self, why: str) -> MepError:
        said, option = self._inputs.sources.labels_are, self._inputs.spelling.option("labels_are")
        return MepError(f"{self._terms.name}: {why}, so they are not {said}. Leave out {option}.")

    def _without_names(self, given: Lists) -> MepError:
        first, name, option = self._inputs.first, self._terms.name, self._inputs.spelling.option
        self._reader.refuse_joined(given.values, str.isdecimal)
        if self._inputs.sides["labels"].dtype == bool:
            return MepError(f"{name}: booleans are not class ids. Give a mask to {option('mask')}.")
        if self._inputs.sources.labels_are == "positions":
            return self._not_as_said("holds strings")
        return MepError(
            f"{name}: holds strings, but the classes of {first.name} have no names. Give a "
            f"name for each class to {option('class_ids')} or, if each row has classes of its "
            f"own, to {option('ids')}."
        )

    def _unknown(self, known: KnownClasses, label: int | str, place: str) -> MepError:
        inputs, option = self._inputs, self._inputs.spelling.option
        if isinstance(label, int) and label < 0:
            return values.below_zero(label, place, self._terms)
        problem = f"{self._terms.name}: {str(label)[:60]!r} at {place} is not"
        if_none = f"If it means no label, give it to {option('ignore_label')}."
        if known is not self._by_id:
            names = listed(inputs.class_names)
            return MepError(f"{problem} the name of a score column ({names}). {if_none}")
        fix = "Mend it." if not inputs.sources.head else "To add its class, fit the head again."
        if inputs.spelling.command == "repair":
            fix = "A repair adds no class: fit the head again, with those rows."
        if inputs.sources.head and isinstance(label, int):
            fix += f" If it counts the classes from 0, add {option('labels_are', 'positions')}."
        example = f"such as {str(known.ids.ids[0])[:60]!r}"
        return MepError(
            f"{problem} among the classes of {known.ids.name}, {example}. {fix} {if_none}"
        )

    def _among(self, known: KnownClasses, given: Lists) -> np.ndarray:
        found = known.positions(given)
        if not (is_unknown := found == UNKNOWN).any():
            return found
        unknown = given.values[is_unknown].tolist()
        if not self._unseen or (isinstance(unknown[0], int) and min(unknown) < 0):
            at = int(is_unknown.argmax() if not self._unseen else given.values.argmin())
            raise self._unknown(known, given.values[at : at + 1].tolist()[0], given.row_of(at))
        rows = np.unique(given.owners()[is_unknown])
        self._unseen.labels.update(unknown)
        self._unseen.rows += len(rows)
        return np.where(given.are_in(rows), -1, found)

    def _of_numbers(self, given: Lists) -> np.ndarray:
        inputs, numbers, option = self._inputs, given.values, self._inputs.spelling.option
        if numbers.max(initial=0) >= 2**63:
            return numbers
        # Such a label is no position, so the error that it is out of range would mislead.
        if (named := self._numbers) and not inputs.sources.labels_are:
            for number in numbers[(numbers >= len(named)) | (numbers < -1)][:1].tolist():
                if number in named and number not in self._reader.ignored:
                    raise names_or_positions(inputs, number, inputs.first.keys[named.index(number)])
        numbers = values.as_ids(given, self._reader.ignored, self._terms).values
        for ids in inputs.of_classes.own_ids:
            found = ids.positions(numbers)
            for number in numbers[(found != UNKNOWN) & (found != numbers) & (numbers >= 0)][:1]:
                raise MepError(
                    f"{self._terms.name}: cannot tell whether {number} is an id in {ids.name} or a "
                    f"position from 0. Add {option('class_ids', ids.name)} or "
                    f"{option('labels_are', 'positions')}."
                )
        return numbers

    def _watch_lengths(self, rows: Lists, labels: Lists) -> None:
        """Positions that are always as many as their row has are a mask. The first rows decide."""
        if self._as_long is None or labels.values.dtype.kind in "OUS":
            return
        telling = (rows.lengths > 1) & (labels.lengths > 0)
        alike = (rows.lengths == labels.lengths)[telling][: TELLING_ROWS - self._as_long]
        self._as_long = self._as_long + len(alike) if alike.all() else None
        if self._as_long == TELLING_ROWS:
            self.check_end()

    def check_end(self) -> None:
        if self._as_long:
            raise marks.likely_mask(self._terms)
        self._reader.check_end()

    def _read(self, stored: Lists, rows: Lists) -> Lists:
        """Strings are names. Where the classes have none, they may spell numbers."""
        given, known = self._reader.read(stored, rows.lengths), self._by_name
        if self._is_named:
            given = self._reader.named(given)
            return self._reader.as_numbers(given) if known and known.are_numbers else given
        if stored.values.dtype == bool and rows.width == 2 and (not known or known.are_numbers):
            return Lists((given.values == "True").astype(np.int64), given.lengths, given.first_row)
        has_names = known and not known.are_numbers
        is_split = self._inputs.sources.label_lists and not self._inputs.class_ids
        return given if has_names and not is_split else self._reader.as_numbers(given)

    def positions(self, stored: Lists, rows: Lists) -> Lists:
        """As int32, with -1 for none. `rows` has the lengths of the rows."""
        inputs, given = self._inputs, self._read(stored, rows)
        self._watch_lengths(rows, stored)
        are_words = given.values.dtype.hasobject
        if known := self._by_name if are_words else self._by_id:
            positions = self._among(known, given)
        elif are_words:
            raise self._without_names(given)
        else:
            positions = self._of_numbers(given)
        classes: int | np.ndarray = rows.width or 0
        if rows.width is None or rows.absent is not None:
            is_absent = False if rows.absent is None else rows.absent
            classes = np.where(is_absent, MAX_CLASSES, rows.lengths).repeat(given.lengths)
        try:
            labels = marks.as_labels(positions, classes, self._terms, given.row_of)
        except marks.LabelOutOfRange as error:
            if rows.width == 1:
                raise MepError(f"{error} {advice.TWO_CLASSES}") from None
            raise advice.on_label_out_of_range(error, inputs.first, inputs.spelling) from None
        if self._doubts and self._doubts.need_labels:
            used = labels[labels >= 0]
            if not are_words:  # Those that are numbers count as they were given.
                ignored = [each for each in self._reader.ignored if isinstance(each, int)]
                used = given.values[~np.isin(given.values, ignored)].astype(np.int64)
            has_two = rows.lengths.max(initial=2) == 2 and given.lengths.max(initial=1) == 1
            is_a_class = not are_words and bool((labels[given.values == -1] >= 0).any())
            self._doubts.see(used, are_words, has_two and not is_a_class)
        return Lists(labels, given.lengths, given.first_row)


class PositiveColumns:
    """Positives that are in the same place in every row."""

    def __init__(self, typed: str, inputs: Inputs) -> None:
        self._name, self._option = inputs.first.name, inputs.spelling.option("positive_columns")
        names, numbers, said = inputs.class_names, inputs.class_numbers, inputs.sources.labels_are
        named, positions = set(), set()
        for part in [typed] if typed in names else typed.split(","):
            number = int(part) if re.fullmatch(r"\s*[0-9]{1,9}\s*", part) else None
            if part in names and (number is None or said != "positions"):
                if not (said or inputs.numbers_name_classes or number in (None, names.index(part))):
                    raise names_or_positions(inputs, int(part), part)
                named.add(names.index(part))
            elif number in numbers and inputs.numbers_name_classes:
                named.add(numbers.index(number))
            elif number is not None and said != "names":
                positions.add(number)
            elif matches := [i for i, name in enumerate(names) if fnmatchcase(name, part)]:
                named.update(matches)
            else:
                known = ", ".join(map(repr, names[:12])) or "here they are all in one"
                raise MepError(
                    f"{self._option}: {part!r} is neither a position from 0 nor the name of a "
                    f"score column ({known}). Name the scores as several columns, or give "
                    "positions."
                )
        for number in sorted(positions) if not said and positions <= set(numbers) else ():
            if (at := numbers.index(number)) != number:
                raise names_or_positions(inputs, number, names[at])
        # A column of lists has its own positions in each row.
        self.lists = sorted(named) if inputs.first.is_joined else []
        self._positions = np.array(sorted(positions if self.lists else positions | named), np.int32)
        self._widest = None if inputs.is_long else inputs.shape[-1]
        self.check_end()

    def check_end(self) -> None:
        """A short row may lack a position, but some row must have it."""
        if self._widest and (self._positions >= self._widest).any():
            raise MepError(
                f"{self._option}: no row of {self._name} has position {self._positions[-1]}, "
                f"since the longest has {self._widest} entries. Count from 0."
            )

    def labels(self, rows: Lists) -> Lists:
        self._widest = max(self._widest or 0, int(rows.lengths.max(initial=0)))
        is_there = self._positions < rows.lengths[:, None]
        if rows.absent is not None:  # So that a null row is invalid, and not skipped.
            is_there |= rows.absent[:, None]
        labels = np.where(is_there, self._positions, np.int32(-1))
        return Lists(labels.reshape(-1), np.broadcast_to(labels.shape[1], len(rows)))

    def mask(self, owners: Lists) -> Lists:
        """`owners` says which of the joined columns each entry is from."""
        mask, labels = np.isin(owners.values, self.lists), self.labels(owners)
        places = offsets_of(owners.lengths)[labels.owners()] + labels.values
        mask[places[labels.values >= 0]] = True
        return replace(owners, values=mask, missing=None)


def label_marks(labels: Lists, width: int) -> np.ndarray:
    """A matrix of labels that is padded with -1, or a mask where that is smaller."""
    if labels.lengths.max(initial=0) <= width:
        return labels.padded(filler=-1)
    mask, is_given = np.zeros((len(labels), width), bool), labels.values >= 0
    mask[labels.owners()[is_given], labels.values[is_given]] = True
    return mask


def own_top(scores: np.ndarray, where: np.ndarray | None, k: int) -> np.ndarray:
    """A mask of the k highest entries of each row that take part."""
    (_, n), precision = scores.shape, working_dtype(scores.dtype)
    live = np.broadcast_to(True if where is None else where, scores.shape)
    if k >= n:
        return live.copy()
    ranks = cast(scores, precision)
    if where is not None:
        ranks = np.where(where, ranks, -np.inf)
    if n <= _SORTED_WIDTH:
        highest = np.sort(ranks)[:, -k - 1 :]
    else:
        highest = np.sort(np.partition(ranks, -k - 1)[:, -k - 1 :])
    next_, kth = highest[:, 0], highest[:, 1]
    mask = ranks >= kth[:, None]

    # That is the answer, but for rows with a NaN, or with a tie at the k-th place.
    tiny = np.finfo(precision).smallest_normal
    are_zeros = (np.abs(kth) < tiny) & (np.abs(next_) < tiny)
    rows = np.flatnonzero((kth == next_) | are_zeros | np.isnan(highest[:, -1]))
    ranks = np.fmin(ranks[rows], np.inf)
    ranks[np.abs(ranks) < tiny] = 0
    kth = np.partition(ranks, n - k)[:, n - k, None]
    mask[rows] = top_mask(ranks, live[rows], kth, k)
    return mask
