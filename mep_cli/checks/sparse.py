"""Turns sparse targets back into whole rows, and checks that they hold the right entries."""

from dataclasses import dataclass

import numpy as np

from mep_cli.checks.extremes import Marked
from mep_cli.rules.dtypes import cast, working_dtype


@dataclass(frozen=True)
class Sparse:
    """The rows as they were written, beside the scores and the marks of the whole ones."""

    ids: np.ndarray
    targets: np.ndarray
    scores: np.ndarray
    marked: Marked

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
        whole = self.scores.astype(self.targets.dtype)
        np.copyto(whole, low, "unsafe", where=negative & (whole < low))
        np.copyto(whole, ceiling, where=negative & (whole > ceiling))
        whole[self._places()] = self.targets[self.is_listed]
        return whole

    def lists_wrong_entries(self, slack: np.ndarray) -> np.ndarray:
        """For each row. Scores that are within its `slack` of each other may be in either order."""
        (positive, negative), is_listed = self._sides(), self.is_listed
        place, size = np.arange(self.ids.shape[1]), self.ids.shape[1]
        positives = np.count_nonzero(positive, axis=1)[:, None]
        entries = positives + np.count_nonzero(negative, axis=1)[:, None]
        is_right = np.where(
            place < entries,
            is_listed & np.where(place < positives, self._at_ids(positive), self._at_ids(negative)),
            (self.ids == -1) & (self.targets == -np.inf),
        ).all(axis=1)
        in_order = np.sort(self.ids)
        is_right &= ~((in_order[:, 1:] == in_order[:, :-1]) & (in_order[:, 1:] >= 0)).any(axis=1)

        def may_precede(
            a: np.ndarray, a_id: np.ndarray, b: np.ndarray, b_id: np.ndarray
        ) -> np.ndarray:
            return (a > b) | ((a == b) & (a_id < b_id)) | ((slack > 0) & (a >= b - slack))

        ranks = np.fmin(cast(self.scores, working_dtype(self.scores.dtype)), np.inf)
        own, ids = self._at_ids(ranks), self.ids
        follows = np.where(
            place[1:] < positives,
            ids[:, :-1] < ids[:, 1:],
            may_precede(own[:, :-1], ids[:, :-1], own[:, 1:], ids[:, 1:]),
        )
        is_right &= (follows | (place[1:] == positives) | (place[1:] >= entries)).all(axis=1)

        negative[self._places()] = False
        best = np.where(negative, ranks, -np.inf).max(axis=1, keepdims=True)
        best_id = (negative & (ranks == best)).argmax(axis=1)[:, None]
        is_last = (entries <= size) | may_precede(own[:, -1:], ids[:, -1:], best, best_id)
        return ~(is_right & is_last[:, 0] & (positives[:, 0] < size))
