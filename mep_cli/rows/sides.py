"""Checks a batch's other inputs against its rows, and gives each a list of values for each row."""

from dataclasses import replace

import numpy as np

from mep_cli.files import lists
from mep_cli.rows import values
from mep_cli.rows.inputs import USES, Inputs
from mep_cli.rows.read import Aligned
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import FLOAT64, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import bad_margin, is_valid_margin


def _outer_depth(batch: Aligned) -> int:
    """How many levels of lists lie around the rows."""
    return lists.depth_of(batch.values.column("first").type) - 1


def rows_in(batch: Aligned, use: str, dtype: np.dtype, first_row: int = 0) -> Lists:
    """As they are stored."""
    return Lists.of(batch.values.column(use), dtype, _outer_depth(batch), first_row)


class Sides:
    def __init__(self, inputs: Inputs, dtype: np.dtype) -> None:
        self._inputs, self._dtype = inputs, dtype

    def _name(self, use: str) -> str:
        return self._inputs.by_use[use].name

    def _unlike(self, use: str, place: str, theirs: int, ours: int) -> MepError:
        return MepError(
            f"{self._name(use)}: {place} has {theirs} entries, but that of {self._inputs.name} "
            f"has {ours}. Give both the same shape."
        )

    def stored(self, batch: Aligned, use: str, first_row: int) -> Lists:
        """Ragged lists around its rows have to be as long as the scores'. Shapes cannot tell."""
        ours, theirs = batch.values.column("first"), batch.values.column(use)
        for _ in range(_outer_depth(batch) if use != "first" else 0):
            a, b = lists.lengths_of(ours), lists.lengths_of(theirs)
            for at in np.flatnonzero(a != b)[:1]:
                raise self._unlike(use, f"a list after row {first_row}", b[at], a[at])
            ours, theirs = lists.elements_of(ours), lists.elements_of(theirs)
        return rows_in(batch, use, self._inputs.by_use[use].stored, first_row)

    def _check_width(self, width: int, name: str, rows: Lists) -> None:
        """For an input that has a value for each column."""
        if (at := rows.first_unlike(width)) is not None:
            raise MepError(
                f"{name}: has {width} entries, but row {rows.first_row + at} of "
                f"{self._inputs.name} has {rows.lengths[at]}. Give both the same length."
            )

    def _checked(self, given: Lists, use: str, rows: Lists) -> Lists:
        inputs, role = self._inputs, USES[use].role
        (_, _, extent, floats), terms = inputs.by_use[use], inputs.terms(use)
        if role in ("scores", "numbers"):
            how = inputs.integers if floats and inputs.integers != "bits" else None
            given = values.as_floats(given, floats if floats and role == "scores" else FLOAT64, how)
            given = given.filled(rows.lengths) if extent == "entry" else given
        at = rows.first_unlike(given.width or given.lengths) if extent == "entry" else None
        if at is not None:
            raise self._unlike(
                use, f"row {rows.first_row + at}", given.lengths[at], rows.lengths[at]
            )
        if (width := {"row": 1, "pair": 2}.get(extent)) and given.width != width and len(given):
            at = int((given.lengths != width).argmax())
            raise MepError(
                f"{terms.name}: row {rows.first_row + at} has {given.lengths[at]} values. "
                f"Give each row {width}."
            )
        if role == "mask":
            return values.as_mask(given, terms)
        if role == "ids":  # An ignored label of 0 or more, such as padding, is still a class.
            none = [each for each in inputs.ignored if isinstance(each, int) and each < 0]
            return values.as_ids(given, none, terms, are_judged=use in ("target_ids", "sparse_ids"))
        if use == "labels" and "ids" in inputs.by_use:
            return values.as_ids(given, inputs.ignored, terms)
        return given

    def checked(self, batch: Aligned, use: str, rows: Lists) -> Lists:
        return self._checked(self.stored(batch, use, rows.first_row), use, rows)

    def of(self, batch: Aligned, rows: Lists) -> dict[str, Lists]:
        """By their uses. A `where` that has one value for each row is "takes_part"."""
        inputs = self._inputs
        for use, row in inputs.common.items():
            self._check_width(len(row), self._name(use), rows)
        if inputs.class_ids:
            self._check_width(len(inputs.class_ids.ids), inputs.class_ids.name, rows)
        uses = (use for use in inputs.by_use if use != "first" and use not in inputs.common)
        sides = {use: self.checked(batch, use, rows) for use in uses}
        if "where" in sides and inputs.by_use["where"].extent == "row":
            sides["takes_part"] = sides.pop("where")
        for use, finish in _FINISHES.items():
            if use in sides:
                sides[use] = finish(self, sides, rows)
        return sides

    def _margins(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        given, takes_part = sides["row_margins"], sides.get("takes_part")
        margins = np.where(takes_part.values if takes_part else True, given.values, 0)
        precision, name = working_dtype(self._dtype), self._name("row_margins")
        for at in np.flatnonzero(~is_valid_margin(margins, precision))[:1]:
            raise MepError(f"{name}: in {given.row_of(at)}, {bad_margin(margins[at], precision)}.")
        return replace(given, values=margins)

    def _label_scores(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        """One for each label, which is NaN where the row has none."""
        labels, given = sides["labels"], sides["label_scores"]
        has_labels = (
            np.bincount(labels.owners()[values.has_id(labels.values)], minlength=len(rows)) > 0
        )
        fits = labels.lengths == given.lengths
        for at in np.flatnonzero(~fits & (given.lengths > 0) & has_labels)[:1]:
            raise MepError(
                f"{self._name('label_scores')}: row {rows.first_row + at} has "
                f"{given.lengths[at]} scores for {labels.lengths[at]} labels. Give one for each."
            )
        own = np.full(len(labels.values), np.nan)
        own[fits.repeat(labels.lengths)] = given.values[fits.repeat(given.lengths)]
        return replace(labels, values=own)

    def _against_ids(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        ids, scores = sides["against_ids"], sides["against"]
        if (at := scores.first_unlike(ids.lengths)) is not None:
            raise MepError(
                f"{self._name('against_ids')}: row {rows.first_row + at} has "
                f"{ids.lengths[at]} ids for {scores.lengths[at]} scores. Give one for each."
            )
        return ids

    def _sparse_positions(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        given, class_ids = sides["sparse_ids"], self._inputs.class_ids
        if class_ids:
            is_given = values.has_id(given.values) & (given.values != "")
            return replace(given, values=np.where(is_given, class_ids.positions(given.values), -1))
        if given.values.dtype.hasobject:
            name = self._name("sparse_ids")
            raise MepError(f"{name}: holds strings. Give any --class-ids that project had.")
        return given


# What some side inputs need once all are read.
_FINISHES = {
    "row_margins": Sides._margins,
    "label_scores": Sides._label_scores,
    "against_ids": Sides._against_ids,
    "sparse_ids": Sides._sparse_positions,
}
