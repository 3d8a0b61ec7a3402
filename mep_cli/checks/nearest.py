"""Proves in linear time that targets which meet the margin are the nearest that do.

Call the least positive target the floor, and the greatest negative one the ceiling. The targets
must be the scores clamped to those two, and an optimal level must lie between `floor - tolerance`
and `ceiling + margin + tolerance`. docs/operation.md defines the level, u and phi.

With bounds, the optimal level is the usual one clipped to what they allow. Or else the row needs no
level, since clipping it to the bounds is enough.
"""

import numpy as np

from mep_cli.checks.claim import Claim
from mep_cli.checks.entries import FlatEntries
from mep_cli.checks.extremes import Extremes


def _is_clamped(
    entries: FlatEntries, floor: np.ndarray, ceiling: np.ndarray, claim: Claim
) -> np.ndarray:
    scores = entries.scores
    lifted, dropped = (
        np.maximum(scores, floor[entries.rows]),
        np.minimum(scores, ceiling[entries.rows]),
    )
    clamped = np.where(entries.positive, lifted.clip(*claim.bounds), scores)
    clamped = np.where(entries.negative, dropped.clip(*claim.bounds), clamped)
    return ~entries.targets_differ_from(clamped)


# Each of these takes a low and a high level for each row. It returns whether an optimal level is at
# or above the low one, and whether one is at or below the high one.
_Reach = tuple[np.ndarray, np.ndarray]


def _l1_reach(entries: FlatEntries, u: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Reach:
    """The distance must not fall as the level goes down from `low`, nor up from `high`."""
    positive, negative = entries.positive, entries.negative
    low, high = low[entries.rows], high[entries.rows]
    no_better_below = entries.total(positive & (u < low)) <= entries.total(negative & (u >= low))
    no_better_above = entries.total(negative & (u > high)) <= entries.total(positive & (u <= high))
    return no_better_below, no_better_above


def _l2_reach(entries: FlatEntries, u: np.ndarray, low: np.ndarray, high: np.ndarray) -> _Reach:
    """phi rises with the level, so its sign tells on which side its root is."""

    def phi(levels: np.ndarray) -> np.ndarray:
        level = levels[entries.rows]
        moves = (entries.positive & (u < level)) | (entries.negative & (u > level))
        return entries.total(np.where(moves, level - u, 0))

    return phi(low) <= 0, phi(high) >= 0


def _lifting_reach(
    entries: FlatEntries, u: np.ndarray, low: np.ndarray, high: np.ndarray
) -> _Reach:
    """If only positives move, the level is the greatest negative's u, and no negative drops."""
    reaches_low = entries.total(entries.negative & (u >= low[entries.rows])) > 0
    return reaches_low, entries.total(entries.negative & (entries.targets < entries.scores)) == 0


def _dropping_reach(
    entries: FlatEntries, u: np.ndarray, low: np.ndarray, high: np.ndarray
) -> _Reach:
    """If only negatives move, the level is the least positive, and no positive rises."""
    reaches_high = entries.total(entries.positive & (u <= high[entries.rows])) > 0
    return entries.total(entries.positive & (entries.targets > entries.scores)) == 0, reaches_high


def _is_held_by_bounds(floor: np.ndarray, ceiling: np.ndarray, claim: Claim) -> _Reach:
    """Whether the level is as low as the bounds allow, and whether it is as high."""
    low, high = claim.bounds
    size = np.maximum(np.abs(floor), np.abs(ceiling)) / 2 + claim.margin / 2
    reach = claim.margin + 2 * claim.tolerance(size, -1)
    return floor - low <= reach, high - ceiling <= reach


def is_nearest(entries: FlatEntries, seen: Extremes, claim: Claim) -> np.ndarray:
    """One flag a row. `seen` is of the targets."""
    floor, ceiling, movement = seen.lowest, seen.highest, claim.movement
    # A negative that is not listed has not changed, so the ceiling covers it.
    greatest_negative = np.maximum(ceiling, entries.greatest_negative_score())
    sizes = np.abs([entries.least_positive_score(), greatest_negative])
    if movement.has_bounds:  # They make infinite scores finite, and may set the level far off.
        sizes = np.nan_to_num(np.vstack([sizes, np.abs(floor)]), posinf=0)
    extreme = sizes.max(axis=0)
    # Each row is scaled by a power of two to about 1, so that float64 cannot over- or underflow.
    power = -np.frexp(np.maximum(extreme, claim.margin))[1]
    margin = np.ldexp(claim.margin, power)
    size = np.ldexp(extreme, power) + margin

    tolerance = claim.tolerance(size, power)
    low = np.ldexp(floor, power) - tolerance
    high = np.ldexp(ceiling, power) + margin + tolerance

    u = np.ldexp(entries.scores, power[entries.rows])
    u += np.where(entries.negative, margin[entries.rows], 0)
    both = _l1_reach if claim.norm == "l1" else _l2_reach
    reach = {"both": both, "positives": _lifting_reach, "negatives": _dropping_reach}[movement.move]
    not_too_high, not_too_low = reach(entries, u, low, high)
    only_clipped = np.zeros(entries.row_count, bool)
    if movement.has_bounds:
        at_low, at_high = _is_held_by_bounds(floor, ceiling, claim)
        not_too_high, not_too_low = not_too_high | at_low, not_too_low | at_high
        unmoved = np.full(entries.row_count, np.inf)
        only_clipped = _is_clamped(entries, -unmoved, unmoved, claim)
    is_optimal = not_too_high & not_too_low & (low <= high) & np.isfinite(size)
    return only_clipped | (is_optimal & _is_clamped(entries, floor, ceiling, claim))
