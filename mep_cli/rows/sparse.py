"""`sparse` and `negatives`: each row's positives and highest negatives, with their targets."""

import math

import numpy as np

from mep_cli.checks.extremes import Marked
from mep_cli.files.lists import offsets_of
from mep_cli.kernels import keys
from mep_cli.kernels.signature import Solution
from mep_cli.rows.chunk import Chunk
from mep_cli.rows.class_ids import ClassIds
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.frozen import frozen
from mep_cli.rules.movement import Movement
from mep_cli.rules.rows import Status

ID_DTYPE = np.dtype(np.int32)
_MANY_TIES = 256  # A row that may have more is done by itself, so that they need not be sorted.


def sparse_dtype(class_ids: ClassIds | None) -> np.dtype:
    """That of the ids that are written."""
    return class_ids.written_dtype if class_ids else ID_DTYPE


def _among_ties(ranks: np.ndarray, live: np.ndarray | bool, least: float, count: int) -> np.ndarray:
    """Of one row: the columns above `least`, and the first `count` that are at it."""
    ranks, least = np.fmin(ranks, np.inf), np.fmin(least, np.inf)
    ties = np.flatnonzero((ranks == least) & live)[:count]
    return np.concatenate([np.flatnonzero(ranks > least), ties])


def _candidates(ranks: np.ndarray, live: np.ndarray | None, count: int) -> np.ndarray:
    """Rising flat indices that include each row's `count` highest. NaN is the highest of all."""
    rows, n = ranks.shape
    if n <= count:
        return np.arange(ranks.size)
    # Segment s has the columns s, s + width and so on. A few are left over.
    length = math.isqrt(n // count)
    width = n // length
    strips = ranks[:, : length * width].reshape(rows, length, width)
    maxima = strips.max(axis=1)
    # So many of a row's entries are at or above the count-th highest of those maxima.
    least = np.partition(maxima, -count)[:, -count, None]
    reach = ~(maxima < least)
    is_tied = (np.count_nonzero(reach, axis=1, keepdims=True) - count) * length > _MANY_TIES
    row, segment = np.nonzero(reach & ~is_tied)
    which, strip = np.nonzero(~(strips[row, :, segment] < least[row]))
    last_rows, last = np.nonzero(~(ranks[:, length * width :] < least) & ~is_tied)
    found = [row[which] * n + strip * width + segment[which], last_rows * n + length * width + last]
    for at in np.flatnonzero(is_tied):
        own = True if live is None else live[at]
        found.append(at * n + _among_ties(ranks[at], own, least[at, 0], count))
    return np.sort(np.concatenate(found))


@frozen
class ShortRows:
    """Each has one place more than is written, for the best entry that is left out."""

    ids: np.ndarray  # -1 where there is no entry.
    scores: np.ndarray  # -inf there.
    positives: np.ndarray  # How many each row has. They come first.
    sizes: np.ndarray  # How many places of each row are written.

    @classmethod
    def of(cls, chunk: Chunk, size: int | None, negatives_each: int | None) -> "ShortRows":
        """Either all have that `size`, or each has so many negatives."""
        (count, n), where = chunk.scores.shape, chunk.live
        positives = Marked.of((count, n), chunk.marks, where).positives
        counts = np.bincount(positives // n, minlength=count)
        sizes = counts + negatives_each if negatives_each else np.full(count, size)
        places = int(sizes.max(initial=0)) + 1
        ranks = cast(chunk.ranks, working_dtype(chunk.ranks.dtype))
        if where is not None:
            where = np.broadcast_to(where, (count, n))
            ranks = np.where(where, ranks, -np.inf)
        negatives = _candidates(ranks, where, places)
        found = np.searchsorted(negatives, positives)
        is_candidate = np.append(negatives, -1)[found] == positives
        negatives = np.delete(negatives, found[is_candidate])
        if where is not None:
            negatives = negatives[where[np.divmod(negatives, n)]]

        rows, columns = np.divmod(np.concatenate([positives, negatives]), n)
        # Complex numbers sort by both parts in one pass, which is twice as quick as `lexsort`.
        pairs, first = rows.astype(complex), len(positives)
        pairs.imag[:first] = -np.inf
        pairs.imag[first:] = -np.fmin(ranks[rows[first:], columns[first:]], np.inf)
        order = np.argsort(pairs, kind="stable")
        rows, columns = rows[order], columns[order]
        place = np.arange(len(rows)) - offsets_of(np.bincount(rows, minlength=count))[rows]
        rows, columns, place = (each[place < places] for each in (rows, columns, place))
        ids = np.full((count, places), -1, ID_DTYPE)
        scores = np.full((count, places), -np.inf, chunk.scores.dtype)
        ids[rows, place], scores[rows, place] = columns, chunk.scores[rows, columns]
        return cls(ids, scores, counts, sizes)

    @property
    def is_written(self) -> np.ndarray:
        """For each place but the last."""
        return np.arange(self.ids.shape[1] - 1) < self.sizes[:, None]

    def _changes(self, solution: Solution, movement: Movement) -> tuple[np.ndarray, np.ndarray]:
        """Which entries move, and where to. A kernel does the same with its levels."""
        low, high = (bound + 0.0 for bound in movement.bounds_in(self.scores.dtype))
        values = keys.widen(self.scores)
        is_positive = np.arange(self.ids.shape[1]) < self.positives[:, None]
        lifted = np.minimum(np.maximum(values, solution.floor), high)
        dropped = np.minimum(np.maximum(values, low), solution.ceiling)
        clamped = np.asarray(np.where(is_positive, lifted, dropped))
        return (solution.status == Status.MOVED) & (self.ids >= 0) & (clamped != values), clamped

    def targets(self, solution: Solution, movement: Movement) -> np.ndarray:
        moves, clamped = self._changes(solution, movement)
        return np.where(moves, cast(clamped, self.scores.dtype), self.scores)[:, :-1]

    def truncated(self, chunk: Chunk, solution: Solution, movement: Movement) -> np.ndarray:
        """The rows in which an entry that moves is left out."""
        truncated = self._changes(solution, movement)[0][np.arange(len(self.ids)), self.sizes]
        low, _ = movement.bounds_in(self.scores.dtype)
        if low == -np.inf:
            return truncated
        is_below = keys.widen(chunk.scores) < low
        below = np.count_nonzero(is_below if chunk.live is None else is_below & chunk.live, axis=1)
        written = (keys.widen(self.scores) < low) & (self.ids >= 0)
        is_moved = solution.status[:, 0] == Status.MOVED
        return truncated | (is_moved & (below > (written[:, :-1] & self.is_written).sum(axis=1)))
