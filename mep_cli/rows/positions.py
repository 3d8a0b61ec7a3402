"""From labels, which are positions, names or ids of classes, to positions."""

from collections.abc import Mapping, Sequence

import numpy as np

from mep_cli.rows import values
from mep_cli.rows.class_ids import UNKNOWN, ClassIds
from mep_cli.rows.doubts import Doubts, names_or_positions
from mep_cli.rows.labels import TELLING_ROWS, KnownClasses, Label, LabelReader, LabelRules, Unseen
from mep_cli.rows.marks import Marker
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists
from mep_cli.rules import marks
from mep_cli.rules.errors import MepError
from mep_cli.rules.frozen import frozen
from mep_cli.rules.limits import MAX_CLASSES
from mep_cli.rules.marks import TWO_CLASSES
from mep_cli.rules.spelling import listed


@frozen
class LabelMeaning:
    """Where labels are looked up."""

    rules: LabelRules
    scores: str  # Their name, for messages.
    by_number: ClassIds | None  # Where a number is found, unless it is a position.
    by_name: ClassIds | None  # Where a word is.
    are_ids: bool  # Whether those two are the ids of a head, or ones that were given.
    are_booleans: bool
    column_numbers: Mapping[int, str]  # The numbers in the names of the score columns.
    other_ids: Sequence[ClassIds]  # Those beside a class matrix, which a number may mean.
    counts_unseen: bool  # Whether a label that a head lacks is counted, and not refused.
    are_tags: bool  # If so, its row keeps its other labels.
    if_unknown: str  # What to do about such a label.
    if_out_of_range: str
    may_have_ids: bool  # Whether each row could have classes of its own.


class LabelMarker(Marker):
    def __init__(self, meaning: LabelMeaning, doubts: Doubts | None) -> None:
        self._meaning, self._doubts, self._terms = meaning, doubts, meaning.rules.terms
        self._reader = reader = LabelReader(meaning.rules)
        self._option, self._said = self._terms.spelling.option, meaning.rules.are
        self._by_name = meaning.by_name and KnownClasses(meaning.by_name, reader, meaning.are_ids)
        self._by_number = meaning.by_number and KnownClasses(meaning.by_number, reader)
        self._as_long: int | None = None if meaning.are_ids or self._said == "lists" else 0
        self.unseen = Unseen()
        self._unseen: Lists | None = None  # Of the last batch.

    def _without_names(self, given: Lists) -> MepError:
        name, option = self._terms.name, self._option
        self._reader.refuse_joined(given.values, str.isdecimal)
        if self._meaning.are_booleans:
            return MepError(f"{name}: booleans are not class ids. Give a mask to {option('mask')}.")
        if self._said == "positions":
            return MepError(
                f"{name}: holds strings, so they are not positions. "
                f"Leave out {option('labels_are')}."
            )
        own = f" or, if each row has classes of its own, to {option('ids')}"
        return MepError(
            f"{name}: holds strings, but the classes of {self._meaning.scores} have no names. Give "
            f"a name for each class to {option('class_ids')}{own * self._meaning.may_have_ids}."
        )

    def _unknown(self, ids: ClassIds, label: Label, place: str) -> MepError:
        if isinstance(label, int) and label < 0:
            return values.below_zero(label, place, self._terms)
        problem = f"{self._terms.name}: {str(label)[:60]!r} at {place} is not"
        if_none = f"If it means no label, give it to {self._option('ignore_label')}."
        if isinstance(label, str) and not self._meaning.are_ids:
            return MepError(
                f"{problem} the name of a score column ({listed(ids.ids.tolist())}). {if_none}"
            )
        fix = self._meaning.if_unknown
        if fix and isinstance(label, int):
            fix += (
                f" If it counts the classes from 0, add {self._option('labels_are', 'positions')}."
            )
        among = f"among the classes of {ids.name}, such as {str(ids.ids[0])[:60]!r}"
        return MepError(f"{problem} {among}. {fix or 'Mend it.'} {if_none}")

    def _among(self, known: KnownClasses, given: Lists) -> np.ndarray:
        found = known.positions(given)
        if not (is_unknown := found == UNKNOWN).any():
            return found
        is_refused = is_unknown
        if self._meaning.counts_unseen:
            is_refused = is_unknown & (False if given.values.dtype.hasobject else given.values < 0)
        for at in np.flatnonzero(is_refused)[:1]:
            raise self._unknown(known.ids, given.values[at : at + 1].tolist()[0], given.row_of(at))
        counts = np.bincount(given.owners()[is_unknown], minlength=len(given))
        self._unseen = Lists(given.values[is_unknown].astype(object), counts)
        self.unseen.labels.update(self._unseen.values.tolist())
        self.unseen.rows += int(np.count_nonzero(counts))
        is_dropped = is_unknown if self._meaning.are_tags else (counts > 0).repeat(given.lengths)
        return np.where(is_dropped, -1, found)

    def _of_numbers(self, given: Lists) -> np.ndarray:
        meaning, numbers, option = self._meaning, given.values, self._option
        if numbers.max(initial=0) >= 2**63:
            return numbers
        # Such a label is no position, so the error that it is out of range would mislead.
        if (named := meaning.column_numbers) and self._said in (None, "lists"):
            for number in numbers[(numbers >= len(named)) | (numbers < -1)][:1].tolist():
                if number in named and number not in self._reader.ignored:
                    raise names_or_positions(
                        meaning.scores, number, named[number], self._terms.spelling
                    )
        numbers = values.as_ids(given, self._reader.ignored, self._terms).values
        for ids in meaning.other_ids:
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
        if self._reader.class_label:
            given = self._reader.named(given)
            return self._reader.as_numbers(given) if known and known.are_numbers else given
        if stored.values.dtype == bool and rows.width == 2 and (not known or known.are_numbers):
            return Lists((given.values == "True").astype(np.int64), given.lengths, given.first_row)
        has_names = known and not known.are_numbers
        is_split = self._said == "lists" and not self._meaning.are_ids
        return given if has_names and not is_split else self._reader.as_numbers(given)

    def mark(self, batch: Aligned, rows: Lists, sides: dict[str, Lists]) -> None:
        self._unseen = None
        sides["positions"] = self.positions(sides.pop("labels"), rows)
        sides |= {"unseen": self._unseen} if self._unseen else {}

    def positions(self, stored: Lists, rows: Lists) -> Lists:
        """As int32, with -1 for none. `rows` has the lengths of the rows."""
        given = self._read(stored, rows)
        self._watch_lengths(rows, stored)
        are_words = given.values.dtype.hasobject
        if known := self._by_name if are_words else self._by_number:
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
            fix = TWO_CLASSES if rows.width == 1 else self._meaning.if_out_of_range
            raise MepError(f"{error} {fix}") from None
        if self._doubts and self._doubts.need_labels:
            used = labels[labels >= 0]
            if not are_words:  # Those that are numbers count as they were given.
                ignored = [each for each in self._reader.ignored if isinstance(each, int)]
                used = given.values[~np.isin(given.values, ignored)].astype(np.int64)
            has_two = rows.lengths.max(initial=2) == 2 and given.lengths.max(initial=1) == 1
            is_a_class = not are_words and bool((labels[given.values == -1] >= 0).any())
            self._doubts.see(used, are_words, has_two and not is_a_class)
        return Lists(labels, given.lengths, given.first_row)
