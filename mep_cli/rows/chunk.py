"""A chunk: the rows of one width, with their side inputs, in the form that a kernel takes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from mep_cli.checks.extremes import Marked
from mep_cli.files import lists
from mep_cli.products.shortlist import Needs
from mep_cli.rows import values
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
from mep_cli.rows.keys import show_key
from mep_cli.rows.read import Aligned
from mep_cli.rows.top import own_top
from mep_cli.rows.values import Lists
from mep_cli.rules.dtypes import cast
from mep_cli.rules.frozen import frozen
from mep_cli.rules.movement import Move
from mep_cli.rules.rows import Norm


@frozen
class Batch:
    """An aligned batch, and its chunks. Those of embeddings are made as they are reached."""

    aligned: Aligned
    rows: Lists  # The scores, or the embeddings, as they are stored.
    chunks: Iterable["Chunk"]

    def name_row(self, row: int) -> str:
        keys = self.aligned.keys
        key = "" if keys is None else f" (key {show_key(keys.tolist()[row])})"
        return f"row {self.rows.first_row + row}{key}"

    def nested(self, by_row: pa.Array) -> pa.Array:
        """A value or a list for each row, nested as the rows are."""
        scores = self.aligned.values.column("first")
        return lists.nested_like(scores, by_row, lists.depth_of(scores.type) - 1)


@frozen
class Cut:
    """How a command wants its chunks."""

    dtype: np.dtype  # The scores are cast to it.
    move: Move = "both"
    needs: Needs | None = None  # If it needs only some entries, they may come as shortlists.
    # Of scores that are to be projected, or that were.
    is_projected: bool = False
    margin: float | None = None
    norm: Norm = "l2"
    top: int | None = None  # If each row's own highest entries are its positives.


class Fault(NamedTuple):
    """What makes some rows invalid, though their scores do not show it."""

    rows: np.ndarray
    why: str


@frozen
class Chunk:
    """Each array has a row for each row. A mask or `where` may instead be flat, and serve all."""

    rows: np.ndarray  # Which of its batch's.
    first_row: int  # The number of that batch's first.
    stored: np.ndarray  # The scores as they were read, in the dtype of the targets.
    ranks: np.ndarray  # What says which are the highest: the scores, before a cast can tie them.
    marks: np.ndarray  # A boolean mask of the positives, or their int32 positions.

    # The other inputs, by their uses.
    mask: np.ndarray | None = None
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    where: np.ndarray | None = None
    ids: np.ndarray | None = None
    label_scores: np.ndarray | None = None
    row_margins: np.ndarray | None = None
    against: np.ndarray | None = None
    against_ids: np.ndarray | None = None
    targets: np.ndarray | None = None
    target_ids: np.ndarray | None = None
    levels: np.ndarray | None = None
    sparse_targets: np.ndarray | None = None
    sparse_ids: np.ndarray | None = None
    positive_counts: np.ndarray | None = None

    real: np.ndarray | None = None  # Of padded rows: which entries are not padding.
    takes_part: np.ndarray | None = None  # Of a `where` that skips whole rows.
    itself: np.ndarray | None = None  # With qrels: the negatives that have their query's id.
    queries: np.ndarray | None = None  # With qrels: its id, as a string.
    unseen: np.ndarray | None = None  # The labels that the head lacks, padded with None.
    embeddings: np.ndarray | None = None
    columns: np.ndarray | None = None  # Of a shortlist: each entry's class. The rest are left out.
    probabilities: np.ndarray | None = None  # Of a shortlist: the softmax of the whole row.
    leeway: np.ndarray | None = None  # Of scores that were computed: how far each row may be off.
    fault: Fault | None = None
    placed: Placed | None = None  # With ids and labels.
    repeats: Repeats | None = None  # With ids. The later entries take no part.
    stands_in: bool = False  # Whether its rows are null.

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
        """The rows that are invalid: by a fault, an absent label or two scores for one id."""
        causes = [self.fault.rows if self.fault else None]
        causes += [any_in_rows(self.placed.absent) if self.placed else None]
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
        arrays = {name: own for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        return self.with_arrays({name: array[rows] for name, array in arrays.items()})

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> "Chunk":
        return replace(self, **dict[str, Any](arrays))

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


def places_labels(has_own_scores: bool, move: Move) -> bool:
    """Whether a label that is absent from its row's ids takes an entry's place."""
    return has_own_scores or move == "positives"


def _with_ids(chunk: Chunk, ids: np.ndarray, move: Move) -> Chunk:
    """Finds the labels among the ids, and makes one entry of those that share an id."""
    has_id = values.has_id(ids)
    if ids.dtype.hasobject:  # An empty token without a score is padding, as in sparse targets.
        has_id &= (ids != "") | (chunk.ranks > -np.inf)
    live = both(chunk.where, None if has_id.all() else has_id)
    if chunk.labels is not None:
        labels = _needed_labels(chunk, chunk.labels)
        placed = find_labels(chunk.stored, ids, live, labels, chunk.ranks, chunk.label_scores)
        if places_labels(chunk.label_scores is not None, move):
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


def finished(chunk: Chunk, cut: Cut) -> Chunk:
    """With its scores cast, and the marks that they and any ids decide."""
    stored, dtype, top = cast(chunk.ranks, cut.dtype), cut.dtype, cut.top
    ranks = stored if np.can_cast(chunk.ranks.dtype, dtype) else chunk.ranks
    chunk = replace(chunk, stored=stored, ranks=ranks)
    if chunk.ids is not None:
        chunk = _with_ids(chunk, chunk.ids, cut.move)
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


def stand_ins(rows: np.ndarray, first_row: int, sides: dict[str, Lists], dtype: np.dtype) -> Chunk:
    """Two NaNs for each null row. That makes it invalid, unless it has no positive."""

    def has_any(side: Lists, flags: np.ndarray) -> np.ndarray:
        return np.bincount(side.owners()[flags], minlength=len(rows)) > 0

    has_positive = np.ones(len(rows), bool)
    if labels := sides.get("positions") or sides.get("labels"):
        has_positive = has_any(labels, values.has_id(labels.values))
    elif mask := sides.get("mask"):
        has_positive = has_any(mask, mask.values) | (mask.lengths == 0)
    by_row = {"takes_part", "queries", "row_margins", "levels", "positive_counts"}
    arrays: dict[str, Any] = {use: sides[use].padded() for use in by_row & sides.keys()}
    fillers = {"sparse_targets": np.nan, "sparse_ids": -1}
    arrays |= {use: sides[use].padded(filler=fillers[use]) for use in fillers if use in sides}
    scores = np.full((len(rows), 2), np.nan, dtype)
    for use in {"targets", "against"} & sides.keys():  # Numbers must differ from the stand-in.
        has_numbers = has_any(sides[use], ~np.isnan(sides[use].values))
        arrays[use] = np.where(has_numbers[:, None], 0, scores).astype(sides[use].values.dtype)
    given = np.stack([has_positive, np.zeros_like(has_positive)], axis=1)
    real = np.zeros(scores.shape, bool)
    chunk = Chunk(
        rows=rows,
        first_row=first_row,
        stored=scores,
        ranks=scores,
        marks=given,
        real=real,
        stands_in=True,
    )
    return chunk.with_arrays(arrays).with_marks(given)
