"""A chunk: the rows of one width, with their side inputs, in the form that a kernel takes."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from mep_cli.checks.extremes import Marked
from mep_cli.files import lists
from mep_cli.rows import log_probs, values
from mep_cli.rows.ids import (
    Placed,
    Repeats,
    any_in_rows,
    are_blurred,
    by_our_ids,
    find_labels,
    find_repeats,
    place_labels,
)
from mep_cli.rows.inputs import Inputs
from mep_cli.rows.keys import show_key
from mep_cli.rows.marks import own_top
from mep_cli.rows.read import Aligned
from mep_cli.rows.sources import RowSides
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import FLOAT64, cast, finfo
from mep_cli.rules.errors import MepError
from mep_cli.rules.movement import Move
from mep_cli.rules.rows import Norm


@dataclass(frozen=True)
class Batch:
    """An aligned batch, and its chunks. Those of embeddings are made as they are reached."""

    aligned: Aligned
    rows: Lists  # The scores, or the embeddings, as they are stored.
    chunks: Iterable["Chunk"]

    def name_row(self, row: int) -> str:
        keys = self.aligned.keys
        key = "" if keys is None else f" (key {show_key(keys.tolist()[row])})"
        return f"row {self.rows.first_row + row}{key}"

    def column_of(self, by_row: np.ndarray) -> pa.Array:
        """A value or a list for each row, nested as the rows are."""
        if (lengths := self.aligned.row_lengths) is not None:  # Each line gets its row's.
            return lists.from_dense(by_row.repeat(lengths, axis=0))
        scores = self.aligned.values.column("first")
        return lists.nested_like(scores, lists.from_dense(by_row), lists.depth_of(scores.type) - 1)


@dataclass(frozen=True, kw_only=True)
class Chunk(RowSides[np.ndarray]):
    """Each array has a row for each row. A mask or `where` may instead be flat, and serve all."""

    rows: np.ndarray  # Which of its batch's.
    stored: np.ndarray  # The scores as they were read, in the dtype of the targets.
    ranks: np.ndarray  # What says which are the highest: the scores, before a cast can tie them.
    marks: np.ndarray  # A boolean mask of the positives, or their int32 positions.
    real: np.ndarray | None = None  # Of padded rows: which entries are not padding.
    takes_part: np.ndarray | None = None  # Of a `where` that skips whole rows.
    itself: np.ndarray | None = None  # With qrels: the negatives that have their query's id.
    embeddings: np.ndarray | None = None
    columns: np.ndarray | None = None  # Of a shortlist: each entry's class. The rest are left out.
    shifts: np.ndarray | None = None  # With `log_probs`: what was taken from each row's scores.
    unscored: np.ndarray | None = None  # With `log_probs`: the rows that lack a positive's score.
    placed: Placed | None = None  # With ids and labels.
    repeats: Repeats | None = None  # With ids. The later entries take no part.

    @property
    def scores(self) -> np.ndarray:
        """As they are solved: with the labels that were absent."""
        return self.placed.scores if self.placed else self.stored

    @property
    def live(self) -> np.ndarray | None:
        """As `where`, but without the stand-ins of null rows."""
        return self.real if self.where is None else self.where

    @property
    def unusable(self) -> np.ndarray | None:
        """The rows that are invalid: they lack a label or its score, or have two for one id."""
        causes = [self.unscored, any_in_rows(self.placed.absent) if self.placed else None]
        if self.repeats:
            causes.append(self.repeats.clashing & (self.marks & self.where).any(axis=1))
        found = [flags for flags in causes if flags is not None]
        return reduce(np.logical_or, found) if found else None

    def marked(self) -> Marked:
        return Marked.of(self.scores.shape, self.marks, self.where, self.unusable)

    def classes_at(self, places: np.ndarray) -> np.ndarray:
        """Of some entries in each row. -1 stays."""
        if self.columns is None:
            return places
        return np.where(places < 0, places, np.take_along_axis(self.columns, places, axis=1))

    def of_rows(self, rows: np.ndarray) -> "Chunk":
        """Of a shortlist, in which no array serves all rows."""
        arrays = {each.name: getattr(self, each.name) for each in fields(self)}
        return Chunk(**{name: array[rows] for name, array in arrays.items() if array is not None})

    def with_marks(self, marks: np.ndarray) -> "Chunk":
        """A row that `where` skips as a whole gets no positives, and keeps its entries."""
        if self.takes_part is not None:
            marks = np.where(self.takes_part, marks, False if marks.dtype == bool else -1)
        return replace(self, marks=marks)


def both(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    """Flags that are set in both. None stands for all."""
    return b if a is None else a if b is None else a & b


def _needed_labels(chunk: Chunk, labels: np.ndarray) -> np.ndarray:
    """Without those of the rows that `where` skips, or of which it leaves no entry."""
    is_needed = chunk.takes_part
    if chunk.where is not None:
        is_left = np.atleast_2d(chunk.where).any(axis=1, keepdims=True)
        if chunk.real is not None:  # A row that had no entry to begin with still lacks its label.
            is_left = is_left | ~chunk.real[:, :1]
        is_needed = both(is_needed, np.asarray(is_left))
    nothing = np.array(None) if labels.dtype.hasobject else -1
    return labels if is_needed is None else np.where(is_needed, labels, nothing)


def _with_ids(chunk: Chunk, ids: np.ndarray, move: Move, may_place: bool) -> Chunk:
    """Finds the labels among the ids, and makes one entry of those that share an id."""
    has_id = values.has_id(ids)
    if ids.dtype.hasobject:  # An empty token without a score is padding, as in sparse targets.
        has_id &= (ids != "") | (chunk.ranks > -np.inf)
    live = both(chunk.where, None if has_id.all() else has_id)
    if chunk.labels is not None:
        labels = _needed_labels(chunk, chunk.labels)
        placed = find_labels(chunk.stored, ids, live, labels, chunk.ranks, chunk.label_scores)
        if may_place:
            own = chunk.label_scores
            own = np.full(labels.shape, np.nan) if own is None else own
            placed = place_labels(placed, chunk.ranks, labels, own, move != "positives")
        chunk, ids, live = replace(chunk, placed=placed, marks=placed.mask), placed.ids, placed.live
    counted = live
    if (blurred := are_blurred(ids)) is not None:  # They are apart, unless a label may be either.
        counted = both(live, ~blurred | (chunk.placed.mask if chunk.placed else False))
    if (repeats := find_repeats(ids, chunk.scores, counted)) is None:
        return replace(chunk, where=live)
    live = np.broadcast_to(True if live is None else live, ids.shape).copy()
    live[repeats.later] = False
    mask = Marked.of(ids.shape, chunk.marks, None).mask()
    np.logical_or.at(mask, repeats.first, mask[repeats.later])  # Any entry makes its class one.
    return replace(chunk, marks=mask, where=live, repeats=repeats)


def finished(chunk: Chunk, dtype: np.dtype, inputs: Inputs, move: Move) -> Chunk:
    """With its scores in that dtype, and the marks that they and any ids decide."""
    stored, top = cast(chunk.ranks, dtype), inputs.sources.top
    ranks = stored if np.can_cast(chunk.ranks.dtype, dtype) else chunk.ranks
    chunk = replace(chunk, stored=stored, ranks=ranks)
    if chunk.ids is not None:
        chunk = _with_ids(chunk, chunk.ids, move, inputs.places_labels(move))
    chunk = chunk.with_marks(own_top(ranks, chunk.where, top) if top else chunk.marks)
    return chunk if chunk.against_ids is None else _with_against_matched(chunk)


def _with_against_matched(chunk: Chunk) -> Chunk:
    """A gap needs only the highest negative. So the best entry that only the other run has takes
    the place of one of ours."""
    assert chunk.ids is not None and chunk.against is not None and chunk.against_ids is not None
    listed = values.has_id(chunk.ids)
    if chunk.repeats:
        listed[chunk.repeats.later] = False
    against, others = by_our_ids(chunk.ids, listed, chunk.against, chunk.against_ids)
    negative = ~chunk.marked().mask() & (True if chunk.where is None else chunk.where)
    at = np.arange(len(against)), negative.argmax(axis=1)
    against[at] = np.where(negative[at], np.maximum(against[at], others), against[at])
    return replace(chunk, against=against)


@np.errstate(all="ignore")
def shifted(
    chunk: Chunk, first_row: int, inputs: Inputs, move: Move, margin: float | None, norm: Norm
) -> Chunk:
    """Of log-probabilities. Entries that take no part count as left out, and stay."""
    exact, n = finished(chunk, FLOAT64, inputs, move), chunk.ranks.shape[1]
    scores, own = exact.scores, chunk.label_scores
    live = np.broadcast_to(True if exact.where is None else exact.where, scores.shape)
    # A label without a score has taken that of the entry which it displaced.
    is_known = live.copy()
    is_known[:, n:] &= False if own is None else ~np.isnan(own[:, : scores.shape[1] - n])
    mass = log_probs.mass_of(scores, is_known)
    for at in np.flatnonzero((mass > log_probs.MOST_MASS) & (mass < np.inf))[:1]:
        raise MepError(
            f"{inputs.first.name}: the probabilities of row {first_row + chunk.rows[at]} "
            f"would add up to {mass[at, 0]:.3g}, so it holds no log-probabilities. For logits, "
            f"leave out {inputs.spelling.option('log_probs')}. For padding, give it the "
            "score -inf."
        )
    margins = margin or 0 if chunk.row_margins is None else chunk.row_margins
    positive = exact.marked().mask()
    # What a whole row lacks by rounding could outweigh all its targets, if its label is unlikely.
    noise = max(float(finfo(chunk.ranks.dtype).eps), log_probs.NOISE) if chunk.ids is None else 0
    left_out = np.where(1 - mass > noise, 1 - mass, 0)
    shifts = log_probs.log_totals(scores, positive, live, left_out, margins, norm, move)
    # Only a positive that is lifted whatever its score can do without one.
    no_score = float(cast(np.array(log_probs.NO_SCORE), chunk.ranks.dtype))
    is_unknown = (scores == no_score) | (scores == log_probs.NO_SCORE)
    unscored = any_in_rows(is_unknown & positive) & (move != "positives")
    shifts[unscored | (False if exact.unusable is None else exact.unusable)] = 0
    moves = both(chunk.where, None if chunk.ids is None else values.has_id(chunk.ids))
    moves = both(moves, exact.stored != no_score)
    ranks = exact.stored - (shifts if moves is None else shifts * moves)
    label_scores = None if own is None else own - shifts
    return replace(chunk, ranks=ranks, label_scores=label_scores, shifts=shifts, unscored=unscored)


def stand_ins(rows: np.ndarray, sides: dict[str, Lists], dtype: np.dtype) -> Chunk:
    """Two NaNs for each null row. That makes it invalid, unless it has no positive."""

    def has_any(side: Lists, flags: np.ndarray) -> np.ndarray:
        return np.bincount(side.owners()[flags], minlength=len(rows)) > 0

    has_positive = np.ones(len(rows), bool)
    if labels := sides.get("positions") or sides.get("labels"):
        has_positive = has_any(labels, values.has_id(labels.values))
    elif mask := sides.get("mask"):
        has_positive = has_any(mask, mask.values) | (mask.lengths == 0)
    by_row = {"takes_part", "row_margins", "levels", "sparse_targets", "sparse_ids"}
    arrays: dict[str, Any] = {use: sides[use].padded() for use in by_row & sides.keys()}
    scores = np.full((len(rows), 2), np.nan, dtype)
    for use in {"targets", "against"} & sides.keys():  # Numbers must differ from the stand-in.
        has_numbers = has_any(sides[use], ~np.isnan(sides[use].values))
        arrays[use] = np.where(has_numbers[:, None], 0, scores).astype(sides[use].values.dtype)
    given = np.stack([has_positive, np.zeros_like(has_positive)], axis=1)
    real = np.zeros(scores.shape, bool)
    return Chunk(
        rows=rows, stored=scores, ranks=scores, marks=given, real=real, **arrays
    ).with_marks(given)
