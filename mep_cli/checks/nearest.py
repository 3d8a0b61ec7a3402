"""Proves in linear time that targets which meet the margin are the nearest that do.

Call the least positive target the floor, and the greatest negative one the ceiling. The targets
must be the scores clamped to those two, and an optimal level must lie between `floor - tolerance`
and `ceiling + margin + tolerance`. docs/operation.md defines the level, u and phi.
"""

import ml_dtypes
import numpy as np

from mep_cli.checks.claim import ULPS, Claim
from mep_cli.checks.entries import Entries
from mep_cli.checks.extremes import Extremes


def _is_clamped(entries: Entries, floor: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
    scores = entries.scores
    clamped = np.where(entries.positive, np.maximum(scores, floor[entries.rows]), scores)
    clamped = np.where(entries.negative, np.minimum(scores, ceiling[entries.rows]), clamped)
    return ~entries.targets_differ_from(clamped)


def _has_l1_level(entries: Entries, u: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The distance must not fall as the level goes down from `low`, nor up from `high`."""
    positive, negative = entries.positive, entries.negative
    low, high = low[entries.rows], high[entries.rows]
    no_better_below = entries.total(positive & (u < low)) <= entries.total(negative & (u >= low))
    no_better_above = entries.total(negative & (u > high)) <= entries.total(positive & (u <= high))
    return no_better_below & no_better_above


def _has_l2_level(entries: Entries, u: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """phi rises with the level, so its root lies between two levels where its signs differ."""

    def phi(levels: np.ndarray) -> np.ndarray:
        level = levels[entries.rows]
        moves = (entries.positive & (u < level)) | (entries.negative & (u > level))
        return entries.total(np.where(moves, level - u, 0))

    return (phi(low) <= 0) & (phi(high) >= 0)


def is_nearest(entries: Entries, seen: Extremes, claim: Claim) -> np.ndarray:
    """One flag a row. `seen` is of the targets."""
    floor, ceiling = seen.lowest, seen.highest
    # A negative that is not listed has not changed, so the ceiling covers it.
    greatest_negative = np.maximum(ceiling, entries.greatest_negative_score())
    extreme = np.maximum(np.abs(entries.least_positive_score()), np.abs(greatest_negative))
    # Each row is scaled by a power of two to about 1, so that float64 cannot over- or underflow.
    power = -np.frexp(np.maximum(extreme, claim.margin))[1]
    margin = np.ldexp(claim.margin, power)
    size = np.ldexp(extreme, power) + margin

    ulp = np.ldexp(1.0, np.frexp(size)[1] - 1 - ml_dtypes.finfo(claim.dtype).nmant)
    tolerance = ULPS * np.maximum(ulp, np.ldexp(claim.least_step, power))
    low = np.ldexp(floor, power) - tolerance
    high = np.ldexp(ceiling, power) + margin + tolerance

    u = np.ldexp(entries.scores, power[entries.rows])
    u += np.where(entries.negative, margin[entries.rows], 0)
    has_level = _has_l1_level if claim.norm == "l1" else _has_l2_level
    is_optimal = has_level(entries, u, low, high) & (low <= high) & np.isfinite(size)
    return is_optimal & _is_clamped(entries, floor, ceiling)
