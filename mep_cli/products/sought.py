"""What every search for a row's highest products is asked, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Sought(NamedTuple):
    embeddings: np.ndarray
    # The classes that each row names, end to end and each once. All their scores are wanted.
    starts: np.ndarray  # int64, with one more where the last row's end.
    named: np.ndarray  # int32.
    length: int  # About so many of the highest other classes are sought in each row.
    wants_lowest: bool = False

    @classmethod
    def naming_none(cls, embeddings: np.ndarray, length: int) -> "Sought":
        return cls(
            embeddings, np.zeros(len(embeddings) + 1, np.int64), np.empty(0, np.int32), length
        )

    @property
    def owners(self) -> np.ndarray:
        """For each named class, its row."""
        return np.arange(len(self.embeddings)).repeat(np.diff(self.starts))

    def of_rows(self, chosen: np.ndarray) -> "Sought":
        """`chosen` is a mask, or has their numbers."""
        firsts = self.starts[:-1][chosen]
        sizes = self.starts[1:][chosen] - firsts
        starts = np.append(0, np.cumsum(sizes))
        named = self.named[np.arange(starts[-1]) + (firsts - starts[:-1]).repeat(sizes)]
        return self._replace(embeddings=self.embeddings[chosen], starts=starts, named=named)


class Tail(NamedTuple):
    """Of the classes that are left out of each row, for a softmax."""

    odds: np.ndarray  # Their sum, where a class at the bar has 1.
    doubt: np.ndarray  # The share of itself by which that may be off.


class Found(NamedTuple):
    own: np.ndarray  # The scores of the named classes.
    # Matrices of the highest others, in any order. Padding has the count of classes, and -inf.
    # A class that is left out is lower than each of them, or equal and later.
    columns: np.ndarray
    scores: np.ndarray
    bar: np.ndarray  # No class that is left out is higher. It is +inf if nothing is known.
    lowest: np.ndarray  # No score of the row is lower, if that is wanted.
    tail: Tail | None = None

    def of_rows(self, sought: Sought, chosen: np.ndarray) -> "Found":
        """`chosen` is a mask. There is no tail."""
        own, columns, scores = self.own[chosen[sought.owners]], self.columns, self.scores
        return Found(own, columns[chosen], scores[chosen], self.bar[chosen], self.lowest[chosen])

    def with_rows(
        self, sought: Sought, chosen: np.ndarray, other: "Found", classes: int
    ) -> "Found":
        """Those that the mask has `chosen` are as in `other`. It spoils this one."""
        room = (0, 0), (0, max(0, other.columns.shape[1] - self.columns.shape[1]))
        columns, scores = (
            np.pad(self.columns, room, constant_values=classes),
            np.pad(self.scores, room, constant_values=-np.inf),
        )
        columns[chosen], scores[chosen] = classes, -np.inf
        theirs = chosen, slice(other.columns.shape[1])
        columns[theirs], scores[theirs] = other.columns, other.scores
        self.own[chosen[sought.owners]] = other.own
        self.bar[chosen], self.lowest[chosen] = other.bar, other.lowest
        return self._replace(columns=columns, scores=scores)


Search = Callable[[Sought], Found]


def as_matrices(
    rows: np.ndarray, columns: np.ndarray, scores: np.ndarray, count: int, classes: int
) -> tuple[np.ndarray, np.ndarray]:
    """The `columns` and `scores` of a `Found`, from entries that are sorted by their rows."""
    lengths = np.bincount(rows, minlength=count)
    real = np.arange(lengths.max()) < lengths[:, None]
    matrices = np.full(real.shape, classes, np.int32), np.full(real.shape, -np.inf, scores.dtype)
    matrices[0][real], matrices[1][real] = columns, scores
    return matrices
