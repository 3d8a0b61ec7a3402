"""Finds the rows that have no finite answer: the floor or the ceiling would overflow the dtype.

Such rows are rare. They are decided in fractions, since even float64 loses a margin beside numbers
of that size.
"""

from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

from mep_cli.checks.claim import Claim
from mep_cli.checks.extremes import Extremes, Marked, exact
from mep_cli.rules.dtypes import cast
from mep_cli.rules.margins import enforced_margin


class _Tie(NamedTuple):
    """The finite entries of one side that have one value."""

    u: Fraction  # The value, plus the margin for a negative.
    size: int
    is_positive: bool


def _ties(values: np.ndarray, offset: Fraction, is_positive: bool) -> list[_Tie]:
    distinct, sizes = np.unique(values[np.isfinite(values)], return_counts=True)
    pairs = zip(distinct, sizes, strict=True)
    return [_Tie(Fraction(value) + offset, int(size), is_positive) for value, size in pairs]


def _highest_below(limit: Fraction, dtype: np.dtype) -> Fraction | None:
    """The greatest finite value of `dtype` that is less than `limit`, if there is one."""
    value = cast(np.array(float(limit)), dtype)
    while np.isfinite(value) and Fraction(float(value)) >= limit:
        value = np.nextafter(value, dtype.type(-np.inf))
    return Fraction(float(value)) if np.isfinite(value) else None


def _has_no_finite_answer(positives: np.ndarray, negatives: np.ndarray, claim: Claim) -> bool:
    largest = Fraction(float(ml_dtypes.finfo(claim.dtype).max))
    margin = Fraction(float(enforced_margin(claim.margin, claim.precision)))
    ties = _ties(positives, Fraction(0), True) + _ties(negatives, margin, False)

    def level_is_above(point: Fraction) -> bool:
        if claim.movement.move == "positives":
            return any(tie.u > point for tie in ties if not tie.is_positive)
        if claim.movement.move == "negatives":
            return all(tie.u > point for tie in ties if tie.is_positive)
        if claim.norm == "l2":
            moving = (tie for tie in ties if (tie.u < point) == tie.is_positive)
            return sum((point - tie.u) * tie.size for tie in moving) < 0
        above = sum(tie.size for tie in ties if tie.u > point) + (positives == np.inf).sum()
        return above > len(positives)

    # In L2, a kernel's level may be off by an ulp or two of its working precision.
    is_exact = claim.norm == "l1" or claim.movement.move != "both"
    epsilon = 0 if is_exact else float(np.finfo(claim.precision).eps)
    slack = largest * Fraction(epsilon)
    low, high = claim.bounds  # A finite one holds the level back on its side.
    if level_is_above(largest - slack):
        return high == np.inf
    # The highest floor that leaves no room for a ceiling.
    too_low = _highest_below(margin - largest, claim.dtype)
    if too_low is None or low > -np.inf or level_is_above(too_low + slack):
        return False
    return is_exact or min(tie.u for tie in ties if tie.is_positive) < too_low


def overflowing(
    matrix: np.ndarray, marked: Marked, seen: Extremes, suspects: np.ndarray, claim: Claim
) -> np.ndarray:
    """Which of the rows that `suspects` flags have no finite answer."""
    largest, n = float(ml_dtypes.finfo(claim.dtype).max), marked.shape[1]
    reach = np.maximum(np.abs(seen.lowest), np.abs(seen.highest)) / 2 + claim.margin / 2
    found = np.zeros(len(matrix), bool)
    for row in np.flatnonzero(suspects & (reach >= largest / 4)):
        values, positives = exact(matrix[row], claim.precision), marked.positives_of(int(row))
        negative = np.ones(n, bool) if marked.where is None else marked.where[row].copy()
        negative[positives] = False
        found[row] = _has_no_finite_answer(
            values[positives], values[negative], claim.of_rows(int(row))
        )
    return found
