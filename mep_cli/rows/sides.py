"""Checks a batch's side inputs against its rows, and gives each a list of values for each row."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from mep_cli.files import lists
from mep_cli.rows import advice, values
from mep_cli.rows.classes import groups_in
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.keys import show_key
from mep_cli.rows.read import Aligned, read_alone
from mep_cli.rows.sources import SIDES
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import FLOAT64, negated, working_dtype
from mep_cli.rules.errors import MepError
from mep_cli.rules.margins import bad_margin, is_valid_margin


def _shifted(given: Lists, shift: int, wanted: np.ndarray) -> Lists:
    """For each row that is `wanted`, the list of the row `shift` later. The others get none."""
    later = np.arange(len(wanted)) + shift
    wanted = wanted & (later < len(given))
    taken, lengths = given.of_rows(later[wanted]), np.zeros(len(wanted), np.int64)
    lengths[wanted] = taken.lengths
    return replace(taken, lengths=lengths)


class Sides:
    def __init__(self, inputs: Inputs, dtype: np.dtype) -> None:
        self._inputs, self._dtype = inputs, dtype
        # How many levels of lists lie around the rows.
        self._outer = 0 if inputs.is_long else len(inputs.shape_of("first")) - 2
        self.common: dict[str, np.ndarray] = {}  # The masks that are one row for all.
        for use in inputs.common:
            self._take_as_common(use)

    def _take_as_common(self, use: str) -> None:
        columns = self._inputs.sides[use]
        row = Lists.of(pa.concat_arrays(list(read_alone(columns, axes=0))), columns.dtype)
        self.common[use] = values.as_mask(row, self._inputs.terms(use)).values

    def settle_where(self, batch: Aligned) -> str | None:
        """An array of one row serves all rows if it is as long as they turn out to be."""
        inputs, where = self._inputs, self._inputs.sides.get("where")
        is_by_row = inputs.extents.get("where") == "row" and not inputs.is_long
        if not (where and is_by_row and inputs.shape[-1] is None and not where.file.is_table):
            return None
        *leading, width = where.shape or [None]
        rows = self.lists(batch, "first", 0)
        if width is None or set(leading) - {1} or rows.first_unlike(width) is not None:
            return None
        inputs.extents["where"] = "entry"
        self._take_as_common("where")
        return "where"

    def lists(self, batch: Aligned, use: str, first_row: int) -> Lists:
        """As they are stored."""
        columns, array = self._inputs.all.get(use), batch.values.column(use)
        if use in batch.ahead:
            array = pa.concat_arrays([array, batch.ahead[use]])
        dtype = columns.dtype if columns else np.dtype(np.int32)
        given = Lists.of(array, dtype, self._outer, first_row)
        return given if batch.row_lengths is None else self._of_lines(given, batch, use)

    def _of_lines(self, lines: Lists, batch: Aligned, use: str) -> Lists:
        """With `by`. An input that has a value for each row repeats it on each of its lines."""
        inputs, lengths, keys = self._inputs, batch.row_lengths, batch.keys
        assert lengths is not None and keys is not None
        extent, name = inputs.extents.get(use, "entry"), inputs.all[use].name
        if lines.width != (width := 2 if extent == "pair" else 1):
            raise MepError(
                f"{name}: with {inputs.spelling.option('by')}, each line must have "
                f"{'a floor and a ceiling' if width == 2 else 'one value'} here. Name one column "
                "of single values."
            )
        if extent == "entry":
            return Lists(lines.values, lengths, lines.first_row, lines.missing)
        firsts = lines.of_rows(lists.offsets_of(lengths)[:-1])
        ours, theirs = firsts.padded().repeat(lengths, axis=0), lines.padded()
        differ = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        if lines.missing is not None and firsts.missing is not None:
            differ |= firsts.missing.reshape(-1, width).repeat(lengths, 0) != lines.missing.reshape(
                -1, width
            )
        for line in np.flatnonzero(differ.any(axis=1))[:1]:
            key = keys.repeat(lengths).tolist()[line]
            fix = "Repeat the row's value on each of its lines."
            if use == "labels":
                fix += f" A column of 0 and 1 goes to {inputs.spelling.option('mask')}."
            raise MepError(f"{name}: differs between the lines of key {show_key(key)}. {fix}")
        return firsts

    def _unlike(self, use: str, place: str, theirs: int, ours: int) -> MepError:
        return MepError(
            f"{self._inputs.sides[use].name}: {place} has {theirs} entries, but that of "
            f"{self._inputs.first.name} has {ours}. Give both the same shape."
        )

    def check_outer_lists(self, batch: Aligned, use: str, first_row: int) -> None:
        """Ragged lists have to be as long as those of the scores. Shapes cannot tell."""
        ours, theirs = batch.values.column("first"), batch.values.column(use)
        for _ in range(self._outer):
            a, b = lists.lengths_of(ours), lists.lengths_of(theirs)
            for at in np.flatnonzero(a != b)[:1]:
                raise self._unlike(use, f"a list after row {first_row}", b[at], a[at])
            ours, theirs = lists.elements_of(ours), lists.elements_of(theirs)

    def _check_width(self, width: int, name: str, rows: Lists) -> None:
        """For an input that has a value for each column."""
        if (at := rows.first_unlike(width)) is not None:
            raise MepError(
                f"{name}: has {width} entries, but row {rows.first_row + at} of "
                f"{self._inputs.first.name} has {rows.lengths[at]}. Give both the same length."
            )

    def _has_row_ahead(self, batch: Aligned, rows: Lists, shift: int) -> np.ndarray:
        """Which rows have another one so much later in their sequence."""
        numbers, shape = np.arange(len(rows)), self._inputs.shape
        if self._outer:
            sequences = lists.leaves_of(batch.values.column("first"), self._outer - 1)
            lengths = lists.lengths_of(sequences)
            return numbers + shift < lists.offsets_of(lengths)[1:].repeat(lengths)
        sequence = shape[-2] if len(shape) > 2 else None  # Sequences were taken together.
        return (
            (rows.first_row + numbers) % sequence + shift < sequence if sequence else numbers >= 0
        )

    def _checked(self, given: Lists, use: str, rows: Lists) -> Lists:
        inputs, role, extent = self._inputs, SIDES[use].role, self._inputs.extents[use]
        terms, ignored = inputs.terms(use), inputs.sources.ignore_label or ()
        if role in ("scores", "numbers"):
            dtype = inputs.dtypes[use] if role == "scores" else FLOAT64
            how = inputs.sources.hints.integers if use in inputs.dtypes else None
            given = values.as_floats(given, dtype, None if how == "bits" else how)
            given = given.filled(rows.lengths) if extent == "entry" else given
        if (
            extent == "entry"
            and (at := rows.first_unlike(given.width or given.lengths)) is not None
        ):
            raise self._unlike(
                use, f"row {rows.first_row + at}", given.lengths[at], rows.lengths[at]
            )
        if (width := {"row": 1, "pair": 2}.get(extent)) and given.width != width and len(given):
            at = int((given.lengths != width).argmax())
            raise MepError(
                f"{terms.name}: row {rows.first_row + at} has {given.lengths[at]} values. "
                f"Give each row {width}."
            )
        if (
            inputs.sources.lower_is_better
            and role in ("scores", "numbers")
            and use != "row_margins"
        ):
            ends = given.values.reshape(-1, 2)[:, ::-1].ravel() if use == "levels" else given.values
            return replace(given, values=negated(ends))
        if role == "mask":
            return values.as_mask(given, terms)
        if role == "ids":  # An ignored label of 0 or more, such as padding, is still a class.
            none = [each for each in ignored if isinstance(each, int) and each < 0]
            return values.as_ids(given, none, terms, are_judged=use in ("target_ids", "sparse_ids"))
        if use == "labels" and inputs.sources.ids:
            return values.as_ids(given, ignored, terms)
        return given

    def of(self, batch: Aligned, rows: Lists) -> dict[str, Lists]:
        """By their uses. A `where` that has one value for each row is "takes_part"."""
        inputs, first_row, shift = self._inputs, rows.first_row, self._inputs.sources.shift
        for use, row in self.common.items():
            self._check_width(len(row), inputs.sides[use].name, rows)
        if inputs.class_ids:
            self._check_width(len(inputs.class_ids.ids), inputs.class_ids.name, rows)
        sides = {}
        for use in (use for use in inputs.sides if use != "by" and use not in self.common):
            self.check_outer_lists(batch, use, first_row)
            sides[use] = self._checked(self.lists(batch, use, first_row), use, rows)
        wanted = self._has_row_ahead(batch, rows, shift) if shift else None
        if shift and wanted is not None:
            sides["labels"] = _shifted(sides["labels"], shift, wanted)
        if inputs.extents.get("where") == "row":
            flags = (where := sides.pop("where")).values[: len(rows)]
            if shift and wanted is not None:  # A row needs its own position and its label's.
                flags = flags & _shifted(where, shift, wanted).padded(1)[:, 0]
            sides["takes_part"] = Lists(flags, np.broadcast_to(1, len(rows)))
        for use, finish in _FINISHES.items():
            if use in sides:
                sides[use] = finish(self, sides, rows)
        return sides

    def _margins(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        given, takes_part = sides["row_margins"], sides.get("takes_part")
        margins = np.where(takes_part.values if takes_part else True, given.values, 0)
        precision, name = working_dtype(self._dtype), self._inputs.sides["row_margins"].name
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
                f"{self._inputs.sides['label_scores'].name}: row {rows.first_row + at} has "
                f"{given.lengths[at]} scores for {labels.lengths[at]} labels. Give one for each."
            )
        own = np.full(len(labels.values), np.nan)
        own[fits.repeat(labels.lengths)] = given.values[fits.repeat(given.lengths)]
        return replace(labels, values=own)

    def _group_codes(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        """As those of the columns have them, with -2 for one that matches no column."""
        inputs, groups = self._inputs, self._inputs.of_classes.groups
        assert groups
        if (at := rows.first_unlike(len(groups.columns))) is not None:
            found = f"{rows.lengths[at]:,} columns"
            raise advice.on_count_of_groups(groups.name, len(groups.columns), found, inputs.sources)
        ids = groups_in(sides["groups"], inputs.sides["groups"], inputs.sources)
        codes = np.array([groups.codes.get(id_, -2) for id_ in ids], np.int32)
        return Lists(codes, sides["groups"].lengths)

    def _against_ids(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        ids, scores = sides["against_ids"], sides["against"]
        if (at := scores.first_unlike(ids.lengths)) is not None:
            raise MepError(
                f"{self._inputs.sides['against_ids'].name}: row {rows.first_row + at} has "
                f"{ids.lengths[at]} ids for {scores.lengths[at]} scores. Give one for each."
            )
        return ids

    def _sparse_positions(self, sides: dict[str, Lists], rows: Lists) -> Lists:
        given, class_ids = sides["sparse_ids"], self._inputs.class_ids
        if class_ids:
            is_given = values.has_id(given.values) & (given.values != "")
            return replace(given, values=np.where(is_given, class_ids.positions(given.values), -1))
        if given.values.dtype.hasobject:
            name = self._inputs.sides["sparse_ids"].name
            raise MepError(f"{name}: holds strings. Give any --class-ids that project had.")
        return given


# What some side inputs need once all are read.
_FINISHES = {
    "row_margins": Sides._margins,
    "label_scores": Sides._label_scores,
    "against_ids": Sides._against_ids,
    "groups": Sides._group_codes,
    "sparse_ids": Sides._sparse_positions,
}
