"""`ids`: finds the labels among the ids of a row's entries, and makes room for absent ones."""

from dataclasses import dataclass, replace

import numpy as np

from mep_cli.jobs.inputs.values import as_words
from mep_cli.rules.dtypes import cast, finfo
from mep_cli.rules.errors import MepError


@dataclass(frozen=True)
class Labelled:
    """A matrix's rows with their labels found. Each array has a row for each of those."""

    scores: np.ndarray
    ids: np.ndarray
    mask: np.ndarray
    absent: np.ndarray  # For each label: whether it is not among the ids.

    @property
    def unplaced(self) -> np.ndarray:
        """The rows that lack one of their labels, which makes them invalid."""
        return any_in_rows(self.absent)


def any_in_rows(flags: np.ndarray) -> np.ndarray:
    """As `flags.any(axis=1)`, which is slow on short rows."""
    found = np.zeros(len(flags), bool)
    found[np.flatnonzero(flags) // flags.shape[1]] = True
    return found


def are_equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":
        return a == b
    return as_words(a) == as_words(b)


def find_labels(
    scores: np.ndarray,
    ids: np.ndarray,
    has_id: np.ndarray | None,
    labels: np.ndarray,
    has_label: np.ndarray,
) -> Labelled:
    ours, theirs = ids, labels
    if not (ids.dtype.kind in "iu" and labels.dtype.kind in "iu"):
        ours, theirs = as_words(ids), as_words(labels)
    mask, absent = np.zeros(ids.shape, bool), np.zeros(labels.shape, bool)
    for column in range(labels.shape[1]):
        hits = ours == theirs[:, column, None]
        hits[~has_label[:, column]] = False
        if has_id is not None:
            hits &= has_id
        mask |= hits
        absent[:, column] = has_label[:, column] & ~any_in_rows(hits)
    return Labelled(scores, ids, mask, absent)


def _as_dtype_of_ids(labels: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if dtype.hasobject:
        return labels if labels.dtype.hasobject else as_words(labels)
    try:
        converted = labels.astype(dtype)
        wrong = ~are_equal(converted, labels)
    except (ValueError, OverflowError):
        wrong = np.ones(len(labels), bool)
    if wrong.any():
        raise MepError(
            f"{name}: holds {dtype}, so it cannot take labels such as "
            f"{labels[wrong][:1].tolist()[0]!r}. Store the ids in the type of the labels."
        )
    return converted


def place_labels(
    found: Labelled,
    live: np.ndarray | None,
    labels: np.ndarray,
    label_scores: np.ndarray,
    *,
    score_matters: bool,
    name: str,
) -> Labelled:
    """Each absent label takes the place of its row's lowest negative; of equals, the last.

    A row needs two negatives for that, since one has to stay. `label_scores` is NaN where there is
    none. Unless the `score_matters`, the label then keeps the score of the entry that it displaces.
    """
    if not found.absent.any():
        return found
    found = replace(found, **{key: array.copy() for key, array in vars(found).items()})
    scores, ids, mask, absent = found.scores, found.ids, found.mask, found.absent
    for column in range(labels.shape[1]):
        rows = np.flatnonzero(absent[:, column])
        negative = ~mask[rows] if live is None else ~mask[rows] & live[rows]
        has_room = np.count_nonzero(negative, axis=1) > 1
        rows, negative = rows[has_room], negative[has_room]
        # NaN and +inf must stay, so that their rows are invalid.
        ranks = np.where(negative, scores[rows], np.inf).astype(
            np.promote_types(scores.dtype, "f4")
        )
        places = ranks.shape[1] - 1 - np.fmin(ranks, np.inf)[:, ::-1].argmin(axis=1)
        is_ordinary = ranks[np.arange(len(rows)), places] < np.inf
        rows, places = rows[is_ordinary], places[is_ordinary]

        own = cast(label_scores[rows, column], scores.dtype)
        if not score_matters:
            displaced = np.maximum(scores[rows, places], finfo(scores.dtype).min)
            own = np.where(np.isnan(own), displaced, own)
        scores[rows, places], mask[rows, places] = own, True
        ids[rows, places] = _as_dtype_of_ids(labels[rows, column], ids.dtype, name)
        absent[rows] &= ~are_equal(labels[rows], labels[rows, column, None])  # It may be repeated.
    return found
