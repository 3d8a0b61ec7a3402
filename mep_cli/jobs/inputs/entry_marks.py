"""The marks that depend on a matrix's own entries: their ids, or their ranks."""

from dataclasses import dataclass, replace

import numpy as np

from mep_cli.jobs.inputs.arrays import Arrays
from mep_cli.jobs.inputs.ids import Labelled, find_labels, place_labels
from mep_cli.jobs.inputs.matrices import Matrix
from mep_cli.jobs.inputs.top import own_top
from mep_cli.rules.movement import Move


@dataclass(frozen=True)
class EntryMarks:
    arrays: Arrays
    move: Move

    def _has_labels(self, matrix: Matrix) -> np.ndarray:
        """A row of which `where` leaves nothing is padding, and needs no label."""
        flags = matrix.sides["has_labels"]
        if "where" not in self.arrays.sides or matrix.where is None:
            return flags
        is_empty = False if matrix.real is None else ~matrix.real[:, :1]
        return flags & (np.atleast_2d(matrix.where).any(axis=1, keepdims=True) | is_empty)

    def live(self, matrix: Matrix, ids: str) -> np.ndarray | None:
        """The entries that take part, by the ids of that name."""
        where, has_id = matrix.where, matrix.sides.get(f"has_{ids}")
        if where is None or has_id is None:
            return has_id if where is None else where
        return where & has_id

    def _find(self, matrix: Matrix, scores: np.ndarray, ids: str) -> Labelled:
        sides = matrix.sides
        has_id = sides.get(f"has_{ids}", matrix.real)
        return find_labels(scores, sides[ids], has_id, sides["labels"], self._has_labels(matrix))

    def _place(self, matrix: Matrix, scores: np.ndarray) -> Labelled:
        found, labels = self._find(matrix, scores, "ids"), matrix.sides["labels"]
        if not self.arrays.places_labels(self.move):
            return found
        live = self.live(matrix, "ids")
        return place_labels(
            found,
            None if live is None else np.broadcast_to(live, scores.shape),
            labels,
            matrix.sides.get("label_scores", np.broadcast_to(np.nan, labels.shape)),
            score_matters=self.move != "positives",
            name=self.arrays.sides["ids"].name,
        )

    def __call__(self, matrix: Matrix) -> Matrix:
        """The matrix with its final marks and `where`."""
        if matrix.real is not None and not matrix.real.any() and "mask" in matrix.sides:
            return matrix  # Stand-ins for null rows, or rows with no entry.
        sides, labelled, labelled_scores = dict(matrix.sides), None, None
        ids = "target_ids" if "target_ids" in sides else "ids"
        if (live := self.live(matrix, ids)) is not None:
            sides["where"] = live
        if top := self.arrays.marking.top:
            sides["mask"] = own_top(sides.get("scores", matrix.scores), live, top)
        elif "has_labels" in sides:
            if "scores" in sides:  # Then the matrix holds targets, whose labels have their places.
                labelled_scores = self._place(matrix, sides["scores"])
                labelled = self._find(matrix, matrix.scores, ids)
            else:
                labelled = self._place(matrix, matrix.scores)
            sides["mask"] = labelled.mask
        return replace(matrix, sides=sides, labelled=labelled, labelled_scores=labelled_scores)
