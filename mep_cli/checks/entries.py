"""Lists the few entries of each row that have a say in whether its targets are the nearest."""

import numpy as np

from mep_cli.checks.claim import ULPS, Claim
from mep_cli.checks.extremes import Extremes, Marked, by_row, exact
from mep_cli.rules.dtypes import cast, finfo, working_dtype
from mep_cli.rules.frozen import frozen


@frozen
class FlatEntries:
    """One value an entry, in the order of their rows. Scores and targets are exact float64."""

    row_count: int
    rows: np.ndarray
    scores: np.ndarray
    targets: np.ndarray
    positive: np.ndarray
    negative: np.ndarray

    def total(self, values: np.ndarray) -> np.ndarray:
        """For each row, the sum of one value an entry."""
        return by_row(np.add, values.astype(np.float64), self.rows, self.row_count, 0)

    def targets_differ_from(self, values: np.ndarray) -> np.ndarray:
        both_nan = np.isnan(self.targets) & np.isnan(values)
        return self.total((self.targets != values) & ~both_nan) > 0

    def least_positive_score(self) -> np.ndarray:
        scores = np.where(self.positive, self.scores, np.inf)
        return by_row(np.minimum, scores, self.rows, self.row_count, np.inf)

    def greatest_negative_score(self) -> np.ndarray:
        scores = np.where(self.negative, self.scores, -np.inf)
        return by_row(np.maximum, scores, self.rows, self.row_count, -np.inf)


def _changed(targets: np.ndarray, scores: np.ndarray, precision: np.dtype) -> np.ndarray:
    if targets.dtype == scores.dtype:
        bits = f"u{scores.dtype.itemsize}"
        return targets.view(bits) != scores.view(bits)
    return cast(targets, working_dtype(targets.dtype)) != cast(scores, precision)


def _near_the_ceiling(
    scores: np.ndarray, changed: np.ndarray, seen: Extremes, claim: Claim
) -> np.ndarray:
    """The negatives that a level within the tolerance could move."""
    rows, columns = np.divmod(np.flatnonzero(changed), scores.shape[1])
    sizes = np.abs(exact(scores[rows, columns], claim.precision))
    # A bound on the row's size, and so on the tolerance, before the scores' extremes are known.
    size = by_row(np.fmax, np.where(np.isfinite(sizes), sizes, 0), rows, len(scores), 0)
    size = np.maximum(size, np.maximum(np.abs(seen.lowest), np.abs(seen.highest)))
    epsilon = float(finfo(claim.dtype).eps)
    slack = 2 * ULPS * (epsilon * size + epsilon * claim.margin + claim.least_step)
    slack += 2 * claim.slack
    threshold = np.where(np.isfinite(seen.lowest), seen.lowest - claim.margin - slack, np.inf)
    return seen.negatives > cast(threshold, seen.negatives.dtype)[:, None]


def list_entries(
    targets: np.ndarray, scores: np.ndarray, marked: Marked, seen: Extremes, claim: Claim
) -> FlatEntries:
    """Those that changed, the positives, and the negatives near the ceiling."""
    listed = _changed(targets, scores, claim.precision)
    listed |= _near_the_ceiling(scores, listed, seen, claim)
    listed.reshape(-1)[marked.positives] = True
    places = np.flatnonzero(listed)
    rows, columns = np.divmod(places, marked.shape[1])
    positive = np.zeros(len(places), bool)
    positive[np.searchsorted(places, marked.positives)] = True
    return FlatEntries(
        row_count=len(scores),
        rows=rows,
        scores=exact(scores[rows, columns], claim.precision),
        targets=exact(targets[rows, columns], claim.precision),
        positive=positive,
        negative=~positive if marked.where is None else ~positive & marked.where[rows, columns],
    )
