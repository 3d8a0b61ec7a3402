"""Turns labels, which are positions or the names of classes, into the marks that a kernel takes."""

from collections import Counter

import numpy as np

from mep_cli.formats.blocks import Axis, Block, offsets_of
from mep_cli.formats.interface import Array
from mep_cli.jobs.inputs.products import Products
from mep_cli.jobs.inputs.values import as_words
from mep_cli.rules import marks
from mep_cli.rules.errors import MepError
from mep_cli.rules.limits import MAX_CLASSES
from mep_cli.rules.marks import Place, Terms
from mep_cli.rules.names import numbers_in
from mep_cli.rules.notes import Note, warning

_TELLING_ROWS = 1000
_UNKNOWN = -2


class Labels:
    def __init__(self, terms: Terms, classes: Array) -> None:
        self.terms, self._classes = terms, classes
        self._mask_like: int | None = 0  # Rows whose labels look like a mask, until one does not.
        self._least: int | None = None  # Of the labels that are numbers.

    def _watch_for_mask(self, rows: Axis, labels: Axis) -> None:
        """Lists of labels that are all as long as their rows are a mask. The first rows decide."""
        if self._mask_like is None:
            return
        telling = (rows.lengths > 1) & (labels.lengths > 0)
        alike = (rows.lengths == labels.lengths)[telling][: _TELLING_ROWS - self._mask_like]
        self._mask_like = self._mask_like + len(alike) if alike.all() else None
        if self._mask_like == _TELLING_ROWS:
            raise marks.likely_mask(self.terms)

    def check_end(self) -> None:
        if self._mask_like:
            raise marks.likely_mask(self.terms)

    def numbered_otherwise(self) -> Note | None:
        """A warning if the labels could be the numbers in the columns' names, and not positions.

        Columns are often called V1 and V2 whatever the labels are, so there a label 0 settles it.
        """
        classes = self._classes
        names = classes.keys if classes.file.header_names != () and len(classes.keys) > 1 else ()
        numbers = numbers_in(names)
        if self._least is None or numbers == list(range(len(numbers))):
            return None
        if not all(map(str.isdecimal, names)) and 0 in (self._least, *numbers):
            return None
        return warning(
            f"{classes.name}: its columns have numbers for names, but labels that are numbers "
            f"count positions from 0. So label 0 is the column {names[0]!r}."
        )

    def _positions_of_names(self, lists: Block, place: Place) -> np.ndarray:
        classes, name = self._classes, self.terms.name
        if isinstance(classes, Products):
            raise MepError(
                f"{name}: holds strings, but the vectors of {classes.classes.name} have no names. "
                "Give labels as their positions, from 0."
            )
        if len(classes.keys) < 2 or classes.is_joined:
            raise MepError(
                f"{name}: holds strings, but the classes of {classes.name} have no names. Give the "
                f"scores as one column for each class, or their names to "
                f"{self.terms.spelling.option('ids')}."
            )
        # A field of a struct also goes by its own name, and R writes NA for no label.
        short = Counter(key.rpartition(".")[2] for key in classes.keys)
        positions = {"": -1, "NA": -1}
        for position, key in enumerate(classes.keys):
            if short[own_name := key.rpartition(".")[2]] == 1 and not own_name.isdigit():
                positions[own_name] = position
        positions |= {key: position for position, key in enumerate(classes.keys)}
        words = as_words(lists.values)
        if lists.missing is not None:
            words[lists.missing] = ""
        found = np.array([positions.get(word or "", _UNKNOWN) for word in words.tolist()], np.int64)
        if (unknown := found == _UNKNOWN).any():
            at = int(unknown.argmax())
            raise MepError(
                f"{name}: {words[at][:60]!r} at {place(at)} is not the name of a score column "
                f"({', '.join(map(repr, classes.keys[:12]))}). Rename the one or the other."
            )
        return found

    def marks(self, lists: Block, scores: Block, first_row: int) -> np.ndarray | Block:
        """A matrix of labels padded with -1, or a mask where that is smaller."""
        rows, (own,), values = scores.axes[-1], lists.axes, lists.values

        def place(at: int) -> str:
            return f"row {first_row + own.locate(at)[0]}"

        if are_names := values.dtype.kind in "OUS":
            values, self._mask_like = self._positions_of_names(lists, place), None
        elif lists.missing is not None:
            values = np.where(lists.missing, -1, values.astype(np.float64))
        self._watch_for_mask(rows, own)
        classes = rows.sizes
        if not isinstance(classes, int):
            classes = classes if rows.null is None else np.where(rows.null, MAX_CLASSES, classes)
            classes = classes.repeat(own.lengths)
        labels = marks.as_labels(values, classes, self.terms, place)
        if not are_names and self._least != 0 and (given := labels[labels >= 0]).size:
            self._least = int(given.min(initial=self._least or MAX_CLASSES))
        width = int(own.lengths.max(initial=1))
        if rows.count * width > max(len(scores.values), rows.count):
            mask = np.zeros(len(scores.values), bool)
            kept = (labels >= 0) & (rows.lengths > 0).repeat(own.lengths)
            mask[(offsets_of(rows.lengths)[:-1].repeat(own.lengths) + labels)[kept]] = True
            return Block(mask, scores.axes)
        if own.width:
            return labels.reshape(rows.count, width)
        padded = np.full((rows.count, width), -1, np.int32)
        padded[np.arange(width) < own.lengths[:, None]] = labels
        return padded
