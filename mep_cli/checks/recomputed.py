"""Scores that were computed again, and so may be a little off those that were projected.

They are moved, within what rounding allows, to where the results would put them. The proof then
runs on those. It has to allow as much in the level, which moves no further than the scores do.
"""

import numpy as np

from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Extremes, Marked
from mep_cli.rules.dtypes import cast, working_dtype
from mep_cli.rules.frozen import frozen


@frozen
class Recomputed:
    """Each score that was projected is from `low` to `high`, which are in the working precision."""

    scores: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def exactly(cls, scores: np.ndarray) -> "Recomputed":
        values = cast(scores, working_dtype(scores.dtype))
        return cls(scores, values, values)

    @classmethod
    @np.errstate(all="ignore")
    def within(cls, error: np.ndarray, products: np.ndarray, scores: np.ndarray) -> "Recomputed":
        """`scores` are the `products`, rounded to the dtype of the projection."""
        low, high = (
            cast(cast(end, scores.dtype), working_dtype(scores.dtype))
            for end in (products - error, products + error)
        )
        return cls(scores, low, high)

    @np.errstate(all="ignore")
    def slack(self, marked: Marked, claim: Claim) -> np.ndarray:
        """For each row, the most that an entry which may move can be off."""
        lowest = Extremes.of(self.low, marked, claim.precision).lowest - claim.margin
        highest = Extremes.of(self.high, marked, claim.precision).highest + claim.margin
        may_move = self.high >= cast(lowest, self.high.dtype)[:, None]
        may_move &= self.low <= cast(highest, self.low.dtype)[:, None]
        widths = self.high - self.low
        return widths.max(axis=1, where=may_move & (widths < np.inf), initial=0).astype(np.float64)

    def nearest_to(self, wanted: np.ndarray) -> np.ndarray:
        """The scores, but what is `wanted` wherever they may have been that."""
        if self.low is self.high:
            return self.scores
        values = cast(wanted, working_dtype(wanted.dtype))
        is_possible = (self.low <= values) & (values <= self.high)
        return np.where(is_possible, cast(wanted, self.scores.dtype), self.scores)

    def nearest_to_levels(self, levels: np.ndarray, marked: Marked, claim: Claim) -> np.ndarray:
        """Where there is a level, an entry that is near its bound is at it. Where there is none,
        the margin was met, so positives are as high as they may be, and negatives as low."""
        positive, floor, ceiling = marked.mask(), levels[:, :1], levels[:, 1:]
        has_none = (floor == -np.inf) | (levels == claim.bounds).all(axis=1, keepdims=True)
        apart = np.where(positive, self.high, self.low).clip(*claim.bounds)
        return self.nearest_to(np.where(has_none, apart, np.where(positive, floor, ceiling)))
