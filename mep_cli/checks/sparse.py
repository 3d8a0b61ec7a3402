"""Turns sparse targets back into whole rows, and checks that they hold the right entries."""

import numpy as np

from mep_cli.checks.extremes import Marked
from mep_cli.checks.recomputed import Recomputed
from mep_cli.rules.frozen import frozen


@frozen
class Sparse:
    """The rows as they were written, beside the scores and the marks of the whole ones.

    Those that differ in length are filled up with the id -1 and the target NaN.
    """

    ids: np.ndarray
    targets: np.ndarray
    scores: Recomputed
    marked: Marked
    negatives: int | None  # After each row's positives. Without it, the rows fill the matrices.

    @property
    def is_listed(self) -> np.ndarray:
        return (self.ids >= 0) & (self.ids < self.marked.shape[1])

    def _at_ids(self, matrix: np.ndarray) -> np.ndarray:
        return np.take_along_axis(matrix, np.where(self.is_listed, self.ids, 0), axis=1)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        return self.is_listed.nonzero()[0], self.ids[self.is_listed]

    def _sides(self) -> tuple[np.ndarray, np.ndarray]:
        positive, where = self.marked.mask(), self.marked.where
        return positive, ~positive if where is None else ~positive & where

    def whole(self, low: float | np.ndarray) -> np.ndarray:
        """A negative that was left out is no higher than the others, nor lower than `low`."""
        negative = self._sides()[1]
        of_negatives = np.where(self.is_listed & self._at_ids(negative), self.targets, np.nan)
        ceiling = np.fmax.reduce(of_negatives, axis=1, keepdims=True)
        whole = self.scores.scores.astype(self.targets.dtype)
        np.copyto(whole, low, "unsafe", where=negative & (whole < low))
        np.copyto(whole, ceiling, where=negative & (whole > ceiling))
        whole[self._places()] = self.targets[self.is_listed]
        return whole

    def _has_each_kind_in_its_place(
        self, positives: np.ndarray, entries: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        """The positives, then negatives, then padding."""
        (positive, negative), place = self._sides(), np.arange(self.ids.shape[1])
        is_of_its_side = np.where(place < positives, self._at_ids(positive), self._at_ids(negative))
        is_padding = (self.ids == -1) & np.where(
            place < sizes, self.targets == -np.inf, np.isnan(self.targets)
        )
        return np.where(place < entries, self.is_listed & is_of_its_side, is_padding).all(axis=1)

    def _repeats_an_id(self) -> np.ndarray:
        ids = np.sort(self.ids)
        return ((ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)).any(axis=1)

    def _is_in_order(self, positives: np.ndarray, entries: np.ndarray) -> np.ndarray:
        ids, place = self.ids, np.arange(1, self.ids.shape[1])
        high, low = self._at_ids(self.scores.high), self._at_ids(self.scores.low)
        falls = _may_precede(high[:, :-1], ids[:, :-1], low[:, 1:], ids[:, 1:])
        follows = np.where(place < positives, ids[:, :-1] < ids[:, 1:], falls)
        return (follows | (place == positives) | (place >= entries)).all(axis=1)

    def _leaves_out_only_lower_ones(self, sizes: np.ndarray) -> np.ndarray:
        left_out = self._sides()[1]
        left_out[self._places()] = False
        ranks = np.where(left_out, self.scores.low, -np.inf)
        best_id = np.fmin(ranks, np.inf, out=ranks).argmax(axis=1)[:, None]
        best = np.take_along_axis(ranks, best_id, axis=1)
        best_id = np.where(best == -np.inf, left_out.argmax(axis=1)[:, None], best_id)
        last, last_id = (
            np.take_along_axis(each, np.minimum(sizes, self.ids.shape[1]) - 1, axis=1)
            for each in (self._at_ids(self.scores.high), self.ids)
        )
        return _may_precede(last, last_id, best, best_id)[:, 0] | ~left_out.any(axis=1)

    def lists_wrong_entries(self, stated: np.ndarray | None) -> np.ndarray:
        """One flag a row. Any `stated` counts of the positives must be right too."""
        positives, negatives = (np.count_nonzero(side, axis=1)[:, None] for side in self._sides())
        width = self.ids.shape[1]
        sizes = positives + self.negatives if self.negatives else np.full_like(positives, width)
        entries = np.minimum(positives + negatives, sizes)
        is_counted = True if stated is None else stated == positives
        return ~(
            ((positives < sizes) & (sizes <= width) & is_counted)[:, 0]
            & self._has_each_kind_in_its_place(positives, entries, sizes)
            & ~self._repeats_an_id()
            & self._is_in_order(positives, entries)
            & self._leaves_out_only_lower_ones(sizes)
        )


def _may_precede(a: np.ndarray, a_id: np.ndarray, b: np.ndarray, b_id: np.ndarray) -> np.ndarray:
    """The higher score comes first, and of equals the earlier. NaN is the highest."""
    a, b = np.fmin(a, np.inf), np.fmin(b, np.inf)
    return (a > b) | ((a == b) & (a_id < b_id))
