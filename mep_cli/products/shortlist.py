"""Of the products with many classes, the few that matter: some that are named, and the highest.

A negative that stays where it is has no say in the level. So a row's positives and highest
negatives give the targets of the whole row, if those that are left out are too low to move.
"""

from dataclasses import replace

import numpy as np

from mep_cli.checks.extremes import Marked
from mep_cli.products.matrix import ClassMatrix
from mep_cli.products.sought import Search, Sought, Tail
from mep_cli.rules.dtypes import FLOAT64, cast
from mep_cli.rules.frozen import frozen
from mep_cli.rules.movement import Movement
from mep_cli.rules.rows import Norm

ROWS = 1024  # So many embeddings share one pass over the class matrix.
_LISTED = 2**19  # The entries that are sought at a time, in all rows.
# Unless a row is so many times longer than its list, it is quicker whole.
_LEAST_SHARE, _LEAST_SCREENED_SHARE = 256, 32
_LEAST_FOR_ONE = 6144  # Classes. In a whole row, the highest negative alone is quick to find.
_MOST_DOUBT = 1e-3  # Of a probability, over itself.


@frozen
class Needs:
    """What a command has to see of each row, if that is less than all."""

    negatives: int = 1  # So many of the highest.
    margin: float | None = None  # Also all that move at it in L2, or at any margin of the row's.
    low: float = -np.inf  # Also all that are below this.
    high: float = np.inf  # Also all that are above this, and one that is not.
    ranked: int = 0  # Also so many of the highest negatives, with all that tie with them.
    temperature: float | None = None  # Also the sum of the softmax at it.

    @classmethod
    def of(cls, negatives: int, margin: float, norm: Norm, movement: Movement) -> "Needs":
        all_count = norm == "l2" and movement.move == "both"
        return cls(negatives, margin if all_count else None, movement.low)

    def with_more(self, negatives: int) -> "Needs":
        return replace(self, negatives=self.negatives + negatives)

    def lengths(self, classes: int, is_screened: bool) -> list[int]:
        """Of the lists to try in turn. A long one costs little beside the products of many."""
        # Each row's own count is unknown: how many move, or how many weigh in the softmax.
        is_known = is_screened and self.margin is None and self.temperature is None
        usual = 16 if is_known else min(max(classes // 1024, 60), 160)
        count = max(self.negatives, self.ranked)
        first = max(count * 3 // 2 + 4 if is_screened else 2 * count, usual)
        least = first * (_LEAST_SCREENED_SHARE if is_screened else _LEAST_SHARE)
        is_worth_it = classes >= max(least, _LEAST_FOR_ONE * (self.negatives == 1))
        if not is_worth_it or (self.temperature and not is_screened):
            return []
        return [length for length in (first, 16 * first) if length <= min(_LISTED, classes // 6)]


def rows_at_a_time(length: int) -> int:
    return min(ROWS, max(1, _LISTED // length))


@frozen
class Shortlist:
    columns: (
        np.ndarray
    )  # Rising in each row. Padding has the count of classes, and a score of -inf.
    scores: np.ndarray
    bar: np.ndarray  # No entry that is left out is higher. It is +inf if nothing is known.
    leads: np.ndarray  # Which entries rank above all that are left out.
    tail: Tail | None

    @classmethod
    @np.errstate(all="ignore")
    def of(
        cls,
        matrix: ClassMatrix,
        embeddings: np.ndarray,
        named: np.ndarray,
        length: int,
        low: float,
        search: Search,
    ) -> "Shortlist":
        """About `length` entries a row, beside the `named` columns. -1 names none."""
        classes, named = len(matrix.vectors), np.sort(named)
        is_new = (named >= 0) & (named < classes) & (np.diff(named, prepend=-1) != 0)
        starts = np.append(0, np.cumsum(sizes := is_new.sum(axis=1)))
        sought = Sought(embeddings, starts, named[is_new].astype(np.int32), length, low > -np.inf)
        found = search(sought)
        # A product that overflows may be NaN, which is above no bar. A cast may cross the bound.
        is_sure = matrix.stays_finite(embeddings) & (
            found.lowest >= low + np.nan_to_num(abs(low) / 64, posinf=0)
        )
        # The width is a power of two, so that few are compiled for, and it ends with padding.
        others = found.columns.shape[1]
        shape = len(named), 1 << max(31, int(others + sizes.max())).bit_length()
        columns, scores = (
            np.full(shape, classes, np.int32),
            np.full(shape, -np.inf, found.scores.dtype),
        )
        columns[:, :others], scores[:, :others] = found.columns, found.scores
        is_own = np.arange(shape[1] - others) < sizes[:, None]
        columns[:, others:][is_own], scores[:, others:][is_own] = sought.named, found.own
        order = np.argsort(columns) + shape[1] * np.arange(len(named))[:, None]
        bar = np.where(is_sure, found.bar, np.inf)
        leads = scores > bar[:, None]
        leads[:, :others] = (found.columns < classes) & (bar < np.inf)[:, None]
        return cls(columns.take(order), scores.take(order), bar, leads.take(order), found.tail)

    def places(self, columns: np.ndarray, classes: int) -> np.ndarray:
        """Where the named columns are in their rows. Any other number but -1 becomes -2."""
        rows = np.arange(len(columns))[:, None]
        keys = (rows * (classes + 1) + self.columns).reshape(-1)
        found = np.searchsorted(keys, rows * (classes + 1) + columns) - rows * self.columns.shape[1]
        others = np.where(columns == -1, -1, -2)
        return np.where((columns >= 0) & (columns < classes), found, others).astype(np.int32)

    def has_highest(self, marked: Marked, needs: Needs) -> np.ndarray:
        """For each row, whether its list has those that are to be `ranked`, or are `high`."""
        is_clear = (self.scores > self.bar[:, None]) & ~marked.mask() & marked.where
        ends_low = (self.leads & (self.scores <= needs.high)).any(axis=1)
        return ends_low & (is_clear.sum(axis=1) >= needs.ranked)

    @np.errstate(all="ignore")
    def suffices(
        self, stored: np.ndarray, marked: Marked, negatives: int, margin: float | np.ndarray | None
    ) -> np.ndarray:
        """For each row, whether its list has all that is needed. `stored` is its cast scores."""
        positive, bar = marked.mask(), self.bar[:, None]
        negative = self.leads & ~positive & marked.where
        # In L1, the level is among the highest k + 1 entries.
        has_enough = negative.sum(axis=1) > np.maximum(negatives, positive.sum(axis=1))
        if margin is None:
            return has_enough
        # With the ceiling a little above the bar, negatives must drop more than positives rise.
        bar, x = cast(cast(bar, stored.dtype), FLOAT64), cast(stored, FLOAT64)
        bar = bar + 1e-6 * (np.abs(bar) + margin)
        rise = (bar + margin - x).clip(0).sum(axis=1, where=positive)
        return has_enough & (rise <= (x - bar).clip(0).sum(axis=1, where=negative))

    @np.errstate(all="ignore")
    def softmax(self, temperature: float) -> np.ndarray:
        """Each entry's probability among all the classes. It is NaN where that is not sure."""
        assert self.tail
        highest = self.scores.max(axis=1, keepdims=True)
        odds = np.exp((self.scores - highest) / temperature)
        rest = self.tail.odds * np.exp((self.bar - highest[:, 0]) / temperature, dtype=float)
        total = odds.sum(axis=1) + rest
        total[rest * self.tail.doubt > _MOST_DOUBT * total] = np.nan
        return odds / total[:, None].astype(odds.dtype)
